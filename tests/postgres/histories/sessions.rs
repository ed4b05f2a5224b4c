//! Sessions on the source that one thread drives. It goes on with another when one waits for a lock,
//! so the same steps give the same interleaving.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use postgres::error::SqlState;
use postgres::{Client, NoTls, SimpleQueryMessage};
use txferry_test_support::{Database, PATIENCE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Idle,
    InTransaction,
    Failed,
    Waiting,
}

/// The first value of each row.
type Answer = Result<Vec<String>, postgres::Error>;

struct Session {
    pid: String,
    statements: Sender<String>,
    answers: Receiver<Answer>,
    /// The statement that has not ended.
    running: Option<String>,
}

pub struct Sessions {
    url: String,
    /// What each session runs first.
    settings: &'static str,
    admin: Client,
    open: BTreeMap<usize, Session>,
}

fn ask(client: &mut Client, sql: &str) -> Answer {
    let messages = client.simple_query(sql)?;
    let values = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
        _ => None,
    });
    Ok(values.collect())
}

impl Sessions {
    pub fn new(source: &Database, settings: &'static str) -> Self {
        Self {
            url: source.url.clone(),
            settings,
            admin: Client::connect(&source.url, NoTls).unwrap(),
            open: BTreeMap::new(),
        }
    }

    /// Runs a statement in a session of its own, which holds no lock.
    #[track_caller]
    pub fn admin(&mut self, sql: &str) -> Vec<String> {
        ask(&mut self.admin, sql).unwrap()
    }

    fn session(&mut self, who: usize) -> &mut Session {
        self.open.entry(who).or_insert_with(|| {
            let mut client = Client::connect(&self.url, NoTls).unwrap();
            let first = format!("{}; select pg_backend_pid()", self.settings);
            let pid = ask(&mut client, &first).unwrap().remove(0);
            let (statements, to_run) = channel::<String>();
            let (answered, answers) = channel();
            std::thread::spawn(move || {
                to_run
                    .iter()
                    .try_for_each(|sql| answered.send(ask(&mut client, &sql)))
            });
            Session {
                pid,
                statements,
                answers,
                running: None,
            }
        })
    }

    pub fn all(&self) -> Vec<usize> {
        self.open.keys().copied().collect()
    }

    /// The statement with which a session waits.
    pub fn running(&self, who: usize) -> Option<&str> {
        self.open.get(&who)?.running.as_deref()
    }

    pub fn state(&mut self, who: usize) -> State {
        let session = self.session(who);
        if session.running.is_some() {
            return State::Waiting;
        }
        let sql = format!(
            "select state from pg_stat_activity where pid = {}",
            session.pid
        );
        match self.admin(&sql)[0].as_str() {
            "idle" => State::Idle,
            "idle in transaction" => State::InTransaction,
            _ => State::Failed,
        }
    }

    /// Runs a query that takes no lock, with the session's own view of the catalog.
    pub fn look(&mut self, who: usize, query: &str) -> Option<String> {
        let session = self.session(who);
        session.statements.send(query.to_owned()).unwrap();
        session.answers.recv_timeout(PATIENCE).unwrap().ok()?.pop()
    }

    /// Sends a statement, unless the session waits with another.
    pub fn send(&mut self, who: usize, statement: &str) {
        let session = self.session(who);
        if session.running.is_none() {
            session.running = Some(statement.to_owned());
            session.statements.send(statement.to_owned()).unwrap();
        }
    }

    pub fn cancel(&mut self, who: usize) {
        if self.running(who).is_some() {
            let sql = format!("select pg_cancel_backend({})", self.open[&who].pid);
            self.admin(&sql);
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Returns when each statement has ended or waits for a lock. Notes each refusal in `tried`.
    pub fn rest(&mut self, tried: &mut String) {
        while self.all().into_iter().any(|who| self.ends(who, tried)) {}
    }

    fn ends(&mut self, who: usize, tried: &mut String) -> bool {
        let started = Instant::now();
        while let Some(statement) = self.running(who) {
            assert!(started.elapsed() < PATIENCE, "no end of: {statement}");
            let session = self.session(who);
            if let Ok(answer) = session.answers.recv_timeout(Duration::from_millis(4)) {
                session.running = None;
                if let Err(error) = answer {
                    let refusal = error.as_db_error().expect("the source closed a session");
                    tried.push_str(&format!("-- {who}: {}\n", refusal.message()));
                    expect_not_ours(refusal);
                }
                return true;
            }
            let sql = format!("select pg_blocking_pids({})", session.pid);
            if self.admin(&sql) != ["{}"] {
                break;
            }
        }
        false
    }
}

/// The source may refuse a statement for its own reasons only.
fn expect_not_ours(refusal: &postgres::error::DbError) {
    let text = format!("{} {:?}", refusal.message(), refusal.where_());
    let is_ours = text.contains("txferry") || text.contains("does not have a replica identity");
    assert!(
        !is_ours || *refusal.code() == SqlState::QUERY_CANCELED,
        "the application's statement failed: {text}"
    );
}
