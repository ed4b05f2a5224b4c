//! `run --listen`: metrics, a health check and a page. It only reads, and no failure here touches
//! the replication.

mod http;
mod metrics;
mod observer;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use txferry_core::{Error, Result};
use txferry_job::{Job, State, Status};
use txferry_postgres::plain_name;

use self::http::Response;
use self::observer::Observer;
use crate::output::busiest_first;

const TABLES_ON_THE_PAGE: usize = 100;

/// The replications that are shown: one, or one for each of a server's databases.
pub struct Board {
    name: String,
    /// The source and the target, without their logins.
    ends: [String; 2],
    /// By the [`plain_name`] of each one's database, which is empty if there is only one.
    observers: Mutex<BTreeMap<String, Arc<Observer>>>,
}

/// Serves until the process ends.
pub fn start(address: SocketAddr, name: &str, ends: [String; 2]) -> Result<Arc<Board>> {
    let failed = |error| {
        Error::failed(format!("cannot listen on {address}: {error}"))
            .with_help("give --listen another port or address")
    };
    let listener = TcpListener::bind(address).map_err(failed)?;
    tracing::info!(
        "serving the status page on http://{}/",
        listener.local_addr().map_err(failed)?
    );
    let board = Arc::new(Board {
        name: name.to_owned(),
        ends,
        observers: Mutex::default(),
    });
    let served = board.clone();
    spawn(move || http::serve(&listener, &|path| served.answer(path))).map_err(failed)?;
    Ok(board)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name("listen".to_owned());
    thread.spawn(work)?;
    Ok(())
}

impl Board {
    pub fn add(
        &self,
        database: Option<&str>,
        job: &Job,
        ask_servers: impl Fn() -> Result<Status> + Send + 'static,
    ) {
        let key = plain_name(database.unwrap_or_default());
        let observer = Observer::start(database, job, ask_servers);
        self.observers.lock().insert(key, observer);
    }

    pub fn remove(&self, database: &str) {
        self.observers.lock().remove(&plain_name(database));
    }

    fn observers(&self) -> BTreeMap<String, Arc<Observer>> {
        self.observers.lock().clone()
    }

    fn answer(&self, path: &str) -> Response {
        match path {
            "/" => Response::ok("text/html", include_str!("page.html")),
            "/page.css" => Response::ok("text/css", include_str!("page.css")),
            "/page.js" => Response::ok("text/javascript", include_str!("page.js")),
            "/page.json" => self.page_data(""),
            "/metrics" => self.metrics(),
            "/health" => self.health(),
            _ => match path.strip_prefix("/page.json/") {
                Some(key) => self.page_data(key),
                None => Response::plain("404 Not Found", "try /, /metrics or /health"),
            },
        }
    }

    fn metrics(&self) -> Response {
        let reading = |observer: Arc<Observer>| metrics::Reading {
            database: observer.database.clone(),
            now: observer.now(),
            servers: observer.servers.lock().clone(),
        };
        let readings = Vec::from_iter(self.observers().into_values().map(reading));
        Response::ok(
            "text/plain; version=0.0.4",
            metrics::render(&self.name, &readings),
        )
    }

    /// A server is as healthy as the worst of its databases.
    fn health(&self) -> Response {
        let observers = self.observers();
        let states = Vec::from_iter(observers.values().map(|observer| observer.state()));
        let state = State::worst(states.iter().map(|(state, _)| *state));
        if !matches!(state, State::Blocked | State::Stopped) {
            return Response::plain("200 OK", &state.to_string());
        }
        let mut line = state.to_string();
        for (observer, (own_state, blocked_by)) in observers.values().zip(states) {
            if own_state == state {
                line.extend(
                    observer
                        .database
                        .iter()
                        .map(|name| format!(": database {name}")),
                );
                line.extend(blocked_by.map(|reason| format!(": {reason}")));
                break;
            }
        }
        Response::plain("503 Service Unavailable", &line)
    }

    /// The JSON that `page.js` draws: all of one replication, and a line for each database.
    fn page_data(&self, key: &str) -> Response {
        let observers = self.observers();
        let Some(shown) = observers.get(key).or(observers.values().next()) else {
            return Response::plain("503 Service Unavailable", "no database is replicated yet");
        };
        let line = |(key, observer): (&String, &Arc<Observer>)| {
            let (state, blocked_by) = observer.state();
            let lag_seconds = observer
                .history
                .lock()
                .back()
                .map(|sample| sample.lag_seconds);
            Some(serde_json::json!({
                "key": key,
                "name": observer.database.as_ref()?,
                "state": state,
                "blocked_by": blocked_by,
                "lag_seconds": lag_seconds,
            }))
        };
        let mut now = shown.now();
        let mut tables: Vec<_> = std::mem::take(&mut now.tables).into_values().collect();
        let table_count = tables.len();
        tables.sort_by_key(busiest_first);
        tables.truncate(TABLES_ON_THE_PAGE);
        let servers = shown.servers.lock().clone();
        let history = shown.history.lock().clone();
        let data = serde_json::json!({
            "name": self.name,
            "database": shown.database,
            "databases": Vec::from_iter(observers.iter().filter_map(line)),
            "ends": self.ends,
            "now": now,
            "remote": servers,
            "history": history,
            "tables": tables,
            "table_count": table_count,
        });
        Response::ok("application/json", data.to_string())
    }
}
