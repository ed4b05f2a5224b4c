//! How the demo's account looks on standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use txferry_core::{Result, Stop};

use crate::output::write_error;

/// Starts one of the numbered acts. On a terminal it first leaves time to read the one before.
pub fn act(number: u32, title: &str, stop: &Stop) -> Result<()> {
    const READING_TIME: Duration = Duration::from_millis(1200);
    if io::stdout().is_terminal() {
        stop.sleep(READING_TIME)?;
    }
    heading(&format!("{number}. {title}"))
}

/// A line after an empty one, in bold where that is possible and wanted.
pub fn heading(text: &str) -> Result<()> {
    let no_color = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if io::stdout().is_terminal() && !no_color {
        say(&format!("\n\x1b[1m{text}\x1b[0m"))
    } else {
        say(&format!("\n{text}"))
    }
}

/// What happens at one place, such as the source or the target.
pub fn line(place: &str, text: impl Display) -> Result<()> {
    say(&format!("  {place:<9}{text}"))
}

pub fn say(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(write_error)
}

/// A number with commas between its thousands.
pub fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}
