//! Keeps what the listener shows of one replication: its recent counts, and what its servers say.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use txferry_core::Result;
use txferry_job::{Activity, Job, MapEntry, State, Status};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES_KEPT: usize = 600;
/// Asking the servers opens a connection to each of them.
const ASK_INTERVAL: Duration = Duration::from_secs(10);

/// The process's counts at one moment.
#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    seconds: f64,
    pub lag_seconds: f64,
    events_read: u64,
    events_nullified: u64,
}

/// What only the servers know.
#[derive(Clone, Default, Serialize)]
pub struct ServerFigures {
    pub lag_bytes: Option<u64>,
    pub wal_retained_bytes: Option<u64>,
    /// How many objects are skipped, and how many await a sync.
    pub skipped: Option<usize>,
    pub syncing: Option<usize>,
    #[serde(skip)]
    lag_seconds: f64,
    #[serde(skip)]
    txn_map: Vec<MapEntry>,
}

pub struct Observer {
    /// The database's name, if the process has a whole server's.
    pub database: Option<String>,
    pub job: Job,
    pub history: Mutex<VecDeque<Sample>>,
    pub servers: Mutex<ServerFigures>,
}

impl Observer {
    /// One thread samples the job and another asks the servers, until the job is stopped.
    pub fn start(
        database: Option<&str>,
        job: &Job,
        ask_servers: impl Fn() -> Result<Status> + Send + 'static,
    ) -> Arc<Self> {
        let observer = Arc::new(Self {
            database: database.map(str::to_owned),
            job: job.clone(),
            history: Mutex::default(),
            servers: Mutex::default(),
        });
        let (sampler, asker) = (observer.clone(), observer.clone());
        let started = super::spawn(move || sampler.keep_sampling())
            .and_then(|()| super::spawn(move || asker.keep_asking(ask_servers)));
        if let Err(error) = started {
            tracing::warn!("the status page will lack some figures: {error}");
        }
        observer
    }

    fn keep_sampling(&self) {
        let started = Instant::now();
        while self.job.stop.sleep(SAMPLE_INTERVAL).is_ok() {
            let now = self.now();
            let mut history = self.history.lock();
            if history.len() == SAMPLES_KEPT {
                history.pop_front();
            }
            history.push_back(Sample {
                seconds: started.elapsed().as_secs_f64(),
                lag_seconds: now.lag_seconds,
                events_read: now.events_read,
                events_nullified: now.events_nullified.values().sum(),
            });
        }
    }

    fn keep_asking(&self, ask_servers: impl Fn() -> Result<Status>) {
        let mut pause = SAMPLE_INTERVAL;
        while self.job.stop.sleep(pause).is_ok() {
            let figures = match ask_servers() {
                Ok(status) => ServerFigures {
                    lag_bytes: status.lag_bytes,
                    wal_retained_bytes: status.wal_retained_bytes,
                    skipped: Some(status.skipped.len()),
                    syncing: Some(status.syncing.len()),
                    lag_seconds: status.lag_seconds,
                    txn_map: status.txn_map,
                },
                Err(error) => {
                    tracing::debug!("cannot read the status: {error}");
                    // It is better to show no figure than an old one.
                    ServerFigures::default()
                }
            };
            *self.servers.lock() = figures;
            pause = ASK_INTERVAL;
        }
    }

    /// The state, and what blocks the replication.
    pub fn state(&self) -> (State, Option<String>) {
        self.job
            .monitor
            .update(|now| (now.state, now.blocked_by.clone()))
    }

    /// What the process says of itself, with the gaps filled from what the servers said last.
    pub fn now(&self) -> Activity {
        let mut now = self.job.monitor.snapshot();
        let servers = self.servers.lock();
        // A blocked process does not measure its lag.
        if now.state == State::Blocked {
            now.lag_seconds = now.lag_seconds.max(servers.lag_seconds);
        }
        if now.open_txns.is_empty() {
            now.open_txns = servers.txn_map.clone();
        }
        now
    }
}
