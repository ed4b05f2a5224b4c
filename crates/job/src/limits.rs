//! How hard a copy may press on the servers and the network.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use txferry_core::{Result, Stop};

/// What the user has asked for. Each engine has its own default number of threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyLimits {
    pub threads: Option<usize>,
    /// The limit for all threads together.
    pub max_bytes_per_second: Option<u64>,
}

/// Holds the threads that share it to a bandwidth limit.
pub struct Throttle {
    max_bytes_per_second: Option<u64>,
    /// When the limit will have allowed all the bytes that have been read so far.
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(limits: CopyLimits) -> Self {
        Self {
            max_bytes_per_second: limits.max_bytes_per_second,
            busy_until: Mutex::new(Instant::now()),
        }
    }

    /// Waits if these bytes, which have been read, came too fast.
    pub fn wait(&self, bytes: u64, stop: &Stop) -> Result<()> {
        let Some(rate) = self.max_bytes_per_second else {
            return stop.check();
        };
        let cost = Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        let wait = {
            let mut busy_until = self.busy_until.lock();
            let now = Instant::now();
            *busy_until = now.max(*busy_until) + cost;
            *busy_until - now
        };
        stop.sleep(wait)
    }
}
