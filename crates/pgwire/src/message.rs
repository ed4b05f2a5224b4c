//! The bodies of the server's messages. A short or malformed one is an error, never a panic.

use txferry_core::{Error, ErrorKind, Result};

use crate::sqlstate;

/// The types of the fields of an ErrorResponse or a NoticeResponse.
pub(crate) mod field {
    pub const CODE: char = 'C';
    pub const CONTEXT: char = 'W';
    pub const DETAIL: char = 'D';
    pub const HINT: char = 'H';
    pub const MESSAGE: char = 'M';
    pub const SEVERITY: char = 'V';
}

/// What is left of a message's body.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(cut_short)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }
}

fn cut_short() -> Error {
    Error::failed("the server sent a message that is cut short")
}

pub(crate) fn unexpected(tag: u8) -> Error {
    Error::failed(format!(
        "the server sent an unexpected message of type {:?}",
        char::from(tag)
    ))
}

/// The zero-terminated strings of a body.
pub(crate) fn strings(body: &[u8]) -> impl Iterator<Item = String> {
    body.split(|byte| *byte == 0)
        .map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

/// One field of an ErrorResponse or NoticeResponse.
pub(crate) fn field(body: &[u8], kind: char) -> Option<String> {
    strings(body).find_map(|text| text.strip_prefix(kind).map(str::to_owned))
}

/// Whether the server closes the connection after this ErrorResponse.
pub(crate) fn is_fatal(body: &[u8]) -> bool {
    matches!(
        field(body, field::SEVERITY).as_deref(),
        Some("FATAL" | "PANIC")
    )
}

/// The error in an ErrorResponse. Its detail and context become the note, and its hint the help.
pub(crate) fn server_error(body: &[u8]) -> Error {
    let code = field(body, field::CODE).unwrap_or_default();
    let message = field(body, field::MESSAGE).unwrap_or_default();
    let mut error = Error::new(kind_of(&code), message).with_code(code);
    let detail = field(body, field::DETAIL);
    let context = field(body, field::CONTEXT).map(without_options);
    let notes: Vec<String> = [detail, context].into_iter().flatten().collect();
    if !notes.is_empty() {
        error = error.with_note(notes.join("\n"));
    }
    if let Some(hint) = field(body, field::HINT) {
        error = error.with_help(hint);
    }
    error
}

/// Whether an error with this SQLSTATE is worth another try.
fn kind_of(code: &str) -> ErrorKind {
    match code {
        // A malformed binary value gives this code too, and would give it again.
        sqlstate::PROTOCOL_VIOLATION => ErrorKind::Failed,
        sqlstate::ADMIN_SHUTDOWN
        | sqlstate::CRASH_SHUTDOWN
        | sqlstate::CANNOT_CONNECT_NOW
        | sqlstate::IDLE_SESSION_TIMEOUT
        | sqlstate::IDLE_IN_TRANSACTION_SESSION_TIMEOUT
        | sqlstate::TOO_MANY_CONNECTIONS
        | sqlstate::SERIALIZATION_FAILURE
        | sqlstate::DEADLOCK_DETECTED => ErrorKind::Transient,
        _ if code.starts_with(sqlstate::CLASS_CONNECTION_EXCEPTION) => ErrorKind::Transient,
        _ => ErrorKind::Failed,
    }
}

/// An error's context quotes the statement that a block ran, and the options of a user mapping or a
/// server hold passwords.
fn without_options(context: String) -> String {
    match context.split_once(" OPTIONS (") {
        Some((head, _)) => format!("{head} OPTIONS (…)"),
        None => context,
    }
}

/// The number of rows in a CommandComplete, or 0 if it names none.
pub(crate) fn row_count(body: &[u8]) -> u64 {
    let tag = strings(body).next().unwrap_or_default();
    let last_word = tag.rsplit(' ').next().unwrap_or_default();
    last_word.parse().unwrap_or(0)
}
