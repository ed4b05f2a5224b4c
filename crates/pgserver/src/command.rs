//! Running other programs, as another user if this process is root.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use txferry_core::{Error, Result};

/// Who runs the server when this process is root, because PostgreSQL refuses to run as root.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub user: u32,
    pub group: u32,
}

impl Account {
    /// The account to run a server as, or `None` if this process's own will do.
    pub fn for_server() -> Result<Option<Self>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        match Self::named("postgres").or_else(|| Self::named("nobody")) {
            Some(account) => Ok(Some(account)),
            None => Err(Error::failed(
                "PostgreSQL does not run as root, and there is no user postgres or nobody",
            )
            .with_help("run this as an ordinary user")),
        }
    }

    fn named(name: &str) -> Option<Self> {
        let id = |flag| {
            let output = run(Command::new("id").args([flag, name])).ok()?;
            output.trim().parse().ok()
        };
        Some(Self {
            user: id("-u")?,
            group: id("-g")?,
        })
    }
}

/// A command that Ctrl-C does not reach, and that no `PG*` variable steers.
pub(crate) fn command_as(account: Option<Account>, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").process_group(0);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    if let Some(Account { user, group }) = account {
        command.uid(user).gid(group);
    }
    command
}

/// Runs a command to its end, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| {
        Error::failed(format!("cannot run {program}: {error}")).with_help(
            "under root the server runs as the user postgres or nobody, who must be able to read \
             its programs",
        )
    })?;
    if !output.status.success() {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(Error::failed(format!(
            "{program} failed: {}",
            reason.trim()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
