//! Alter-Abort-Alter between real servers, with a streaming worker held inside its catalog lookup
//! while the abort and the second alter go by.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use txferry_core::{ErrorKind, Stop};
use txferry_job::{Job, State};
use txferry_pgserver::Server;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::catalog::{Catalog, Lookup};

use crate::commands::run;
use crate::server::session;

const PATIENCE: Duration = Duration::from_secs(60);
/// Enough to be streamed, and to be loaded while the transaction is open.
const FIRST_ALTER: &str = "alter table ledger add column x date;
    insert into ledger select g, '2020-01-01' from generate_series(1, 80000) g";
const SECOND_ALTER: &str = "alter table ledger add column x text, add column y int default 7;
    insert into ledger values (1, 'kept')";
const CONTENTS: &str = "select (select string_agg(l::text, ' ' order by id) from ledger l),
    (select string_agg(id::text, ' ' order by id) from ticks)";

fn connect(info: &ConnInfo) -> Conn {
    let mut conn = session::target(info, &Stop::default()).unwrap();
    conn.execute("set search_path = public").unwrap();
    conn
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(
        session::wait_until(&Stop::default(), PATIENCE, || Ok(holds())).unwrap(),
        "never happened: {what}"
    );
}

fn contents(conn: &mut Conn) -> (Option<String>, Option<String>) {
    let row = conn.query_one(CONTENTS, &[]).unwrap();
    (row.opt(0).map(str::to_owned), row.opt(1).map(str::to_owned))
}

struct StopOnDrop(Stop);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.request();
    }
}

/// Transaction 200 runs `begin`, is held, and runs `abort`; then 300 alters; then 200 runs `end`.
fn play(begin: &str, abort: &str, end: &str, ticks: &str) {
    let settings = [
        ("logical_decoding_work_mem", "64kB"),
        ("max_prepared_transactions", "4"),
    ];
    let servers = [
        Server::start(&settings).unwrap(),
        Server::start(&settings).unwrap(),
    ];
    let [from, to] = servers
        .each_ref()
        .map(|server| ConnInfo::parse(&server.url("postgres")).unwrap());
    let mut t200 = connect(&from);
    let mut t300 = connect(&from);
    let mut target = connect(&to);
    t300.execute(
        "create table ledger (id int primary key); create table ticks (id int primary key)",
    )
    .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let job = Job {
        name: "held".to_owned(),
        state: folder.path().to_owned(),
        scope: Default::default(),
        nullify: true,
        until_caught_up: false,
        copy_limits: Default::default(),
        stop: Stop::default(),
        monitor: Default::default(),
    };

    let (tell, moments) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let first_lookup = Arc::new(Mutex::new(Some(released)));
    let hold_the_first = move |moment| {
        let _ = tell.send(moment);
        let released = first_lookup.lock().take();
        if let Some(released) = released {
            let _ = released.recv();
        }
    };
    let adapt = |catalog: Catalog<_>| catalog.observed(hold_the_first.clone());
    std::thread::scope(|threads| {
        let runner =
            threads.spawn(|| run::run_with(&job, &from, &to, &run::Options::default(), &adapt));
        // A failed assertion drops these two, which lets the threads end.
        let _stop = StopOnDrop(job.stop.clone());
        let release = release;
        eventually("following", || {
            job.monitor.snapshot().state == State::Following || runner.is_finished()
        });

        t200.execute(begin).unwrap();
        t300.execute("insert into ticks values (1)").unwrap();
        assert_eq!(moments.recv_timeout(PATIENCE), Ok(Lookup::Starts));
        t200.execute(abort).unwrap();
        t300.execute(SECOND_ALTER).unwrap();
        eventually("the second alter is loaded", || {
            contents(&mut target).0.is_some()
        });
        assert_eq!(job.monitor.snapshot().decodes_cut_short, 0);

        drop(release);
        assert_eq!(
            moments.recv_timeout(PATIENCE),
            Ok(Lookup::Ends(Err(ErrorKind::TransactionRollback)))
        );
        eventually("it is counted", || {
            job.monitor.snapshot().decodes_cut_short == 1
        });

        t200.execute(end).unwrap();
        t300.execute("insert into ticks values (2)").unwrap();
        let wanted = (Some("(1,kept,7)".to_owned()), Some(ticks.to_owned()));
        eventually("the target ends right", || contents(&mut target) == wanted);
        let left = "select from txferry.target_txn_map union all select from pg_prepared_xacts";
        eventually("the map empties", || {
            target.query(left, &[]).unwrap().is_empty()
        });
    });
    assert_eq!(
        crate::commands::status::status(
            &Job {
                stop: Stop::default(),
                ..job
            },
            &from,
            &to
        )
        .unwrap()
        .decodes_cut_short,
        1
    );
}

#[test]
fn an_aborted_transaction_is_cut_short() {
    play(
        &format!("begin; {FIRST_ALTER}"),
        "rollback",
        "select",
        "1 2",
    );
}

#[test]
fn an_aborted_subtransaction_is_cut_short_and_the_rest_commits() {
    play(
        &format!("begin; savepoint s; {FIRST_ALTER}"),
        "rollback to s",
        "insert into ticks values (200); commit",
        "1 2 200",
    );
}

#[test]
fn a_prepared_transaction_that_is_rolled_back_is_cut_short() {
    let begin = "begin; alter table ledger add column x date;
                 insert into ledger values (1, '2020-01-01');
                 prepare transaction 'p'";
    play(begin, "rollback prepared 'p'", "select", "1 2");
}
