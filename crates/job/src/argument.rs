//! Users' names within the commands that messages suggest.

/// The name, quoted if a shell would not take it as one word.
pub fn as_argument(name: &str) -> String {
    // No name holds the one character that cannot be quoted, which is NUL.
    shlex::try_quote(name).unwrap_or_default().into_owned()
}
