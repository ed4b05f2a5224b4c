//! Open, commit, abort and prepare, as both servers see them.

use std::time::Duration;

use txferry_test_support::{Background, Cluster, Ferry, Session, Trial, Version, wait_for};

const SETUP: &str = "
    create table ledger (id int primary key, note text);
    insert into ledger values (0, 'first');
    create table ticks (id int primary key);
    create schema crm;
    create table crm.people (id int primary key);
    alter database trial set logical_decoding_work_mem = '64kB'";
/// Over 4 MB, past which a transaction in progress must be open on the target.
const LARGE: &str =
    "insert into ledger select g, repeat(md5(g::text), 16) from generate_series(1, 15000) g";
const PREPARED: &str = "select count(*) from pg_prepared_xacts";

fn fill(low: u32, high: u32) -> String {
    format!(
        "insert into ledger (id, note) select g, md5(g::text) from generate_series({low}, {high}) g"
    )
}

/// A trial whose txferry is seen to be following, so that what comes next reaches it live.
fn following() -> (Trial, Background) {
    let trial = Trial::started(SETUP);
    let runner = follow(&trial);
    (trial, runner)
}

fn follow(trial: &Trial) -> Background {
    let mut runner = trial.ferry.follow();
    trial.source.sql("insert into crm.people values (0)");
    trial.arrives(&mut runner, "select count(*) = 1 from crm.people");
    runner
}

/// Leaves a transaction open on the source, and gives its id.
fn begin(trial: &Trial, work: &str) -> (Session, u64) {
    let mut session = trial.source.session();
    let txn = session
        .sql(&format!("begin; {work}; select pg_current_xact_id()"))
        .parse()
        .unwrap();
    // A commit flushes the open transaction's WAL too.
    trial
        .source
        .sql("insert into ticks select count(*) from ticks");
    (session, txn)
}

/// Waits for a source transaction's txn map entry, and gives its target transaction.
fn target_txn(ferry: &Ferry, source_txn: u64) -> u64 {
    let mut entry = None;
    wait_for("the transaction is in the map", || {
        entry = ferry
            .txn_map()
            .into_iter()
            .find(|entry| entry["source_txn"] == source_txn);
        entry.is_some()
    });
    entry.unwrap()["target_txn"].as_u64().unwrap()
}

/// Ends a large source transaction with `end`, and expects `final_status` of the target's.
fn open_at_both_ends(end: &str, final_status: &str) {
    let (trial, mut runner) = following();
    let (mut session, txn) = begin(&trial, LARGE);
    let status = format!("select pg_xact_status('{}')", target_txn(&trial.ferry, txn));
    assert_eq!(trial.target.sql(&status), "in progress");
    trial.arrives(&mut runner, "select count(*) = 1 from ticks");
    assert_eq!(
        trial.target.sql("select count(*) from ledger"),
        "1",
        "uncommitted rows are visible"
    );

    session.sql(&format!("{end}; insert into ticks values (-1)"));
    trial.settle(&mut runner);
    wait_for("the map is empty", || trial.ferry.txn_map().is_empty());
    assert_eq!(trial.target.sql(&status), final_status);
}

#[test]
fn an_open_transaction_commits_at_both_ends() {
    open_at_both_ends("commit", "committed");
}

#[test]
fn an_open_transaction_aborts_at_both_ends() {
    open_at_both_ends("rollback", "aborted");
}

#[test]
fn a_target_transaction_that_died_with_txferry_is_loaded_again() {
    let (trial, runner) = following();
    let (mut session, txn) = begin(&trial, LARGE);
    target_txn(&trial.ferry, txn);
    drop(runner);
    session.sql(&format!("{}; commit", fill(20_001, 21_000)));
    trial.carry();
    assert!(trial.ferry.txn_map().is_empty());
}

#[test]
fn a_savepoint_takes_its_rows_and_its_columns_with_it() {
    let (trial, mut runner) = following();
    let first = fill(20_001, 25_000);
    let second = fill(25_001, 30_000);
    let work = format!(
        "{LARGE};
         savepoint a;
         alter table ledger add gone int default 7;
         {first};
         savepoint b;
         {second};
         release b"
    );
    let (mut session, _) = begin(&trial, &work);
    trial.arrives(&mut runner, "select count(*) = 1 from ticks");
    session.sql(&format!(
        "rollback to a; alter table ledger add kept text default 'k'; {}; commit",
        fill(20_001, 22_000)
    ));
    trial.settle(&mut runner);
}

