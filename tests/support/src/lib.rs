//! What the tests that drive the real binary share.
//!
//! A test has its servers to itself, so it may crash them and use any name. The two ends are
//! compared through `psql` and `pg_dump`, never through txferry's own code. Whatever goes wrong
//! here panics, which fails the test.

mod cluster;
mod compare;
mod database;
mod failover;
mod ferry;
mod pooler;
mod process;
mod proxy;
mod s3;
mod trial;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Version};
pub use compare::{assert_equal, differences};
pub use database::{Database, Session};
pub use ferry::{Ferry, txferry};
pub use pooler::Pooler;
pub use process::{Background, Outcome, run};
pub use proxy::Proxy;
pub use s3::S3Server;
pub use trial::Trial;
pub use txferry_pgserver::free_port;

/// How long anything may take. This catches a hang; speed is for the benchmarks.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `holds` is true. Fails the test, naming `what`, if that outlasts [`PATIENCE`].
#[track_caller]
pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(10);
    while !holds() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(300));
    }
}

/// Where `scripts/test` installs a package that the system lacks.
pub fn tool(package: &str) -> PathBuf {
    if let Some(tools) = std::env::var_os("TEST_TOOLS") {
        return PathBuf::from(tools).join(package);
    }
    let tools = match std::env::home_dir() {
        Some(home) if !rustix::process::geteuid().is_root() => home.join(".cache/txferry"),
        _ => "/opt/txferry".into(),
    };
    tools.join(package)
}

/// Repeatable random numbers (SplitMix64).
#[derive(Clone, Debug)]
pub struct Dice(pub u64);

impl Dice {
    /// The next number, from 0 to `limit - 1`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }
}
