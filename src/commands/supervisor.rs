//! `run --all-databases`: a thread for each database, whose trouble is its own.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use txferry_core::error::BUSY;
use txferry_core::{Error, ErrorKind, Result};
use txferry_job::{Job, State, retry_transient, workers};
use txferry_postgres::{COPIES_AT_ONCE, Database, WholeServer};

use super::server::{expect_no_failure, in_span};
use crate::listen::Board;
use crate::progress::Progress;
use crate::{logging, watch};

const TICK: Duration = Duration::from_millis(50);
const LIST_INTERVAL: Duration = Duration::from_secs(2);
/// How long a database that has failed is left alone, at first and at most.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub fn run(server: &WholeServer, job: &Job, board: Option<&Board>) -> Result<()> {
    // As with one database, only a replication that has been running waits out an outage.
    let has_run = job.state.join("log").exists() && !job.until_caught_up;
    let starting = Job {
        until_caught_up: !has_run,
        ..job.clone()
    };
    retry_transient(&starting, || match server.expect_fit() {
        Err(error) if has_run && error.is_transient() => Ok(()),
        outcome => outcome,
    })?;
    let databases = retry_transient(&starting, || server.databases())?;
    let job = &Job {
        stop: job.stop.child(),
        ..job.clone()
    };
    std::thread::scope(|scope| {
        let mut supervisor = Supervisor {
            server,
            job,
            board,
            scope,
            members: BTreeMap::new(),
            ended: BTreeSet::new(),
            failures: Vec::new(),
        };
        databases
            .into_iter()
            .for_each(|database| supervisor.admit(database));
        let outcome = supervisor.supervise();
        // This ends the threads that are left.
        job.stop.request();
        outcome
    })
}

struct Supervisor<'scope, 'env> {
    server: &'env WholeServer,
    job: &'env Job,
    board: Option<&'env Board>,
    scope: &'scope Scope<'scope, 'env>,
    members: BTreeMap<String, Member<'scope>>,
    /// The databases whose replications have ended, and must not be started again.
    ended: BTreeSet<String>,
    failures: Vec<(String, Error)>,
}

struct Member<'scope> {
    database: Database,
    /// `None` while it waits for its turn.
    thread: Option<ScopedJoinHandle<'scope, Result<()>>>,
}

impl Supervisor<'_, '_> {
    fn supervise(&mut self) -> Result<()> {
        let mut listed_at = Instant::now();
        while !self.members.is_empty() {
            self.start_due();
            self.job.stop.sleep(TICK)?;
            self.reap()?;
            if !self.job.until_caught_up && listed_at.elapsed() >= LIST_INTERVAL {
                self.list_again();
                listed_at = Instant::now();
            }
        }
        expect_no_failure(std::mem::take(&mut self.failures))
    }

    fn admit(&mut self, mut database: Database) {
        database.job.stop = self.job.stop.child();
        // If the target cannot be asked, the database's own thread says why.
        let state = match database.is_copied() {
            Ok(false) => State::Copying,
            _ if database.options.reconcile => State::Copying,
            _ => State::CatchingUp,
        };
        database.job.monitor.update(|now| now.state = state);
        if let Some(board) = self.board {
            let asked = database.clone();
            board.add(Some(&database.name), &database.job, move || asked.status());
        }
        let member = Member {
            database,
            thread: None,
        };
        self.members.insert(member.database.name.clone(), member);
    }

    /// Only a few first copies go at once, and one if they are to keep to a bandwidth.
    fn start_due(&mut self) {
        let limit = match self.job.copy_limits.max_bytes_per_second {
            Some(_) => 1,
            None => COPIES_AT_ONCE,
        };
        let takes_turns = |member: &Member| {
            let job = &member.database.job;
            job.until_caught_up || job.monitor.update(|now| now.state == State::Copying)
        };
        let started = self
            .members
            .values()
            .filter(|member| member.thread.is_some());
        let mut busy = started.filter(|member| takes_turns(member)).count();
        let waiting = self
            .members
            .values_mut()
            .filter(|member| member.thread.is_none());
        let mut waiting = Vec::from_iter(waiting);
        // The maintenance database brings the roles.
        waiting.sort_by_key(|member| !member.database.is_maintenance());
        for member in waiting {
            if takes_turns(member) && busy >= limit {
                continue;
            }
            busy += usize::from(takes_turns(member));
            let database = member.database.clone();
            member.thread = Some(
                self.scope
                    .spawn(move || in_span(&database, || replicate(&database))),
            );
        }
    }

    /// Fails if another process has the server's replications.
    fn reap(&mut self) -> Result<()> {
        let has_ended = |_: &String, member: &mut Member| {
            member
                .thread
                .as_ref()
                .is_some_and(ScopedJoinHandle::is_finished)
        };
        for (name, member) in Vec::from_iter(self.members.extract_if(.., has_ended)) {
            // This also ends its watching for the page.
            member.database.job.stop.request();
            self.board.iter().for_each(|board| board.remove(&name));
            match member
                .thread
                .map_or(Ok(()), |thread| workers::joined(thread.join()))
            {
                Err(error) if error.kind() == ErrorKind::Stopped => continue,
                Err(error) if error.code() == Some(BUSY) && member.database.is_maintenance() => {
                    return Err(error);
                }
                Err(error) => self.failures.push((name.clone(), error)),
                Ok(()) => {}
            }
            self.ended.insert(name);
        }
        Ok(())
    }

    /// Takes up the databases that are new, and gives up those that are gone.
    fn list_again(&mut self) {
        // The databases' own threads tell of an outage.
        let Ok(listed) = self.server.databases() else {
            return;
        };
        // The maintenance database's replication has been dropped, and so the server's.
        if listed
            .iter()
            .any(|one| one.is_maintenance() && self.ended.contains(&one.name))
        {
            return self
                .members
                .values()
                .for_each(|member| member.database.job.stop.request());
        }
        for (name, member) in &self.members {
            let stop = &member.database.job.stop;
            if !listed.iter().any(|one| one.name == *name) && !stop.is_requested() {
                tracing::warn!(
                    "the source no longer has the database {name}; the target keeps its copy"
                );
                stop.request();
            }
        }
        for mut database in listed {
            if !self.members.contains_key(&database.name) && !self.ended.contains(&database.name) {
                tracing::info!("found the new database {}", database.name);
                database.options.reconcile = false;
                self.admit(database);
            }
        }
    }
}

/// A database that follows its source is tried again after any failure, since the user may have
/// put that right meanwhile.
fn replicate(database: &Database) -> Result<()> {
    let job = &database.job;
    let mut database = database.clone();
    let mut pause = FIRST_PAUSE;
    let mut last_message = String::new();
    watch::published(job, Progress::new(false), || {
        loop {
            let started = Instant::now();
            let error = match database.run() {
                Err(error) if error.kind() != ErrorKind::Stopped && !job.until_caught_up => error,
                outcome => return outcome.and_then(|()| job.stop.check()),
            };
            if error.code() == Some(BUSY) && database.is_maintenance() {
                return Err(error);
            }
            // A later failure must not lead to a reconcile that nobody has asked for.
            database.options.reconcile = false;
            if started.elapsed() > LONGEST_PAUSE {
                (pause, last_message) = (FIRST_PAUSE, String::new());
            }
            if error.to_string() != last_message {
                logging::log_error(&error);
                last_message = error.to_string();
            }
            job.monitor.update(|now| {
                now.state = State::Blocked;
                now.last_error = Some(last_message.clone());
                now.blocked_by = Some(last_message.clone());
            });
            job.stop.sleep(pause)?;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    })
}
