//! The commands that describe the command line itself: `completions` and `man`.

use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;
use txferry_core::Result;

use crate::cli::Cli;
use crate::output::write_error;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "txferry", &mut script);
    io::stdout().write_all(&script).map_err(write_error)
}

/// Prints the main page, or writes a page for each command to a folder.
pub fn man(folder: Option<&Path>) -> Result<()> {
    let Some(folder) = folder else {
        let page = clap_mangen::Man::new(Cli::command());
        return page.render(&mut io::stdout()).map_err(write_error);
    };
    std::fs::create_dir_all(folder).map_err(write_error)?;
    clap_mangen::generate_to(Cli::command(), folder).map_err(write_error)
}