#[test]
fn alter_abort_alter() {
    let (trial, mut runner) = following();
    for turn in 0..4 {
        let low = turn * 20_000 + 1;
        let doomed = format!(
            "alter table ledger add x{turn} date default '2020-01-01'; {}",
            fill(low, low + 19_999)
        );
        let (mut session, _) = begin(&trial, &doomed);
        std::thread::sleep(Duration::from_millis(100) * turn);
        session.sql(&format!(
            "rollback; alter table ledger add x{turn} int default {turn}; {}",
            fill(low, low + 99)
        ));
    }
    trial.settle(&mut runner);
}

fn prepare_two(trial: &Trial) {
    for (gid, key) in [("yes", 1), ("no", 2)] {
        trial.source.sql(&format!(
            "begin; insert into ledger values ({key}, '{gid}'); prepare transaction '{gid}'"
        ));
    }
}

const SETTLE_TWO: &str =
    "commit prepared 'yes'; rollback prepared 'no'; update ledger set note = 'later' where id = 1";

#[test]
fn a_prepared_transaction_is_settled_after_both_restart() {
    let trial = Trial::started(SETUP);
    prepare_two(&trial);
    trial.carry();
    assert_eq!(trial.target.sql(PREPARED), "2");
    assert_eq!(
        trial
            .ferry
            .txn_map()
            .iter()
            .map(|entry| entry["state"].clone())
            .collect::<Vec<_>>(),
        ["prepared"; 2]
    );
    trial.target_cluster.restart().unwrap();
    trial.source.sql(SETTLE_TWO);
    trial.carry();
    trial.carry();
    assert!(trial.target.sql(PREPARED) == "0");
    assert!(trial.ferry.txn_map().is_empty());
}

/// In an outage the log takes over, and more is confirmed to the source than the target holds.
#[test]
#[ignore = "long"]
fn a_prepared_transaction_survives_an_outage_and_then_a_lost_state_folder() {
    let (trial, mut runner) = following();
    let tick = || {
        trial.source.sql(
            "insert into ticks select count(*) from ticks returning pg_current_wal_insert_lsn()",
        )
    };
    trial.target_cluster.crash().unwrap();
    let in_outage = tick();
    prepare_two(&trial);
    tick();
    trial.source.wait_until(
        "the log takes over",
        &format!("select bool_and(confirmed_flush_lsn > '{in_outage}') from pg_replication_slots"),
    );
    trial.target_cluster.restart().unwrap();
    trial.settle(&mut runner);
    runner.terminate().succeeded();

    std::fs::remove_dir_all(&trial.ferry.state).unwrap();
    trial.source.sql(SETTLE_TWO);
    trial.carry();
    assert_eq!(trial.target.sql(PREPARED), "0");
}

#[test]
fn a_target_that_cannot_prepare_loads_at_the_commit() {
    let version = Version::of_this_test();
    let trial = Trial::between(
        Cluster::lease(version),
        Cluster::private(version, &[("max_prepared_transactions", "0")]),
        SETUP,
    );
    trial.carry();
    prepare_two(&trial);
    for work in [
        "insert into ticks values (1)",
        "insert into ticks values (2)",
        SETTLE_TWO,
    ] {
        trial.source.sql(work);
        trial.carry();
    }
}

#[test]
fn a_prepared_alter_that_was_rolled_back_leaves_nothing() {
    let trial = Trial::started(SETUP);
    trial.source.sql(&format!(
        "begin; alter table ledger add x date; {}; prepare transaction 'p'; rollback prepared 'p';
         alter table ledger add x int default 3; {}",
        fill(1, 5000),
        fill(1, 10)
    ));
    trial.carry();
    assert_eq!(trial.target.sql(PREPARED), "0");
}

