//! Asking the user before a command does something drastic.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use txferry_core::{Error, Result, Stop};

use crate::output::write_error;

/// Whether someone would see a question, and could answer it.
pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Fails unless the user answers yes. With no terminal to ask on, it fails at once.
pub fn confirm(action: &str, stop: &Stop) -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(Error::usage(format!("this would {action}"))
            .with_note("nothing was changed")
            .with_help("add --yes"));
    }
    write!(io::stderr(), "This will {action}. Go on? [y/N] ").map_err(write_error)?;
    match read_line(stop)?.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::failed("not confirmed").with_note("nothing was changed")),
    }
}

/// One line of standard input, or an empty one if none can be read.
///
/// Reading cannot be interrupted, so another thread reads while this one waits for it or for
/// Ctrl-C.
fn read_line(stop: &Stop) -> Result<String> {
    let wait_is_over = stop.child();
    let has_read = wait_is_over.clone();
    let reader = std::thread::spawn(move || {
        let line = io::stdin().lines().next();
        has_read.request();
        line
    });
    while wait_is_over.sleep(Duration::from_secs(60)).is_ok() {}
    stop.check()?;
    match reader.join() {
        Ok(Some(Ok(line))) => Ok(line),
        _ => Ok(String::new()),
    }
}
