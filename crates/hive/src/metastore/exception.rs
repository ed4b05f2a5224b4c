//! What a metastore's exceptions mean.
//!
//! A call declares its exceptions as numbered fields of its reply, and that number becomes the
//! [`Error::code`]. Callers decide by it. But Hive gives one type to troubles that must be told
//! apart in three cases, where only the message's words differ. No other module reads those words.

use txferry_core::Error;

use crate::thrift::Struct;

/// The error for an exception. It is transient if the metastore's own database or the file system
/// had a passing trouble. Hive reports those as a `MetaException`, like any lasting one.
pub(super) fn to_error(thrown: &Struct) -> Error {
    const PASSING: [&str; 6] = [
        "deadlock",
        "lock wait",
        "lock could not be obtained",
        "connection",
        "communications link",
        "safe mode",
    ];
    const MAX_CHARS: usize = 600;
    let message = thrown
        .text(1)
        .and_then(|text| text.lines().next())
        .unwrap_or("no reason was given");
    let lower_case = message.to_lowercase();
    let is_passing = names_a_cause(message) && PASSING.iter().any(|it| lower_case.contains(it));
    let message: String = message.chars().take(MAX_CHARS).collect();
    if is_passing {
        Error::transient(message)
    } else {
        Error::failed(message)
    }
}

/// Whether a message passes on a Java exception from below the metastore.
fn names_a_cause(message: &str) -> bool {
    message.contains("Exception")
}

/// Whether the metastore answered a call with an error, as opposed to not answering it.
pub fn is_declared(error: &Error) -> bool {
    error.code().is_some()
}

/// Whether an object does not exist, which its call says by the exception in `field`. Hive 3 throws
/// the same exception when it fails to read its own database, and then names the cause.
pub(super) fn is_not_found(error: &Error, field: i16) -> bool {
    error.code() == Some(&field.to_string()) && !names_a_cause(&error.to_string())
}

/// Whether a constraint was refused because another has its name. The calls that add constraints
/// declare no exception for that.
pub fn is_constraint_name_taken(error: &Error) -> bool {
    error.to_string().contains("already exists")
}
