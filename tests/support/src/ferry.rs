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
    let tests = std::env::current_exe().unwrap();
    let beside_tests = || tests.parent().unwrap().with_file_name("txferry");
    isolated(std::env::var_os("CARGO_BIN_EXE_txferry").map_or_else(beside_tests, PathBuf::from))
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
    pub environment: Vec<(String, String)>,
    folder: Arc<TempDir>,
}

impl Ferry {
    pub fn new(from: &str, to: &str) -> Self {
        let folder = Arc::new(
            tempfile::Builder::new()
                .prefix("txferry-test-")
                .tempdir()
                .unwrap(),
        );
        let (state, place) = (
            folder.path().join("state"),
            folder.path().join("dump").display().to_string(),
        );
        let (flags, environment) = Default::default();
        Self {
            from: from.into(),
            to: to.into(),
            name: "trial".into(),
            state,
            place,
            flags,
            environment,
            folder,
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

    pub fn with_flags(&self, flags: &[&str]) -> Self {
        self.with(|other| {
            other
                .flags
                .extend(flags.iter().map(|flag| flag.to_string()))
        })
    }

    /// The command for a verb, with the options that it takes. Each `load` gets an empty state
    /// folder.
    pub fn command(&self, verb: &str, more: &[&str]) -> Command {
        let mut command = txferry();
        command
            .env("HOME", self.folder())
            .envs(self.environment.iter().cloned())
            .arg(verb);
        command.args(if matches!(verb, "load" | "events") {
            ["--in", &self.place]
        } else {
            ["--from", &self.from]
        });
        if verb != "events" {
            command.args(if verb == "dump" {
                ["--out", &self.place]
            } else {
                ["--to", &self.to]
            });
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
        run(
            self.command(verb, more)
                .args((verb == "run").then_some("--until-caught-up")),
            "",
        )
    }

    #[track_caller]
    pub fn succeeds(&self, verb: &str, more: &[&str]) -> Outcome {
        self.call(verb, more).succeeded()
    }

    #[track_caller]
    pub fn catch_up(&self) -> Outcome {
        self.succeeds("run", &[])
    }

    pub fn follow(&self) -> Background {
        Background::start(&mut self.command("run", &[]))
    }

    /// Follows a Hive source until it has caught up, and gives the peak of memory in megabytes, and
    /// the log of calls.
    pub fn watch_catching_up(&self) -> (u64, String) {
        let mut runner = Background::start(&mut self.command("run", &["--log-level", "debug"]));
        while !runner.text().contains("caught up") {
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

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.succeeds("status", &["--json"]).stdout).unwrap()
    }

    #[track_caller]
    pub fn txn_map(&self) -> Vec<Value> {
        self.status()["txn_map"].as_array().unwrap().clone()
    }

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
