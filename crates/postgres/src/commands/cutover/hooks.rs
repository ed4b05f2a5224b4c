//! The user's shell commands round the block. One may hold a password, so none is ever printed.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use txferry_core::{Error, Result, Stop};

use super::Terms;
use crate::server::session::wait_until;

#[derive(Clone, Default)]
pub struct Hooks {
    pub before_block: Option<String>,
    pub on_success: Option<String>,
    pub on_failure: Option<String>,
}

impl std::fmt::Debug for Hooks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

impl Hooks {
    pub(super) fn any(&self) -> bool {
        self.before_block.is_some() || self.on_success.is_some() || self.on_failure.is_some()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Hook {
    BeforeBlock,
    OnSuccess,
    OnFailure,
}

impl Terms {
    /// Runs a hook if it was given, for as long as the cutover's timeout at most.
    pub(super) fn run_hook(&self, hook: Hook, stop: &Stop) -> Result<()> {
        let (flag, command) = match hook {
            Hook::BeforeBlock => ("--before-block", &self.hooks.before_block),
            Hook::OnSuccess => ("--on-success", &self.hooks.on_success),
            Hook::OnFailure => ("--on-failure", &self.hooks.on_failure),
        };
        let Some(command) = command else {
            return Ok(());
        };
        tracing::info!("running the command of {flag}");
        let failed = |what: String| {
            Error::failed(format!("the command of {flag} {what}"))
                .with_help("what it has printed is above; try it by itself, with sh -c")
        };
        let cannot_run = |error| failed(format!("cannot be run: {error}"));
        // Standard output is for txferry's own result.
        let mut shell = Command::new("/bin/sh")
            .args(["-c", command])
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .process_group(0)
            .spawn()
            .map_err(cannot_run)?;
        let has_ended = wait_until(stop, self.timeout, || {
            Ok(shell.try_wait().map_err(cannot_run)?.is_some())
        });
        if !matches!(has_ended, Ok(true)) {
            // It may have ended by itself just now.
            let _ = kill_process_group(Pid::from_child(&shell), Signal::KILL);
        }
        let status = shell.wait().map_err(cannot_run)?;
        match has_ended? {
            true if status.success() => Ok(()),
            true => Err(failed(format!("failed ({status})"))),
            false => Err(failed("passed the timeout, and was ended".to_owned())),
        }
    }

    /// The failure that has led here says more than the hook's own.
    pub(super) fn run_hook_after_failure(&self) {
        if let Err(error) = self.run_hook(Hook::OnFailure, &Stop::default()) {
            tracing::warn!("{error}");
        }
    }
}
