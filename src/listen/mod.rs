//! `run --listen`: metrics, a health check and a page. It only reads, and no failure here touches
//! the replication.

mod http;
mod metrics;

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use txferry_core::{Error, Result};
use txferry_job::{Activity, Job, MapEntry, State, Status};

use self::http::Response;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES_KEPT: usize = 600;
/// Each asking opens a connection to both servers.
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
struct Remote {
    lag_bytes: Option<u64>,
    wal_retained_bytes: Option<u64>,
    #[serde(skip)]
    lag_seconds: f64,
    #[serde(skip)]
    txn_map: Vec<MapEntry>,
}

struct Observer {
    job: Job,
    /// The source and the target, without their logins.
    ends: [String; 2],
    history: Mutex<VecDeque<Sample>>,
    remote: Mutex<Remote>,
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
        remote: Mutex::default(),
    });
    let [sampler, asker] = [observer.clone(), observer.clone()];
    let thread = || std::thread::Builder::new().name("listen".to_owned());
    thread()
        .spawn(move || sampler.keep_sampling())
        .map_err(failed)?;
    thread()
        .spawn(move || asker.keep_asking(ask_servers))
        .map_err(failed)?;
    thread()
        .spawn(move || http::serve(&listener, &|path| observer.answer(path)))
        .map_err(failed)?;
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer {
    fn keep_sampling(&self) {
        let started = Instant::now();
        while self.job.stop.sleep(SAMPLE_INTERVAL).is_ok() {
            let now = self.now();
            let mut history = lock(&self.history);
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
            // No figure is better than a stale one.
            let answer = ask_servers()
                .inspect_err(|error| tracing::debug!("cannot read the status: {error}"));
            let Status {
                lag_bytes,
                wal_retained_bytes,
                lag_seconds,
                txn_map,
                ..
            } = answer.unwrap_or_default();
            *lock(&self.remote) = Remote {
                lag_bytes,
                wal_retained_bytes,
                lag_seconds,
                txn_map,
            };
            pause = ASK_INTERVAL;
        }
    }

    fn now(&self) -> Activity {
        let mut now = self.job.monitor.snapshot();
        let remote = lock(&self.remote);
        // A blocked process measures nothing.
        if now.state == State::Blocked {
            now.lag_seconds = now.lag_seconds.max(remote.lag_seconds);
        }
        if now.open_txns.is_empty() {
            now.open_txns = remote.txn_map.clone();
        }
        now
    }

    fn answer(&self, path: &str) -> Response {
        match path {
            "/" => Response::ok("text/html", include_str!("page.html")),
            "/page.css" => Response::ok("text/css", include_str!("page.css")),
            "/page.js" => Response::ok("text/javascript", include_str!("page.js")),
            "/page.json" => Response::ok("application/json", self.page_data()),
            "/metrics" => {
                let now = self.now();
                Response::ok(
                    "text/plain; version=0.0.4",
                    metrics::render(&self.job.name, &now, &lock(&self.remote)),
                )
            }
            "/health" => match self
                .job
                .monitor
                .update(|now| (now.state, now.blocked_by.clone()))
            {
                (state @ (State::Blocked | State::Stopped), reason) => {
                    let reason = reason.map_or(String::new(), |reason| format!(": {reason}"));
                    Response::plain("503 Service Unavailable", &format!("{state}{reason}"))
                }
                (state, _) => Response::plain("200 OK", &state.to_string()),
            },
            _ => Response::plain("404 Not Found", "try /, /metrics or /health"),
        }
    }

    fn page_data(&self) -> String {
        let mut now = self.now();
        let mut tables: Vec<_> = std::mem::take(&mut now.tables).into_values().collect();
        let table_count = tables.len();
        tables.sort_by_key(|table| std::cmp::Reverse((table.is_copying(), table.changes_applied)));
        tables.truncate(TABLES_ON_THE_PAGE);
        let (remote, history) = (lock(&self.remote).clone(), lock(&self.history).clone());
        let data = serde_json::json!({
            "name": self.job.name, "ends": self.ends, "now": now, "remote": remote, "history": history,
            "tables": tables, "table_count": table_count,
        });
        data.to_string()
    }
}
