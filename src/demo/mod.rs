//! `txferry demo`: the main job, between two throwaway servers. Every figure is read from a server
//! or from the job.
//!
//! The servers and the state folder go when the demo ends, however it ends.

mod cutover;
mod script;

use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, Result, Scope, Stop};
use txferry_job::workers::stop_on_error;
use txferry_job::{Activity, Backend, Job, MapEntry, Monitor, State};
use txferry_pgserver::{Scratch, Server};
use txferry_pgwire::{Conn, ConnInfo, Options};

use self::script::{act, grouped, heading, line, say};
use crate::backends::Engine;
use crate::cli::Mapping;

const PATIENCE: Duration = Duration::from_secs(120);
const ORDERS: &str = "select count(*) from orders";

pub fn run(stop: &Stop) -> Result<()> {
    heading("Two throwaway PostgreSQL servers")?;
    let source = start_server()?;
    stop.check()?;
    let target = start_server()?;
    line("source", describe(&source))?;
    line("target", describe(&target))?;
    play(&source.url("postgres"), &target.url("postgres"), stop)?;
    drop(source);
    drop(target);
    heading("Both servers are gone. For your own:")?;
    say("  txferry run --from postgres://old/shop --to postgres://new/shop")
}

fn start_server() -> Result<Server> {
    // With little memory for decoding, the source sends a transaction in progress before it has
    // grown to 64 MB.
    Server::start_with_password(&[("logical_decoding_work_mem", "1MB")])
}

fn describe(server: &Server) -> String {
    let version = server.version();
    format!("PostgreSQL {version} on 127.0.0.1:{}", server.port())
}

/// Plays every act between two running servers.
fn play(from: &str, to: &str, stop: &Stop) -> Result<()> {
    let state = Scratch::new()?;
    let job = Job {
        name: "demo".into(),
        state: state.path().to_owned(),
        scope: Scope::default(),
        nullify: true,
        until_caught_up: true,
        copy_limits: Default::default(),
        stop: stop.clone(),
        monitor: Monitor::default(),
    };
    let options = Options {
        stop: stop.clone(),
        ..Options::default()
    };
    let backend = Engine::Postgres.backend(&Mapping::default())?;
    let mut demo = Demo {
        backend: &*backend,
        job,
        from,
        to,
        source: Conn::connect(&ConnInfo::parse(from)?, &options)?,
        target: Conn::connect(&ConnInfo::parse(to)?, &options)?,
    };
    demo.first_copy()?;
    demo.backlog()?;
    demo.while_following(|demo| {
        demo.open_transaction()?;
        demo.prepared_transaction()
    })?;
    demo.verify()?;
    demo.there_and_back()
}

/// The replication, and a session at each end that stands for the application.
struct Demo<'a> {
    backend: &'a (dyn Backend + Send + Sync),
    job: Job,
    from: &'a str,
    to: &'a str,
    source: Conn,
    target: Conn,
}

