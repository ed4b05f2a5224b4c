//! What the failures of a socket or of TLS mean for the user.

use std::io;

use rustls::{AlertDescription, CertificateError};
use txferry_core::Error;

/// The error for a read or a write that failed. It is transient, unless TLS has refused something.
pub(crate) fn lost(error: &io::Error) -> Error {
    use AlertDescription::{BadRecordMac, InternalError};
    // In TLS 1.3 an alert is how a client learns that its certificate was refused.
    if let Some(alert @ rustls::Error::AlertReceived(why)) = tls_cause(error)
        && !matches!(why, BadRecordMac | InternalError)
    {
        return tls_failure(alert);
    }
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return Error::transient("the server closed the connection");
    }
    Error::transient(format!("the connection was lost: {error}"))
}

/// The TLS error that an I/O error wraps, if any.
pub(crate) fn tls_cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub(crate) fn tls_failure(error: &rustls::Error) -> Error {
    let rustls::Error::InvalidCertificate(why) = error else {
        return Error::failed(format!("TLS failed: {error}"))
            .with_help("check sslcert and sslkey, and see the server's log");
    };
    match why {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            Error::failed("the server's certificate is not signed by an authority in sslrootcert")
                .with_help(
                    "point sslrootcert at the certificate of the authority that signed the \
                     server's",
                )
        }
        CertificateError::NotValidForName => {
            Error::failed("the server's certificate is not for this host name")
                .with_help("connect by a name that the certificate holds, or use sslmode=verify-ca")
        }
        _ => Error::failed(format!("the server's certificate is refused: {why}"))
            .with_help("check it with openssl verify, and check the clock"),
    }
}

/// The error for a server whose first answer is not PostgreSQL's.
pub(crate) fn not_postgres() -> Error {
    Error::failed("the server does not speak PostgreSQL's protocol")
        .with_help("check the host and the port")
}
