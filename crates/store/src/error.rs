//! Between the errors of `std::io` and txferry's own.

use std::io;

use txferry_core::{Error, ErrorKind};

/// The [`Error::code`] of a file that is not there.
pub const NOT_FOUND: &str = "not_found";

/// The error behind a failed `read` or `write`, with its kind and help if it had them.
pub fn failure(error: io::Error) -> Error {
    use io::ErrorKind as Io;
    let error = match error.downcast::<Error>() {
        Ok(ours) => return ours,
        Err(error) => error,
    };
    let failed = Error::failed(error.to_string());
    match error.kind() {
        Io::NotFound => failed.with_code(NOT_FOUND),
        Io::StorageFull | Io::QuotaExceeded => {
            Error::transient(format!("the disk is full: {error}"))
                .with_note("nothing was lost")
                .with_help("free some space on that disk")
        }
        Io::TimedOut
        | Io::ConnectionRefused
        | Io::ConnectionReset
        | Io::ConnectionAborted
        | Io::BrokenPipe => failed.with_kind(ErrorKind::Transient),
        _ => failed,
    }
}

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
