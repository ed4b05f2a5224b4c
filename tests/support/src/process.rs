//! Child processes that cannot hang a test, nor outlive it.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::PATIENCE;

/// How a process ended. `code` is `None` if a signal ended it.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// All that it printed.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    /// Checks that the exit code is 0.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "it failed:\n{}", self.text());
        self
    }

    /// Checks the exit code.
    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "it printed:\n{}", self.text());
        self
    }

    /// Checks that the output holds one of the phrases in `cause`, which `|` separates. Letter
    /// case does not count.
    #[track_caller]
    pub fn names(self, cause: &str) -> Self {
        let text = self.text().to_lowercase();
        assert!(
            cause
                .to_lowercase()
                .split('|')
                .any(|word| text.contains(word)),
            "{cause:?} is not in:\n{}",
            self.text()
        );
        self
    }
}

/// Runs a command to its end, with this text as its input.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> Outcome {
    Background::with_input(command, input).wait()
}

/// A process that is killed when this is dropped.
#[derive(Debug)]
pub struct Background {
    child: Child,
    stdout: File,
    stderr: File,
}

impl Background {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, "")
    }

    #[track_caller]
    fn with_input(command: &mut Command, input: &str) -> Self {
        // Files rather than pipes, so that a process never waits for the test to read its output.
        let mut stdin = tempfile::tempfile().unwrap();
        let stdout = tempfile::tempfile().unwrap();
        let stderr = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_bytes()).unwrap();
        stdin.rewind().unwrap();
        command
            .stdin(stdin)
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap());
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        Self {
            child,
            stdout,
            stderr,
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// What it has printed so far.
    pub fn text(&self) -> String {
        content(&self.stdout) + &content(&self.stderr)
    }

    /// The most memory that it has held, while it runs.
    pub fn peak_megabytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let kilobytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        kilobytes.unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Sends SIGTERM, and waits.
    #[track_caller]
    pub fn terminate(self) -> Outcome {
        self.signal(Signal::TERM)
    }

    /// Sends SIGINT, as Ctrl-C does, and waits.
    #[track_caller]
    pub fn interrupt(self) -> Outcome {
        self.signal(Signal::INT)
    }

    #[track_caller]
    fn signal(mut self, signal: Signal) -> Outcome {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
        self.wait()
    }

    /// Waits for the process to end, for at most [`PATIENCE`].
    #[track_caller]
    pub fn wait(self) -> Outcome {
        self.wait_at_most(PATIENCE)
    }

    /// Waits for the process to end. Fails the test if that takes too long, or if it has panicked.
    #[track_caller]
    pub fn wait_at_most(mut self, patience: Duration) -> Outcome {
        let started = Instant::now();
        while self.is_running() {
            assert!(
                started.elapsed() < patience,
                "it has not ended after {patience:?}:\n{}",
                self.text()
            );
            let pause = started.elapsed() / 20;
            std::thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(50)));
        }
        let outcome = Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: content(&self.stdout),
            stderr: content(&self.stderr),
        };
        assert!(
            !outcome.stderr.contains("panicked"),
            "it panicked:\n{}",
            outcome.stderr
        );
        outcome
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn content(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A command that none of the developer's own settings, passwords or keys can steer.
pub(crate) fn isolated(program: impl AsRef<std::ffi::OsStr>) -> Command {
    const PREFIXES: [&str; 6] = ["PG", "TXFERRY_", "AWS_", "HADOOP_", "HIVE_", "XDG_"];
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if name != "PG_BIN" && PREFIXES.iter().any(|prefix| text.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    command
}
