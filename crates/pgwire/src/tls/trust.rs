//! Which servers' certificates are accepted: those that libpq accepts.
//!
//! With a root certificate at hand the chain is checked, whatever the mode; only `verify-full`
//! checks the name. The web's rules refuse three things that PostgreSQL's manual tells people to
//! make, so those are checked here: a self-signed certificate that is its own root, a version 1
//! certificate signed by a root, and a name that is only a common name.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use txferry_core::{Error, Result};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, Version};

use super::pem::read_pem;
use crate::conninfo::{Ssl, SslMode};

/// The checker of a server's certificate, for one connection string.
#[derive(Debug)]
pub(super) struct Trust {
    /// Checks a chain by the web's rules. With `None`, any certificate is accepted.
    web: Option<Arc<WebPkiServerVerifier>>,
    /// The roots that a self-signed or a version 1 certificate may rest on.
    own_roots: Vec<CertificateDer<'static>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    pub fn new(ssl: &Ssl, provider: &Arc<CryptoProvider>) -> Result<Trust> {
        let algorithms = provider.signature_verification_algorithms;
        let mut trust = Trust {
            web: None,
            own_roots: Vec::new(),
            checks_name: ssl.mode == SslMode::VerifyFull,
            algorithms,
        };
        let roots = match &ssl.root_cert {
            Some(path) if path.as_os_str() == "system" => {
                rustls_native_certs::load_native_certs().certs
            }
            Some(path) if ssl.mode >= SslMode::VerifyCa || path.exists() => {
                let roots = read_pem("sslrootcert", path)?;
                // Revocation is only checked by the web's rules.
                if ssl.crl.is_none() {
                    trust.own_roots = roots.clone();
                }
                roots
            }
            None if ssl.mode >= SslMode::VerifyCa => {
                let message = "there is no root certificate to check the server's against";
                return Err(Error::failed(message).with_help(
                    "set sslrootcert to a file or to system, or put the file at \
                     ~/.postgresql/root.crt",
                ));
            }
            _ => return Ok(trust),
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let revoked = match &ssl.crl {
            Some(path) => read_pem("sslcrl", path)?,
            None => Vec::new(),
        };
        let web = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(revoked)
            .build()
            .map_err(|error| Error::failed(format!("cannot use the root certificates: {error}")))?;
        trust.web = Some(web);
        Ok(trust)
    }

    /// Whether the certificate is one of the user's roots, or is of version 1 and signed by one.
    fn rests_on_own_root(&self, bytes: &CertificateDer<'_>, leaf: &Certificate) -> bool {
        let is_version_1 = leaf.tbs_certificate().version() == Version::V1;
        let has_signed = |root: &CertificateDer<'_>| {
            decode(root).is_ok_and(|root| self.is_signed_by(leaf, &root))
        };
        self.own_roots
            .iter()
            .any(|root| root == bytes || (is_version_1 && has_signed(root)))
    }

    fn is_signed_by(&self, leaf: &Certificate, root: &Certificate) -> bool {
        if leaf.tbs_certificate().issuer() != root.tbs_certificate().subject() {
            return false;
        }
        let mut algorithm_id = Vec::new();
        let Ok(()) = leaf.signature_algorithm().encode_value(&mut algorithm_id) else {
            return false;
        };
        let Ok(signed) = leaf.tbs_certificate().to_der() else {
            return false;
        };
        let known = self.algorithms.all.iter();
        let algorithms = known.filter(|algorithm| *algorithm.signature_alg_id() == *algorithm_id);
        verifies(root, algorithms, &signed, leaf.signature().raw_bytes())
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Certificate, CertificateError> {
    Certificate::from_der(bytes).map_err(|_| CertificateError::BadEncoding)
}

/// Whether the signer's key made this signature, by one of the algorithms that fit the key.
fn verifies<'a>(
    signer: &Certificate,
    algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate().subject_public_key_info();
    let mut kind = Vec::new();
    key.algorithm.encode_value(&mut kind).is_ok()
        && algorithms
            .filter(|algorithm| *algorithm.public_key_alg_id() == *kind)
            .any(|algorithm| {
                algorithm
                    .verify_signature(key.subject_public_key.raw_bytes(), message, signature)
                    .is_ok()
            })
}

fn check_dates(leaf: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = leaf.tbs_certificate().validity();
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet);
    }
    if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired);
    }
    Ok(())
}

/// Whether the certificate names the host. Its common name counts only if it has no alternative
/// name of the host's own kind: a DNS name or an IP address.
fn is_for(leaf: &Certificate, host: &str) -> bool {
    let address = match host.parse() {
        Ok(IpAddr::V4(address)) => Some(address.octets().to_vec()),
        Ok(IpAddr::V6(address)) => Some(address.octets().to_vec()),
        Err(_) => None,
    };
    let names_host = |name: &str| match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, host_domain))) => {
            address.is_none() && domain.eq_ignore_ascii_case(host_domain)
        }
        _ => name.eq_ignore_ascii_case(host),
    };
    let alternatives = match leaf.tbs_certificate().get_extension::<SubjectAltName>() {
        Ok(Some((_critical, names))) => names.0,
        Ok(None) => Vec::new(),
        Err(_) => return false,
    };
    let mut has_name_of_hosts_kind = false;
    for name in &alternatives {
        match name {
            GeneralName::DnsName(name) if names_host(name.as_str()) => return true,
            GeneralName::IpAddress(bytes) if Some(bytes.as_bytes()) == address.as_deref() => {
                return true;
            }
            GeneralName::DnsName(_) if address.is_none() => has_name_of_hosts_kind = true,
            GeneralName::IpAddress(_) if address.is_some() => has_name_of_hosts_kind = true,
            _ => {}
        }
    }
    if has_name_of_hosts_kind {
        return false;
    }
    match leaf.tbs_certificate().subject().common_name() {
        Ok(Some(name)) => names_host(&name.value()),
        _ => false,
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        bytes: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(web) = &self.web else {
            return Ok(ServerCertVerified::assertion());
        };
        let leaf = decode(bytes)?;
        if self.rests_on_own_root(bytes, &leaf) {
            check_dates(&leaf, now)?;
        } else {
            match web.verify_server_cert(bytes, intermediates, host, ocsp, now) {
                // The name is checked last, so the chain is sound.
                Err(rustls::Error::InvalidCertificate(
                    NotValidForName | NotValidForNameContext { .. },
                )) => {}
                verdict => return verdict,
            }
        }
        if self.checks_name && !is_for(&leaf, &host.to_str()) {
            return Err(NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        bytes: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let schemes = self
            .algorithms
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signed.scheme);
        let is_valid = verifies(
            &decode(bytes)?,
            schemes.flat_map(|(_, algorithms)| *algorithms),
            message,
            signed.signature(),
        );
        if is_valid {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        bytes: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = decode(bytes)?
            .tbs_certificate()
            .subject_public_key_info()
            .to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
