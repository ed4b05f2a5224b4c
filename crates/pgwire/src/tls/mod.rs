//! Turning a new socket into a TLS connection. The files are read each time, so a renewed
//! certificate needs no restart.

mod pem;
mod trust;

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest;
use rustix::event::PollFlags;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection};
use txferry_core::{Error, Result};

use self::pem::read_pem;
use self::trust::Trust;
use crate::conninfo::Ssl;
use crate::error::{lost, not_postgres, tls_cause, tls_failure};
use crate::wire::Wire;

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

/// Asks whether the server offers TLS.
pub(crate) fn is_offered(wire: &mut Wire) -> Result<bool> {
    wire.put(&SSL_REQUEST)?;
    wire.flush()?;
    wire.patience.wait(&wire.socket, PollFlags::IN, None)?;
    // The answer is read without the buffer, so that nothing which came in the clear after it can
    // pass for encrypted.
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

/// Sets up TLS, and checks the server's certificate.
pub(crate) fn handshake(wire: &mut Wire, ssl: &Ssl, host: &str) -> Result<()> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Error::failed("TLS does not take this host name"))?;
    let mut tls =
        ClientConnection::new(Arc::new(config(ssl)?), name).map_err(|error| tls_failure(&error))?;
    while tls.is_handshaking() {
        match tls.complete_io(&mut wire.socket) {
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let events = if tls.wants_write() {
                    PollFlags::OUT
                } else {
                    PollFlags::IN
                };
                wire.patience.wait(&wire.socket, events, None)?;
            }
            Err(error) => {
                return Err(match tls_cause(&error) {
                    Some(cause) => tls_failure(cause),
                    None => lost(&error),
                });
            }
        }
    }
    wire.tls = Some(Box::new(tls));
    Ok(())
}

/// The hash of the server's certificate that SCRAM binds to (RFC 5929), if its signature names a
/// hash.
pub(crate) fn channel_binding(wire: &Wire) -> Option<Vec<u8>> {
    let certificate = wire.tls.as_ref()?.peer_certificates()?.first()?;
    let decoded = trust::decode(certificate).ok()?;
    let algorithm = binding_hash(&decoded.signature_algorithm().oid.to_string())?;
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}

/// The hash to bind with, for the OID of a signature algorithm. SHA-256 replaces the weaker ones.
fn binding_hash(oid: &str) -> Option<&'static digest::Algorithm> {
    const RSA_MD5: &str = "1.2.840.113549.1.1.4";
    const RSA_SHA1: &str = "1.2.840.113549.1.1.5";
    const RSA_SHA256: &str = "1.2.840.113549.1.1.11";
    const RSA_SHA384: &str = "1.2.840.113549.1.1.12";
    const RSA_SHA512: &str = "1.2.840.113549.1.1.13";
    const ECDSA_SHA1: &str = "1.2.840.10045.4.1";
    const ECDSA_SHA256: &str = "1.2.840.10045.4.3.2";
    const ECDSA_SHA384: &str = "1.2.840.10045.4.3.3";
    const ECDSA_SHA512: &str = "1.2.840.10045.4.3.4";
    match oid {
        RSA_MD5 | RSA_SHA1 | RSA_SHA256 | ECDSA_SHA1 | ECDSA_SHA256 => Some(&digest::SHA256),
        RSA_SHA384 | ECDSA_SHA384 => Some(&digest::SHA384),
        RSA_SHA512 | ECDSA_SHA512 => Some(&digest::SHA512),
        _ => None,
    }
}

fn config(ssl: &Ssl) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut versions = Vec::new();
    if ssl.allows_1_3 {
        versions.push(&TLS13);
    }
    if ssl.allows_1_2 {
        versions.push(&TLS12);
    }
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .map_err(|error| tls_failure(&error))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trust::new(ssl, &provider)?));
    let mut config = match &ssl.cert {
        Some(cert) => {
            let identity = identity(cert, ssl.key.as_deref(), &provider)?;
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = ssl.sni;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The client's own certificate and key.
fn identity(
    cert: &Path,
    key: Option<&Path>,
    provider: &CryptoProvider,
) -> Result<SingleCertAndKey> {
    let chain = read_pem::<CertificateDer>("sslcert", cert)?;
    let key = key.ok_or_else(|| {
        Error::failed("there is a client certificate but no key").with_help("set sslkey")
    })?;
    if is_open_to_others(key) {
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
        .map_err(|error| tls_failure(&error).with_help(help))?;
    Ok(CertifiedKey::new(chain, key).into())
}

/// As in libpq, a key that belongs to root may also be read by its group.
fn is_open_to_others(key: &Path) -> bool {
    let Ok(file) = key.metadata() else {
        return false;
    };
    let forbidden = if file.uid() == 0 { 0o037 } else { 0o077 };
    file.mode() & forbidden != 0
}