impl Demo<'_> {
    fn first_copy(&mut self) -> Result<()> {
        const TABLES: &str = "select count(*) from pg_tables where schemaname = 'public'";
        act(1, "The first copy", &self.job.stop)?;
        self.source.execute(include_str!("shop.sql"))?;
        line("source", "a shop, with customers, stock, orders and carts")?;
        self.backend.run(&self.job, self.from, self.to)?;
        let tables = count(&mut self.target, TABLES)?;
        let customers = grouped(count(&mut self.target, "select count(*) from customers")?);
        line(
            "target",
            format!("{tables} tables, and {customers} customers"),
        )
    }

    fn backlog(&mut self) -> Result<()> {
        let title = "A backlog, of which only the net effect is applied";
        act(2, title, &self.job.stop)?;
        self.make_backlog()?;
        // A new monitor counts this act alone.
        let job = Job {
            monitor: Monitor::default(),
            ..self.job.clone()
        };
        self.backend.run(&job, self.from, self.to)?;
        show_counts(&job.monitor.snapshot())?;
        let orders = grouped(count(&mut self.target, ORDERS)?);
        line("target", format!("{orders} orders"))
    }

    fn make_backlog(&mut self) -> Result<()> {
        const SHOPPERS: u64 = 5000;
        self.source.execute(&format!("call shop({SHOPPERS})"))?;
        let orders = count(&mut self.source, ORDERS)?;
        let commits = grouped(orders);
        let aborts = grouped(SHOPPERS - orders);
        let text = format!("{commits} transactions commit, and {aborts} roll back");
        line("source", text)?;
        for statement in [
            "create table report as select * from orders",
            "alter table orders add column paid boolean not null default false",
            "drop table report",
        ] {
            self.source.execute(statement)?;
        }
        line(
            "",
            "a table is made and dropped, and another gains a column",
        )
    }

    /// Plays `acts` while the replication follows the source on another thread.
    fn while_following(&mut self, acts: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Self {
            backend, from, to, ..
        } = *self;
        let job = Job {
            until_caught_up: false,
            stop: self.job.stop.child(),
            monitor: Monitor::default(),
            ..self.job.clone()
        };
        // The acts share this job's stop, so they stop waiting if the replication fails.
        let usual_job = std::mem::replace(&mut self.job, job.clone());
        let outcome = std::thread::scope(|scope| {
            let runner = scope.spawn(|| stop_on_error(&job.stop, backend.run(&job, from, to)));
            let acted = self.wait_until_following().and_then(|()| acts(self));
            job.stop.request();
            match runner.join() {
                Ok(Err(error)) if error.kind() != ErrorKind::Stopped => Err(error),
                Ok(_) => acted,
                Err(panic) => std::panic::resume_unwind(panic),
            }
        });
        self.job = usual_job;
        outcome
    }

    fn open_transaction(&mut self) -> Result<()> {
        let title = "A large transaction is loaded while it is open, then aborts";
        act(3, title, &self.job.stop)?;
        self.source.execute(
            "begin; insert into orders (customer, item, note) \
             select 1, 1, repeat('x', 300) from generate_series(1, 30000)",
        )?;
        line("source", "BEGIN; INSERT 30,000 orders")?;
        let entry = self.wait_for_entry("open")?;
        self.show_entry(&entry)?;
        self.source.execute("rollback")?;
        line("source", "ROLLBACK")?;
        self.wait_until_ended(&entry)?;
        self.show_target(&entry)
    }

    fn prepared_transaction(&mut self) -> Result<()> {
        let title = "A prepared transaction is prepared at both ends, then commits";
        act(4, title, &self.job.stop)?;
        self.source.execute(
            "begin; insert into orders (customer, item) values (2, 2); prepare transaction 'order'",
        )?;
        line("source", "BEGIN; INSERT 1 order; PREPARE TRANSACTION")?;
        let entry = self.wait_for_entry("prepared")?;
        self.show_entry(&entry)?;
        self.source.execute("commit prepared 'order'")?;
        line("source", "COMMIT PREPARED")?;
        self.wait_until_ended(&entry)?;
        self.show_target(&entry)
    }

    fn verify(&mut self) -> Result<()> {
        act(5, "Verify", &self.job.stop)?;
        self.backend.run(&self.job, self.from, self.to)?;
        let differences = self.backend.verify(&self.job, self.from, self.to)?;
        if let Some(first) = differences.first() {
            let message = format!("the target differs in {}: {}", first.object, first.detail);
            return Err(Error::failed(message));
        }
        line(
            "txferry",
            "the target equals the source: schema, rows and sequences",
        )
    }

    /// Shows a txn map entry, and its transaction on the target.
    fn show_entry(&mut self, entry: &MapEntry) -> Result<()> {
        let text = format!(
            "source {} → target {}, {}",
            entry.source_txn, entry.target_txn, entry.state
        );
        line("txn map", text)?;
        self.show_target(entry)
    }

    fn show_target(&mut self, entry: &MapEntry) -> Result<()> {
        let txn = entry.target_txn;
        let status = self.target_txn_status(entry)?;
        let orders = grouped(count(&mut self.target, ORDERS)?);
        let text = format!("transaction {txn} is {status}; readers see {orders} orders");
        line("target", text)
    }

    /// `in progress`, `committed` or `aborted`.
    fn target_txn_status(&mut self, entry: &MapEntry) -> Result<String> {
        let sql = "select pg_xact_status($1::xid8)";
        let txn = entry.target_txn.to_string();
        self.target.query_one(sql, &[&txn])?.parse(0)
    }

    fn wait_until_following(&mut self) -> Result<()> {
        self.wait("txferry follows", |demo| {
            let state = demo.job.monitor.snapshot().state;
            Ok((state == State::Following).then_some(()))
        })
    }

    fn wait_for_entry(&mut self, state: &str) -> Result<MapEntry> {
        self.wait("the transaction is in the map", |demo| {
            let status = demo.backend.status(&demo.job, demo.from, demo.to)?;
            Ok(status
                .txn_map
                .into_iter()
                .find(|entry| entry.state == state))
        })
    }

    fn wait_until_ended(&mut self, entry: &MapEntry) -> Result<()> {
        self.wait("the target's transaction ends", |demo| {
            let status = demo.target_txn_status(entry)?;
            Ok((status != "in progress").then_some(()))
        })
    }

    /// Repeats `look` until it finds something. `what` names that in the error if it never does.
    fn wait<T>(
        &mut self,
        what: &str,
        mut look: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            if let Some(found) = look(self)? {
                return Ok(found);
            }
            self.job.stop.sleep(Duration::from_millis(100))?;
        }
        Err(Error::failed(format!("gave up waiting until {what}")))
    }
}

/// Shows what became of the events that a job has read.
fn show_counts(now: &Activity) -> Result<()> {
    let nullified: u64 = now.events_nullified.values().sum();
    let applied: u64 = now.tables.values().map(|table| table.changes_applied).sum();
    let others = now.events_read.saturating_sub(nullified + applied);
    let figure = |count, label: &str| format!("{:>7} {label}", grouped(count));
    line("txferry", figure(now.events_read, "events read"))?;
    line("", figure(nullified, "nullified"))?;
    for (rule, events) in &now.events_nullified {
        line("", format!("{:8}{}", "", figure(*events, rule.name())))?;
    }
    line("", figure(applied, "row changes applied"))?;
    line("", figure(others, "opens, commits and schema changes"))
}

fn count(conn: &mut Conn, query: &str) -> Result<u64> {
    conn.query_one(query, &[])?.parse(0)
}
