//! Which servers' certificates are accepted: those that libpq accepts.
//!
//! With a root certificate at hand the chain is checked, whatever the mode; only `verify-full`
//! checks the name. The web's rules refuse three things that PostgreSQL's manual tells people to
//! make, so those are checked here: a self-signed certificate that is its own root, a version 1
//! certificate signed by a root, and a name that is only a common name.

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

use super::read_pem;
use crate::conninfo::{Ssl, SslMode};

#[derive(Debug)]
pub(super) struct Trust {
    /// `None` accepts any certificate.
    web: Option<Arc<WebPkiServerVerifier>>,
    /// The roots that the two older forms may rest on.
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
                trust.own_roots = if ssl.crl.is_none() {
                    roots.clone()
                } else {
                    Vec::new()
                };
                roots
            }
            None if ssl.mode >= SslMode::VerifyCa => {
                return Err(Error::failed("there is no root certificate to check the server's against")
                    .with_help("set sslrootcert to a file or to system, or put the file at ~/.postgresql/root.crt"));
            }
            _ => return Ok(trust),
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let revoked = ssl
            .crl
            .as_ref()
            .map(|path| read_pem("sslcrl", path))
            .transpose()?
            .unwrap_or_default();
        let web = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(revoked)
            .build();
        trust.web = Some(web.map_err(|error| {
            Error::failed(format!("cannot use the root certificates: {error}"))
        })?);
        Ok(trust)
    }

    /// Whether the certificate is one of the user's roots, or is of version 1 and signed by one.
    fn rests_on_own_root(&self, bytes: &CertificateDer<'_>, leaf: &Certificate) -> bool {
        let signed_by = |root: Certificate| {
            let named = leaf.signature_algorithm();
            let mut named_bytes = Vec::new();
            named.encode_value(&mut named_bytes).ok()?;
            let algorithms = self
                .algorithms
                .all
                .iter()
                .filter(|algorithm| *algorithm.signature_alg_id() == *named_bytes);
            let signed = leaf.tbs_certificate().to_der().ok()?;
            let is_issuer = leaf.tbs_certificate().issuer() == root.tbs_certificate().subject();
            Some(is_issuer && verifies(&root, algorithms, &signed, leaf.signature().raw_bytes()))
        };
        let is_old = leaf.tbs_certificate().version() == Version::V1;
        self.own_roots.iter().any(|root| {
            root == bytes || (is_old && decode(root).ok().and_then(signed_by) == Some(true))
        })
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<Certificate, CertificateError> {
    Certificate::from_der(bytes).map_err(|_| CertificateError::BadEncoding)
}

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
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => {
            Err(CertificateError::NotValidYet)
        }
        now if now > validity.not_after.to_unix_duration().as_secs() => {
            Err(CertificateError::Expired)
        }
        _ => Ok(()),
    }
}

/// The common name counts only if there is no alternative name of the host's own kind.
fn is_for(leaf: &Certificate, host: &str) -> bool {
    let address = host
        .parse::<std::net::IpAddr>()
        .ok()
        .map(|address| match address {
            std::net::IpAddr::V4(address) => address.octets().to_vec(),
            std::net::IpAddr::V6(address) => address.octets().to_vec(),
        });
    let matches = |name: &str| match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, host_domain))) => {
            address.is_none() && domain.eq_ignore_ascii_case(host_domain)
        }
        _ => name.eq_ignore_ascii_case(host),
    };
    let Ok(extension) = leaf.tbs_certificate().get_extension::<SubjectAltName>() else {
        return false;
    };
    let mut common_name_counts = true;
    for name in extension.iter().flat_map(|(_, names)| &names.0) {
        match name {
            GeneralName::DnsName(name) if matches(name.as_str()) => return true,
            GeneralName::IpAddress(bytes) if Some(bytes.as_bytes()) == address.as_deref() => {
                return true;
            }
            GeneralName::DnsName(_) => common_name_counts &= address.is_some(),
            GeneralName::IpAddress(_) => common_name_counts &= address.is_none(),
            _ => {}
        }
    }
    common_name_counts
        && matches!(leaf.tbs_certificate().subject().common_name(), Ok(Some(name)) if matches(&name.value()))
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
