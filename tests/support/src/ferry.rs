//! One replication, driven through the command line.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;

use crate::process::isolated;
use crate::{Background, Outcome, run, wait_for};

/// The binary under test.
pub fn txferry() -> Command {
    if let Some(binary) = std::env::var_os("CARGO_BIN_EXE_txferry") {
        return isolated(binary);
    }
    // Cargo puts test programs in `deps`, and the binary beside that folder.
    let this_program = std::env::current_exe().unwrap();
    isolated(this_program.parent().unwrap().with_file_name("txferry"))
}

/// The options of a replication. Change a field of a clone to make a mistake.
#[derive(Clone, Debug)]
pub struct Ferry {
    pub from: String,
    pub to: String,
    pub name: String,
    pub state: PathBuf,
    /// Where `dump` writes and `load` reads.
    pub place: String,
    /// Given to `run` and `dump`.
    pub flags: Vec<String>,
    /// Variables that every command gets.
    pub environment: Vec<(String, String)>,
    folder: Arc<TempDir>,
}

impl Ferry {
    /// A replication named `trial`, whose state folder and dump are in a new scratch folder.
    pub fn new(from: &str, to: &str) -> Self {
        let folder = TempDir::with_prefix("txferry-test-").unwrap();
        Self {
            from: from.into(),
            to: to.into(),
            name: "trial".into(),
            state: folder.path().join("state"),
            place: folder.path().join("dump").display().to_string(),
            flags: Vec::new(),
            environment: Vec::new(),
            folder: Arc::new(folder),
        }
    }

    /// A scratch folder, which is also the command's home.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A clone with a change.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut other = self.clone();
        change(&mut other);
        other
    }

    /// A clone with more flags for `run` and `dump`.
    pub fn with_flags(&self, flags: &[&str]) -> Self {
        let mut other = self.clone();
        other
            .flags
            .extend(flags.iter().map(|flag| flag.to_string()));
        other
    }

    /// The command for a verb, with the options that it takes. Each `load` gets an empty state
    /// folder.
    pub fn command(&self, verb: &str, more: &[&str]) -> Command {
        let mut command = txferry();
        command
            .env("HOME", self.folder())
            .envs(self.environment.iter().cloned())
            .arg(verb);
        match verb {
            "events" => command.args(["--in", &self.place]),
            "load" => command.args(["--in", &self.place, "--to", &self.to]),
            "dump" => command.args(["--from", &self.from, "--out", &self.place]),
            _ => command.args(["--from", &self.from, "--to", &self.to]),
        };
        if verb != "events" {
            let state = if verb == "load" {
                TempDir::new_in(self.folder()).unwrap().keep()
            } else {
                self.state.clone()
            };
            command.args(["--name", &self.name, "--state"]).arg(state);
        }
        if matches!(verb, "run" | "dump") {
            command.args(&self.flags);
        }
        command.args(more);
        command
    }

    /// Runs a verb to its end, which for `run` is when it has caught up.
    #[track_caller]
    pub fn call(&self, verb: &str, more: &[&str]) -> Outcome {
        let mut command = self.command(verb, more);
        if verb == "run" {
            command.arg("--until-caught-up");
        }
        run(&mut command, "")
    }

    /// As [`Ferry::call`], and checks that the exit code is 0.
    #[track_caller]
    pub fn succeeds(&self, verb: &str, more: &[&str]) -> Outcome {
        self.call(verb, more).succeeded()
    }

    /// Calls `run --until-caught-up`, which must succeed.
    #[track_caller]
    pub fn catch_up(&self) -> Outcome {
        self.succeeds("run", &[])
    }

    /// Starts a `run` that goes on until the result is dropped.
    pub fn follow(&self) -> Background {
        Background::start(&mut self.command("run", &[]))
    }

    /// Follows a Hive source until it has caught up, and gives the peak of memory in megabytes, and
    /// the log of calls.
    pub fn watch_catching_up(&self) -> (u64, String) {
        let mut runner = Background::start(&mut self.command("run", &["--log-level", "debug"]));
        while !runner.text().contains("caught up") {
            // The time limit starts again whenever the log grows, so a long run does not pass it.
            let seen = runner.text().len();
            wait_for("txferry goes on", || {
                !runner.is_running()
                    || runner.text().len() > seen
                    || runner.text().contains("caught up")
            });
            assert!(runner.is_running(), "{}", runner.text());
        }
        (runner.peak_megabytes(), runner.text())
    }

    /// What `status --json` prints.
    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.succeeds("status", &["--json"]).stdout).unwrap()
    }

    /// The txn map entries that `status` shows.
    #[track_caller]
    pub fn txn_map(&self) -> Vec<Value> {
        self.status()["txn_map"].as_array().unwrap().clone()
    }

    /// What `events --json` prints of the dump, one value for each event.
    #[track_caller]
    pub fn events(&self, more: &[&str]) -> Vec<Value> {
        let listing = self
            .succeeds("events", &[&["--json"], more].concat())
            .stdout;
        listing
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}
