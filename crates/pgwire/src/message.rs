//! The bodies of the server's messages. A short or malformed one is an error, never a panic.

use txferry_core::{Error, ErrorKind, Result};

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
    matches!(field(body, 'V').as_deref(), Some("FATAL" | "PANIC"))
}

pub(crate) fn server_error(body: &[u8]) -> Error {
    let code = field(body, 'C').unwrap_or_default();
    let kind = match code.as_str() {
        // A malformed binary value gives this code too, and would give it again.
        "08P01" => ErrorKind::Failed,
        "57P01" | "57P02" | "57P03" | "57P05" | "25P03" | "53300" | "40001" | "40P01" => {
            ErrorKind::Transient
        }
        code if code.starts_with("08") => ErrorKind::Transient,
        _ => ErrorKind::Failed,
    };
    let mut error = Error::new(kind, field(body, 'M').unwrap_or_default()).with_code(code);
    // The context quotes the statement that a block ran, and the options of a user mapping or a
    // server hold passwords.
    let context = field(body, 'W').map(|text| match text.split_once(" OPTIONS (") {
        Some((head, _)) => format!("{head} OPTIONS (…)"),
        None => text,
    });
    let notes: Vec<String> = field(body, 'D').into_iter().chain(context).collect();
    if !notes.is_empty() {
        error = error.with_note(notes.join("\n"));
    }
    match field(body, 'H') {
        Some(hint) => error.with_help(hint),
        None => error,
    }
}

/// The number of rows in a CommandComplete, or 0 if it names none.
pub(crate) fn row_count(body: &[u8]) -> u64 {
    strings(body)
        .next()
        .and_then(|tag| tag.rsplit(' ').next()?.parse().ok())
        .unwrap_or(0)
}
