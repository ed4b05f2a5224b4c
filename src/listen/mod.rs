//! `run --listen`: metrics, a health check and a page. It only reads, and no failure here touches
//! the replication.

mod http;
mod metrics;

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use txferry_core::{Error, Result};
use txferry_job::{Activity, Job, MapEntry, State, Status};

use self::http::Response;
use crate::output::busiest_first;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES_KEPT: usize = 600;
/// Asking the servers opens a connection to each of them.
const ASK_INTERVAL: Duration = Duration::from_secs(10);
const TABLES_ON_THE_PAGE: usize = 100;

/// The process's counts at one moment.
#[derive(Clone, Copy, Serialize)]
struct Sample {
    seconds: f64,
    lag_seconds: f64,
    events_read: u64,
    events_nullified: u64,
}

/// What only the servers know.
#[derive(Clone, Default, Serialize)]
struct ServerFigures {
    lag_bytes: Option<u64>,
    wal_retained_bytes: Option<u64>,
    /// How many objects are skipped, and how many await a sync.
    skipped: Option<usize>,
    syncing: Option<usize>,
    #[serde(skip)]
    lag_seconds: f64,
    #[serde(skip)]
    txn_map: Vec<MapEntry>,
}

/// What the three threads share: one samples the job, one asks the servers, and one answers
/// requests.
struct Observer {
    job: Job,
    /// The source and the target, without their logins.
    ends: [String; 2],
    history: Mutex<VecDeque<Sample>>,
    servers: Mutex<ServerFigures>,
}

/// Serves until the process ends.
pub fn start(
    address: SocketAddr,
    job: &Job,
    ends: [String; 2],
    ask_servers: impl Fn() -> Result<Status> + Send + 'static,
) -> Result<()> {
    let failed = |error| {
        Error::failed(format!("cannot listen on {address}: {error}"))
            .with_help("give --listen another port or address")
    };
    let listener = TcpListener::bind(address).map_err(failed)?;
    tracing::info!(
        "serving the status page on http://{}/",
        listener.local_addr().map_err(failed)?
    );
    let observer = Arc::new(Observer {
        job: job.clone(),
        ends,
        history: Mutex::default(),
        servers: Mutex::default(),
    });
    let sampler = observer.clone();
    spawn(move || sampler.keep_sampling()).map_err(failed)?;
    let asker = observer.clone();
    spawn(move || asker.keep_asking(ask_servers)).map_err(failed)?;
    spawn(move || http::serve(&listener, &|path| observer.answer(path))).map_err(failed)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name("listen".to_owned());
    thread.spawn(work)?;
    Ok(())
}

impl Observer {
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

    /// What the process says of itself, with the gaps filled from what the servers said last.
    fn now(&self) -> Activity {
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

    fn answer(&self, path: &str) -> Response {
        match path {
            "/" => Response::ok("text/html", include_str!("page.html")),
            "/page.css" => Response::ok("text/css", include_str!("page.css")),
            "/page.js" => Response::ok("text/javascript", include_str!("page.js")),
            "/page.json" => Response::ok("application/json", self.page_data()),
            "/metrics" => self.metrics(),
            "/health" => self.health(),
            _ => Response::plain("404 Not Found", "try /, /metrics or /health"),
        }
    }

    fn metrics(&self) -> Response {
        let now = self.now();
        let text = metrics::render(&self.job.name, &now, &self.servers.lock());
        Response::ok("text/plain; version=0.0.4", text)
    }

    fn health(&self) -> Response {
        let monitor = &self.job.monitor;
        let (state, blocked_by) = monitor.update(|now| (now.state, now.blocked_by.clone()));
        if !matches!(state, State::Blocked | State::Stopped) {
            return Response::plain("200 OK", &state.to_string());
        }
        let line = match blocked_by {
            Some(reason) => format!("{state}: {reason}"),
            None => state.to_string(),
        };
        Response::plain("503 Service Unavailable", &line)
    }

    /// The JSON that `page.js` draws.
    fn page_data(&self) -> String {
        let mut now = self.now();
        let mut tables: Vec<_> = std::mem::take(&mut now.tables).into_values().collect();
        let table_count = tables.len();
        tables.sort_by_key(busiest_first);
        tables.truncate(TABLES_ON_THE_PAGE);
        let servers = self.servers.lock().clone();
        let history = self.history.lock().clone();
        let data = serde_json::json!({
            "name": self.job.name,
            "ends": self.ends,
            "now": now,
            "remote": servers,
            "history": history,
            "tables": tables,
            "table_count": table_count,
        });
        data.to_string()
    }
}
