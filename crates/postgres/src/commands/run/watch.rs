//! Looks for schema changes on a source that has no event triggers to send them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use txferry_core::Result;
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::Setup;

use super::background::Background;
use crate::server::catalog::CatalogVersion;
use crate::server::session;

const INTERVAL: Duration = Duration::from_secs(1);
/// Reading the catalog takes at most this share of the time, however large it is.
const SHARE: u32 = 20;

/// The digest of the source's catalog, and when its reading began.
type Reading = Option<(String, Instant)>;

pub struct Watch {
    latest: Arc<Mutex<Reading>>,
    /// Readings from before this moment tell nothing new.
    settled_at: Option<Instant>,
    _thread: Option<Background<()>>,
}

impl Watch {
    /// A watch that knows of one reading, or of none.
    pub fn of(digest: Option<String>) -> Self {
        let reading = digest.map(|digest| (digest, Instant::now()));
        Self {
            latest: Arc::new(Mutex::new(reading)),
            settled_at: None,
            _thread: None,
        }
    }

    /// A watch that goes on reading until it is dropped.
    pub fn start(job: &Job, from: &ConnInfo) -> Self {
        let job = Job {
            stop: job.stop.child(),
            ..job.clone()
        };
        let from = from.clone();
        let latest = Arc::<Mutex<Reading>>::default();
        let shared = latest.clone();
        let thread = Background::start(job.stop.clone(), move || {
            loop {
                let connected = session::source(&from, &job.stop);
                if let Err(error) = connected.and_then(|conn| keep_reading(conn, &job, &shared)) {
                    tracing::debug!("the source's catalog was not read: {error}");
                }
                job.stop.sleep(INTERVAL)?;
            }
        });
        Self {
            latest,
            settled_at: None,
            _thread: Some(thread),
        }
    }

    /// Whether the source's schema is not the one that a target with this setup has.
    pub fn sees_change(&self, setup: &Setup) -> bool {
        let latest = self.latest.lock();
        latest.as_ref().is_some_and(|(digest, read_at)| {
            Some(*read_at) > self.settled_at && setup.catalog.as_ref() != Some(digest)
        })
    }

    /// Hears that the target has got the schema of a snapshot, which was asked for at `asked_at`.
    pub fn settle(&mut self, asked_at: Instant) {
        self.settled_at = Some(asked_at);
    }
}

fn keep_reading(mut conn: Conn, job: &Job, latest: &Mutex<Reading>) -> Result<()> {
    loop {
        let started = Instant::now();
        let digest = CatalogVersion::read(&mut conn, &job.name)?.digest;
        *latest.lock() = Some((digest, started));
        job.stop.sleep(INTERVAL.max(started.elapsed() * SHARE))?;
    }
}
