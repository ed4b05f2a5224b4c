//! Plays the steps of a concurrent history. Each is a line: a session's number and its statement, or
//! `!` and what happens to txferry or to a transaction.

use std::time::Duration;

use txferry_test_support::{Background, Trial, wait_for};

use super::sessions::{Sessions, State};

/// Keeps a first copy slow enough for a history to run into it.
const SLOWLY: [&str; 4] = ["--copy-threads", "1", "--max-bandwidth", "2kB"];

pub struct Stage<'a> {
    trial: &'a Trial,
    pub sessions: Sessions,
    follower: Option<Background>,
    resync: Option<Background>,
    tried: &'a mut String,
}

impl<'a> Stage<'a> {
    pub fn new(trial: &'a Trial, is_impatient: bool, tried: &'a mut String) -> Self {
        // Otherwise the driver ends each deadlock, so that its outcome follows from the seed.
        let settings = if is_impatient {
            "set lock_timeout = '300ms'; set deadlock_timeout = '20ms'"
        } else {
            "set deadlock_timeout = '1h'"
        };
        Self {
            trial,
            sessions: Sessions::new(&trial.source, settings),
            follower: None,
            resync: None,
            tried,
        }
    }

    pub fn is_followed(&self) -> bool {
        self.follower.is_some()
    }

    pub fn prepared(&mut self) -> Vec<String> {
        self.sessions
            .admin("select gid from pg_prepared_xacts order by gid")
    }

    pub fn play(&mut self, step: &str) {
        self.tried.push_str(&format!("{step}\n"));
        let (who, text) = step.split_once(' ').unwrap();
        match who.parse() {
            Ok(who) => self.sessions.send(who, text),
            Err(_) => self.act(text),
        }
        self.sessions.rest(self.tried);
    }

    fn act(&mut self, action: &str) {
        let ferry = &self.trial.ferry;
        match Vec::from_iter(action.split(' '))[..] {
            ["follow"] => self.start(&[]),
            ["copy"] => {
                self.start(&SLOWLY);
                // No trigger tells of a table that is made before that, as the guarantees say.
                let is_installed = "select exists (select from pg_publication)";
                self.trial
                    .source
                    .wait_until("txferry is installed", is_installed);
            }
            ["reconcile"] => self.start(&["--reconcile"]),
            ["kill"] => self.kill(),
            ["pause"] => std::thread::sleep(Duration::from_millis(150)),
            ["catch-up"] => self.catch_up(),
            ["resync", table] => {
                self.resync = Some(Background::start(&mut ferry.command("resync", &[table])));
            }
            ["cancel", who] => self.sessions.cancel(who.parse().unwrap()),
            [verb @ ("commit" | "rollback"), gid] => {
                self.sessions.admin(&format!("{verb} prepared '{gid}'"));
            }
            ["compare"] => self.compare(),
            _ => panic!("no such step: {action}"),
        }
    }

    fn start(&mut self, flags: &[&str]) {
        self.kill();
        let mut run = self.trial.ferry.command("run", flags);
        self.follower = Some(Background::start(&mut run));
    }

    /// It is cut short if it needs a snapshot, which waits for the open transactions.
    fn catch_up(&self) {
        let mut command = self.trial.ferry.command("run", &["--until-caught-up"]);
        let mut run = Background::start(&mut command);
        wait_for("txferry has caught up", || {
            !run.is_running() || run.text().contains("waiting for the source's")
        });
        if !run.is_running() {
            run.wait().succeeded();
        }
    }

    fn kill(&mut self) {
        // A `resync` that finds no `run` does the work itself, and would keep the next one out.
        self.resync = None;
        if let Some(mut follower) = self.follower.take() {
            assert!(follower.is_running(), "txferry ended:\n{}", follower.text());
        }
    }

    fn end_transactions(&mut self) {
        loop {
            let all = self.sessions.all();
            let states = Vec::from_iter(all.iter().map(|who| (*who, self.sessions.state(*who))));
            let in_state = |wanted: &[State]| {
                let found = states.iter().filter(|(_, state)| wanted.contains(state));
                Vec::from_iter(found.map(|(who, _)| *who))
            };
            let waiting = in_state(&[State::Waiting]).into_iter();
            let easiest = waiting.min_by_key(|who| self.sessions.running(*who).map(runs_alone));
            if let Some(gid) = self.prepared().first() {
                self.act(&format!("commit {gid}"));
            } else if let Some(who) = in_state(&[State::InTransaction, State::Failed]).first() {
                self.sessions.send(*who, "commit");
            } else if let Some(who) = easiest {
                self.sessions.cancel(who);
            } else {
                break;
            }
            self.sessions.rest(self.tried);
        }
        let pending_detaches = "
            select format('alter table %s detach partition %s finalize',
                          inhparent::regclass, inhrelid::regclass)
            from pg_inherits where inhdetachpending";
        for statement in self.sessions.admin(pending_detaches) {
            self.sessions.admin(&statement);
        }
    }

    /// Ends every transaction, lets txferry finish, and compares.
    fn compare(&mut self) {
        self.end_transactions();
        if let Some(follower) = &mut self.follower {
            let mark = "insert into dice.marks default values returning id";
            let mark = self.sessions.admin(mark).remove(0);
            let has_mark = format!("select exists (select from dice.marks where id = {mark})");
            self.trial.arrives(follower, &has_mark);
        }
        // The table may have been renamed or dropped, so the resync need not succeed.
        self.resync.take().map(Background::wait);
        self.kill();
        self.trial.carry();
    }
}

/// Whether a statement cannot be in a transaction. Such a one is cancelled last, since that leaves
/// its work half done.
pub fn runs_alone(statement: &str) -> bool {
    statement.contains("concurrently") || statement.contains("vacuum")
}
