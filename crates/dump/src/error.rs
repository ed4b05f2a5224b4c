//! The wording of damage to a dump.

use txferry_core::Error;
use txferry_core::error::DAMAGED;

/// Says that a dump's bytes are not those that were written.
pub(crate) fn damaged(what: impl std::fmt::Display) -> Error {
    Error::failed(format!("the dump is damaged: {what}"))
        .with_code(DAMAGED)
        .with_help(
            "copy that file again from where the dump was made, or make a new dump in an empty \
             place",
        )
}
