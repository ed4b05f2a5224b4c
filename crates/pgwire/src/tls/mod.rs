//! Turning a new socket into a TLS connection. The files are read each time, so a renewed
//! certificate needs no restart.

mod trust;

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest;
use rustix::event::PollFlags;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, ClientConnection};
use txferry_core::{Error, Result};

use self::trust::Trust;
use crate::conninfo::Ssl;
use crate::startup::not_postgres;
use crate::wire::{Wire, lost};

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

/// Asks whether the server offers TLS.
pub(crate) fn is_offered(wire: &mut Wire) -> Result<bool> {
    wire.put(&SSL_REQUEST)?;
    wire.flush()?;
    wire.patience.wait(&wire.socket, PollFlags::IN, None)?;
    // One byte, past the buffer: nothing that came in the clear may pass for encrypted.
    let mut answer = [0];
    wire.socket
        .read_exact(&mut answer)
        .map_err(|error| lost(&error))?;
    match &answer {
        b"S" => Ok(true),
        b"N" => Ok(false),
        b"E" => Err(Error::transient("the server cannot take a connection now")),
        _ => Err(not_postgres()),
    }
}

pub(crate) fn handshake(wire: &mut Wire, ssl: &Ssl, host: &str) -> Result<()> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Error::failed("TLS does not take this host name"))?;
    let mut tls =
        ClientConnection::new(Arc::new(config(ssl)?), name).map_err(|error| explain(&error))?;
    while tls.is_handshaking() {
        match tls.complete_io(&mut wire.socket) {
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                wire.patience.wait(
                    &wire.socket,
                    if tls.wants_write() {
                        PollFlags::OUT
                    } else {
                        PollFlags::IN
                    },
                    None,
                )?;
            }
            Err(error) => return Err(cause(&error).map_or_else(|| lost(&error), explain)),
        }
    }
    wire.tls = Some(Box::new(tls));
    Ok(())
}

pub(crate) fn cause(error: &std::io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub(crate) fn explain(error: &rustls::Error) -> Error {
    let (problem, help) = match error {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => (
            "the server's certificate is not signed by an authority in sslrootcert".to_owned(),
            "point sslrootcert at the certificate of the authority that signed the server's",
        ),
        rustls::Error::InvalidCertificate(CertificateError::NotValidForName) => (
            "the server's certificate is not for this host name".to_owned(),
            "connect by a name that the certificate holds, or use sslmode=verify-ca",
        ),
        rustls::Error::InvalidCertificate(why) => (
            format!("the server's certificate is refused: {why}"),
            "check it with openssl verify, and check the clock",
        ),
        other => (
            format!("TLS failed: {other}"),
            "check sslcert and sslkey, and see the server's log",
        ),
    };
    Error::failed(problem).with_help(help)
}

/// The hash of the server's certificate that SCRAM binds to (RFC 5929), if its signature names a
/// hash.
pub(crate) fn channel_binding(wire: &Wire) -> Option<Vec<u8>> {
    let certificate = wire.tls.as_ref()?.peer_certificates()?.first()?;
    let oid = trust::decode(certificate)
        .ok()?
        .signature_algorithm()
        .oid
        .to_string();
    let (rsa, ecdsa) = (
        oid.strip_prefix("1.2.840.113549.1.1."),
        oid.strip_prefix("1.2.840.10045.4."),
    );
    let algorithm = match (rsa, ecdsa) {
        (Some("4" | "5" | "11"), _) | (_, Some("1" | "3.2")) => &digest::SHA256,
        (Some("12"), _) | (_, Some("3.3")) => &digest::SHA384,
        (Some("13"), _) | (_, Some("3.4")) => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}

fn config(ssl: &Ssl) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let versions: Vec<_> = [
        ssl.allows_1_3.then_some(&TLS13),
        ssl.allows_1_2.then_some(&TLS12),
    ]
    .into_iter()
    .flatten()
    .collect();
    let builder =
        ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
    let builder = builder.map_err(|error| explain(&error))?.dangerous();
    let builder = builder.with_custom_certificate_verifier(Arc::new(Trust::new(ssl, &provider)?));
    let mut config = match &ssl.cert {
        Some(cert) => builder.with_client_cert_resolver(Arc::new(identity(
            cert,
            ssl.key.as_deref(),
            &provider,
        )?)),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = ssl.sni;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

fn identity(
    cert: &Path,
    key: Option<&Path>,
    provider: &CryptoProvider,
) -> Result<SingleCertAndKey> {
    let chain = read_pem::<CertificateDer>("sslcert", cert)?;
    let key = key.ok_or_else(|| {
        Error::failed("there is a client certificate but no key").with_help("set sslkey")
    })?;
    if key
        .metadata()
        .is_ok_and(|file| file.mode() & if file.uid() == 0 { 0o037 } else { 0o077 } != 0)
    {
        return Err(
            Error::failed(format!("others may read the private key {}", key.display()))
                .with_help("run chmod 600 on it"),
        );
    }
    let help =
        "txferry reads PEM keys without a passphrase; openssl pkey -in OLD -out NEW removes one";
    let key = read_pem::<PrivateKeyDer>("sslkey", key)
        .map_err(|error| error.with_help(help))?
        .remove(0);
    let key = provider
        .key_provider
        .load_private_key(key)
        .map_err(|error| explain(&error).with_help(help))?;
    Ok(CertifiedKey::new(chain, key).into())
}

/// At least one item.
fn read_pem<T: PemObject>(parameter: &str, path: &Path) -> Result<Vec<T>> {
    let failed = |why: String| {
        Error::failed(format!(
            "cannot read the {parameter} file {}: {why}",
            path.display()
        ))
    };
    let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    let items = T::pem_slice_iter(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .collect::<Result<Vec<T>, _>>();
    items
        .ok()
        .filter(|items| !items.is_empty())
        .ok_or_else(|| failed("it holds no such certificate or key in PEM form".to_owned()))
}
