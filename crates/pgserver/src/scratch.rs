//! A private temporary folder that never outlives this process.
//!
//! Each has a keeper: a shell that waits for a pipe from this process to close, then removes the
//! folder. That covers a value in a `static`, Ctrl-C and SIGKILL.

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use txferry_core::{Error, Result};

use crate::command::{Account, command_as};

/// `$1` is the folder, and the rest a command to run in it first. Both are repeated, as `initdb`
/// may still be writing.
const KEEPER: &str = r#"folder=$1; shift; read -r _
for _ in 1 2 3 4 5; do (cd "$folder" && "$@"); rm -rf "$folder" && break; sleep 1; done"#;

/// A temporary folder, which is removed when this is dropped or the process ends.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    keeper: Child,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        Self::owned_by(None, &[])
    }

    /// A folder that belongs to `account`. The keeper runs `last_command` in it before removing it.
    pub(crate) fn owned_by(account: Option<Account>, last_command: &[OsString]) -> Result<Self> {
        let failed = |error| Error::failed(format!("cannot make a temporary folder: {error}"));
        let folder = tempfile::Builder::new()
            .prefix("txferry-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent_folder(account))
            .map_err(failed)?;
        if let Some(Account { user, group }) = account {
            std::os::unix::fs::chown(folder.path(), Some(user), Some(group)).map_err(failed)?;
        }
        let keeper = command_as(account, Path::new("/bin/sh"))
            .args(["-c", KEEPER, "keeper"])
            .arg(folder.path())
            .args(last_command)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(failed)?;
        Ok(Self {
            keeper,
            path: folder.keep(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes the keeper's pipe first.
        let _ = self.keeper.wait();
    }
}

/// The usual temporary folder, unless that is root's own and closed to the account.
fn parent_folder(account: Option<Account>) -> PathBuf {
    let usual = std::env::temp_dir();
    let is_open_to_all = usual
        .metadata()
        .is_ok_and(|metadata| metadata.permissions().mode() & 0o7 == 0o7);
    if account.is_none() || is_open_to_all {
        usual
    } else {
        PathBuf::from("/tmp")
    }
}