#[test]
fn a_lock_that_exists_only_on_the_target_hangs_nothing() {
    let trial = Trial::started(SETUP);
    trial.target.sql(
        "create table gate (n int);
         insert into gate values (0);
         create function bump() returns trigger language plpgsql
           as 'begin update public.gate set n = n + 1; return null; end';
         create trigger bump after insert on ledger for each row when (new.id = 1)
           execute function bump();
         create trigger bump after insert on ticks for each row when (new.id = 77)
           execute function bump();
         alter table ledger enable always trigger bump;
         alter table ticks enable always trigger bump",
    );
    let mut runner = follow(&trial);
    let (mut session, txn) = begin(&trial, LARGE);
    target_txn(&trial.ferry, txn);
    trial.arrives(&mut runner, "select xmax::text <> '0' from gate");
    trial.source.sql("insert into ticks values (77)");
    trial.arrives(&mut runner, "select count(*) = 1 from ticks where id = 77");
    session.sql("commit");
    trial.arrives(&mut runner, "select count(*) = 15001 from ledger");
}

#[test]
fn a_dump_holds_each_open_commit_and_abort() {
    let trial = Trial::new(SETUP);
    let Trial { source, ferry, .. } = &trial;
    ferry.succeeds("dump", &[]);
    let single: u64 = source
        .sql("insert into ticks values (-1) returning pg_current_xact_id()")
        .parse()
        .unwrap();
    let (mut session, several) = begin(
        &trial,
        "insert into crm.people values (1); update ledger set note = 'x'",
    );
    session.sql("commit");
    let (mut session, aborted) = begin(&trial, &fill(1, 5000));
    ferry.succeeds("dump", &[]);
    ferry.succeeds("load", &[]);
    session.sql("rollback; insert into ticks values (-2)");
    ferry.succeeds("dump", &[]);

    let events = ferry.events(&[]);
    let of = |txn: u64| events.iter().filter(move |event| event["txn"] == txn);
    for (txn, end) in [
        (single, "COMMIT_TXN"),
        (several, "COMMIT_TXN"),
        (aborted, "ABORT_TXN"),
    ] {
        assert_eq!(
            [
                &of(txn).next().unwrap()["type"],
                &of(txn).next_back().unwrap()["type"]
            ],
            ["OPEN_TXN", end]
        );
    }
    let mut objects: Vec<String> =
        serde_json::from_value(of(several).next_back().unwrap()["objects"].clone()).unwrap();
    objects.sort();
    assert_eq!(objects, ["crm.people", "public.ledger"]);
    for _ in 0..2 {
        ferry.succeeds("load", &[]);
        trial.assert_equal();
    }
}

#[test]
fn each_policy_has_a_map_of_its_own() {
    let trial = Trial::new(SETUP);
    let [one, two] = [("one", "public.*"), ("two", "crm.people")].map(|(name, policy)| {
        trial
            .ferry
            .with_flags(&["--policy", policy])
            .with(|ferry| ferry.name = name.into())
    });
    one.catch_up();
    assert!(
        trial
            .target
            .holds("select to_regclass('crm.people') is null"),
        "a table outside the policy was copied"
    );
    two.catch_up();
    trial.source.sql(
        "begin;
         insert into ticks values (1);
         insert into crm.people values (1);
         prepare transaction 'both'",
    );
    for ferry in [&one, &two] {
        ferry.catch_up();
        assert_eq!(
            ferry
                .txn_map()
                .iter()
                .map(|entry| entry["policy"].clone())
                .collect::<Vec<_>>(),
            ferry.flags[1..]
        );
    }
    trial.source.sql("commit prepared 'both'");
    one.catch_up();
    assert_eq!(one.txn_map().len(), 0);
    assert_eq!(two.txn_map().len(), 1);
    two.catch_up();
    trial.assert_equal();

    one.succeeds("drop", &["--yes"]);
    trial
        .source
        .sql("alter table crm.people add name text; insert into crm.people values (2, 'two')");
    two.catch_up();
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_second_runner_is_refused() {
    let (trial, mut runner) = following();
    let rival = trial
        .ferry
        .with(|ferry| ferry.state = ferry.folder().join("rival"))
        .call("run", &[]);
    rival.names("another txferry").exits_with(1);
    trial.source.sql("insert into ticks values (2)");
    trial.settle(&mut runner);
    runner.terminate().succeeded();
}
