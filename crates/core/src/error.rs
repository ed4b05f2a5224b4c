//! The one error type. Its kind tells the caller what to do next, and its text tells the user.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The [`Error::code`] of a refusal because another process has the replication.
pub const BUSY: &str = "busy";

/// The [`Error::code`] of a log or a dump whose bytes are not those that were written.
pub const DAMAGED: &str = "damaged";

/// What the caller should do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The command line is wrong.
    Usage,
    /// Trying again will not help until someone changes something.
    Failed,
    /// A server is out of reach, or lost a race. The same work may succeed later.
    Transient,
    /// The transaction that was being decoded has aborted: discard it and go on.
    TransactionRollback,
    /// The user asked txferry to stop.
    Stopped,
}

/// What failed, what state things are in (`note`), and the way out (`help`). Never holds a
/// password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    code: Option<String>,
    note: Option<String>,
    help: Option<String>,
    object: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            code: None,
            note: None,
            help: None,
            object: None,
        }))
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "stopped on request")
    }

    /// The refusal of something that a newer txferry has stored.
    pub fn newer_format(what: impl Display, version: u32, known: u32) -> Self {
        Self::failed(format!(
            "{what} has format version {version}, and this txferry reads up to version {known}"
        ))
        .with_help("use the newer txferry that wrote it")
    }

    /// Puts a few words before the message: `"{context}: {message}"`.
    #[must_use]
    pub fn context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// What callers tell errors apart by: a SQLSTATE, the number of a metastore's exception, or a
    /// word like [`BUSY`].
    #[must_use]
    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        self.0.code = Some(code.into());
        self
    }

    #[must_use]
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.0.note = Some(note.into());
        self
    }

    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Names the object that the target has refused, as `skip` takes it.
    #[must_use]
    pub fn about(mut self, object: impl Into<String>) -> Self {
        self.0.object = Some(object.into());
        self
    }

    pub fn object(&self) -> Option<&str> {
        self.0.object.as_deref()
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same work may succeed if it is tried again.
    pub fn is_transient(&self) -> bool {
        self.0.kind == ErrorKind::Transient
    }

    pub fn code(&self) -> Option<&str> {
        self.0.code.as_deref()
    }

    pub fn note(&self) -> Option<&str> {
        self.0.note.as_deref()
    }

    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }
}
