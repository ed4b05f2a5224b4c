//! `txferry demo`: the main job, between two throwaway servers. Every figure is read from a server
//! or from the job.
//!
//! The servers and the state folder go when the demo ends, however it ends.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use txferry_core::{Error, Result, Scope, Stop};
use txferry_job::{Backend, Job, MapEntry, Monitor, State};
use txferry_pgserver::{Scratch, Server};
use txferry_pgwire::{Conn, ConnInfo, Options};

use crate::backends::Kind;
use crate::cli::Mapping;
use crate::output::write_error;

const PATIENCE: Duration = Duration::from_secs(120);
/// Time to read one act before the next, on a terminal.
const BEAT: Duration = Duration::from_millis(1200);
const ORDERS: &str = "select count(*) from orders";

pub fn run(stop: &Stop) -> Result<()> {
    // With little memory for decoding, the source sends a transaction in progress before it has
    // grown to 64 MB.
    let start = || Server::start_with_password(&[("logical_decoding_work_mem", "1MB")]);
    heading("Two throwaway PostgreSQL servers", stop)?;
    let source = start()?;
    stop.check()?;
    let target = start()?;
    for (end, server) in [("source", &source), ("target", &target)] {
        line(
            end,
            format!(
                "PostgreSQL {} on 127.0.0.1:{}",
                server.version(),
                server.port()
            ),
        )?;
    }

    let (from, to) = (source.url("postgres"), target.url("postgres"));
    let connect = |url: &str| {
        Conn::connect(
            &ConnInfo::parse(url)?,
            &Options {
                stop: stop.clone(),
                ..Options::default()
            },
        )
    };
    let state = Scratch::new()?;
    let job = Job {
        name: "demo".into(),
        state: state.path().to_owned(),
        scope: Scope::default(),
        nullify: true,
        until_caught_up: true,
        stop: stop.clone(),
        monitor: Monitor::default(),
    };
    let backend = Kind::Postgres.backend(&Mapping::default())?;
    let mut demo = Demo {
        backend: &*backend,
        job,
        source: connect(&from)?,
        target: connect(&to)?,
        from: &from,
        to: &to,
    };
    demo.first_copy()?;
    demo.backlog()?;
    demo.while_following(|demo| {
        demo.open_transaction()
            .and_then(|()| demo.prepared_transaction())
    })?;
    demo.verify()?;
    drop(demo);
    drop((source, target));
    heading("Both servers are gone. For your own:", stop)?;
    say("  txferry run --from postgres://old/shop --to postgres://new/shop")
}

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
        heading("1. The first copy", &self.job.stop)?;
        self.source.execute(include_str!("shop.sql"))?;
        line("source", "a shop, with customers, stock, orders and carts")?;
        self.backend.run(&self.job, self.from, self.to)?;
        let tables = count(
            &mut self.target,
            "select count(*) from pg_tables where schemaname = 'public'",
        )?;
        let customers = count(&mut self.target, "select count(*) from customers")?;
        line(
            "target",
            format!("{tables} tables, and {} customers", grouped(customers)),
        )
    }

    fn backlog(&mut self) -> Result<()> {
        heading(
            "2. A backlog, of which only the net effect is applied",
            &self.job.stop,
        )?;
        self.source.execute("call shop(5000)")?;
        let orders = count(&mut self.source, ORDERS)?;
        line(
            "source",
            format!(
                "{} transactions commit, and {} roll back",
                grouped(orders),
                grouped(5000 - orders)
            ),
        )?;
        self.source
            .execute("create table report as select * from orders")?;
        self.source
            .execute("alter table orders add column paid boolean not null default false")?;
        self.source.execute("drop table report")?;
        line(
            "",
            "a table is made and dropped, and another gains a column",
        )?;

        let job = Job {
            monitor: Monitor::default(),
            ..self.job.clone()
        };
        self.backend.run(&job, self.from, self.to)?;
        let now = job.monitor.snapshot();
        let nullified: u64 = now.events_nullified.values().sum();
        let applied: u64 = now.tables.values().map(|table| table.changes_applied).sum();
        let figure = |count, label: &str| format!("{:>7} {label}", grouped(count));
        line("txferry", figure(now.events_read, "events read"))?;
        line("", figure(nullified, "nullified"))?;
        for (rule, events) in &now.events_nullified {
            line("", format!("{:8}{}", "", figure(*events, rule.name())))?;
        }
        line("", figure(applied, "row changes applied"))?;
        line(
            "",
            figure(
                now.events_read.saturating_sub(nullified + applied),
                "opens, commits and schema changes",
            ),
        )?;
        line(
            "target",
            format!("{} orders", grouped(count(&mut self.target, ORDERS)?)),
        )
    }

    fn while_following(&mut self, acts: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (backend, from, to, patient) = (self.backend, self.from, self.to, self.job.clone());
        let job = Job {
            until_caught_up: false,
            stop: patient.stop.child(),
            monitor: Monitor::default(),
            ..patient.clone()
        };
        // If the replication fails, the acts stop waiting for it.
        self.job = job.clone();
        let outcome = std::thread::scope(|scope| {
            let runner = scope.spawn(|| {
                backend
                    .run(&job, from, to)
                    .inspect_err(|_| job.stop.request())
            });
            let following = self.wait("txferry follows", |_| {
                Ok((job.monitor.snapshot().state == State::Following).then_some(()))
            });
            let acted = following.and_then(|()| acts(self));
            job.stop.request();
            match runner.join() {
                Ok(Err(error)) if error.kind() != txferry_core::ErrorKind::Stopped => Err(error),
                Ok(_) => acted,
                Err(panic) => std::panic::resume_unwind(panic),
            }
        });
        self.job = patient;
        outcome
    }

    fn open_transaction(&mut self) -> Result<()> {
        heading(
            "3. A large transaction is loaded while it is open, then aborts",
            &self.job.stop,
        )?;
        let insert = "insert into orders (customer, item, note) select 1, 1, repeat('x', 300) from generate_series(1, 30000)";
        self.source.execute(&format!("begin; {insert}"))?;
        line("source", "BEGIN; INSERT 30,000 orders")?;
        let pair = self.mapped("open")?;
        self.show_target(&pair)?;
        self.source.execute("rollback")?;
        line("source", "ROLLBACK")?;
        self.settled(&pair)
    }

    fn prepared_transaction(&mut self) -> Result<()> {
        heading(
            "4. A prepared transaction is prepared at both ends, then commits",
            &self.job.stop,
        )?;
        self.source.execute(
            "begin; insert into orders (customer, item) values (2, 2); prepare transaction 'order'",
        )?;
        line("source", "BEGIN; INSERT 1 order; PREPARE TRANSACTION")?;
        let pair = self.mapped("prepared")?;
        self.show_target(&pair)?;
        self.source.execute("commit prepared 'order'")?;
        line("source", "COMMIT PREPARED")?;
        self.settled(&pair)
    }

    fn verify(&mut self) -> Result<()> {
        heading("5. Verify", &self.job.stop)?;
        self.backend.run(&self.job, self.from, self.to)?;
        match self.backend.verify(&self.job, self.from, self.to)?.first() {
            None => line(
                "txferry",
                "the target equals the source: schema, rows and sequences",
            ),
            Some(first) => Err(Error::failed(format!(
                "the target differs in {}: {}",
                first.object, first.detail
            ))),
        }
    }

    fn mapped(&mut self, state: &str) -> Result<MapEntry> {
        let pair = self.wait("the transaction is in the map", |demo| {
            Ok(demo
                .backend
                .status(&demo.job, demo.from, demo.to)?
                .txn_map
                .into_iter()
                .find(|pair| pair.state == state))
        })?;
        line(
            "txn map",
            format!(
                "source {} → target {}, {state}",
                pair.source_txn, pair.target_txn
            ),
        )?;
        Ok(pair)
    }

    fn settled(&mut self, pair: &MapEntry) -> Result<()> {
        self.wait("the target's transaction ends", |demo| {
            Ok((demo.fate(pair)? != "in progress").then_some(()))
        })?;
        self.show_target(pair)
    }

    fn show_target(&mut self, pair: &MapEntry) -> Result<()> {
        let (fate, orders) = (self.fate(pair)?, grouped(count(&mut self.target, ORDERS)?));
        line(
            "target",
            format!(
                "transaction {} is {fate}; readers see {orders} orders",
                pair.target_txn
            ),
        )
    }

    fn fate(&mut self, pair: &MapEntry) -> Result<String> {
        self.target
            .query_one(
                "select pg_xact_status($1::xid8)",
                &[&pair.target_txn.to_string()],
            )?
            .parse(0)
    }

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

fn count(conn: &mut Conn, query: &str) -> Result<u64> {
    conn.query_one(query, &[])?.parse(0)
}

fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

fn heading(text: &str, stop: &Stop) -> Result<()> {
    if !io::stdout().is_terminal() {
        return say(&format!("\n{text}"));
    }
    if text.starts_with(char::is_numeric) {
        stop.sleep(BEAT)?;
    }
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    say(&if is_plain {
        format!("\n{text}")
    } else {
        format!("\n\x1b[1m{text}\x1b[0m")
    })
}

fn line(who: &str, text: impl std::fmt::Display) -> Result<()> {
    say(&format!("  {who:<9}{text}"))
}

fn say(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(write_error)
}
