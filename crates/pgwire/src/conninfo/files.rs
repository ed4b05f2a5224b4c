//! The pgpass file and service files. A byte-order mark or CRLF changes nothing.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use txferry_core::{Error, Result};

use super::syntax::{self, Pairs};

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(bytes)
        .split(|byte| matches!(byte, b'\n' | b'\r'))
}

/// The password on the first line that matches a host, a port, a database and a user.
pub(super) fn password(path: &Path, wanted: [&[&str]; 4]) -> Option<Vec<u8>> {
    let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    if metadata.permissions().mode() & 0o077 != 0 {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            tracing::warn!(
                "ignoring {}, which others may read: run chmod 600 on it",
                path.display()
            )
        });
        return None;
    }
    lines(&std::fs::read(path).ok()?)
        .filter(|line| !line.starts_with(b"#"))
        .find_map(|line| password_on(line, wanted))
}

/// The password on one line, if each field before it is `*` or one of the names wanted for it.
fn password_on(mut line: &[u8], wanted: [&[&str]; 4]) -> Option<Vec<u8>> {
    for names in wanted {
        let is_wildcard = line.starts_with(b"*:");
        let field = take_field(&mut line);
        if !is_wildcard && !names.iter().any(|name| name.as_bytes() == field) {
            return None;
        }
    }
    let password = take_field(&mut line);
    (!password.is_empty()).then_some(password)
}

/// Takes the text up to the next `:` off the line. A backslash escapes the byte after it.
fn take_field(line: &mut &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    while let Some(&byte) = line.split_off_first() {
        match byte {
            b':' => break,
            b'\\' => field.push(line.split_off_first().copied().unwrap_or(byte)),
            _ => field.push(byte),
        }
    }
    field
}

/// The parameters of a service, from the first of the files that defines it.
pub(super) fn service(name: &str, paths: &[PathBuf]) -> Result<Pairs> {
    for path in paths {
        let Ok(bytes) = std::fs::read(path) else {
            continue;
        };
        let text: Vec<String> = lines(&bytes)
            .map(|line| String::from_utf8_lossy(line).trim().to_owned())
            .collect();
        let Some(header) = text.iter().position(|line| *line == format!("[{name}]")) else {
            continue;
        };
        let section: Vec<&String> = text[header + 1..]
            .iter()
            .take_while(|line| !line.starts_with('['))
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();
        let mut pairs = Pairs::new();
        // Of two values for one key the first stands, so it is set last.
        for line in section.into_iter().rev() {
            let (key, value) = line.split_once('=').unwrap_or(("", ""));
            syntax::set(&mut pairs, key.trim(), value.trim().to_owned())
                .map_err(|error| error.context(format!("in {}", path.display())))?;
        }
        return Ok(pairs);
    }
    Err(
        Error::usage(format!("no service file defines the service {name:?}"))
            .with_help("define it in ~/.pg_service.conf, or in the file that PGSERVICEFILE names"),
    )
}

/// The name of the account that runs this process.
pub(super) fn account_name() -> Option<String> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").ok()?;
    for line in accounts.lines() {
        let fields: Vec<&str> = line.split(':').collect();
        if let [name, _password, id, ..] = fields[..]
            && id == uid
        {
            return Some(name.to_owned());
        }
    }
    None
}
