//! The wording of the log's errors.

use std::io;

use txferry_core::Error;
use txferry_core::error::DAMAGED;

/// The failure to do what `verb` says to the log in the folder `label`.
pub(crate) fn failure(label: &str, verb: &str, error: io::Error) -> Error {
    txferry_store::failure(error).context(format!("cannot {verb} the event log in {label}"))
}

/// Says that the log's bytes are not those that were written. [`failure`] unwraps it again.
pub(crate) fn damage(what: impl std::fmt::Display) -> io::Error {
    let error = Error::failed(format!("it is damaged: {what}")).with_code(DAMAGED);
    io::Error::other(error.with_help(
        "delete that folder and start again; txferry will say if the source has moved on",
    ))
}
