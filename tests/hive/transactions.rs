//! Open, commit and abort, as both metastores see them.

use std::time::Duration;

use txferry_test_support::{Background, Dice, wait_for};

use crate::kit::{FIRST, HIVE4, SECOND, Warehouse};
use crate::trial::{Database, LEDGER, Trial, take_turn};

#[test]
fn an_open_transaction_is_mapped_and_unseen_until_it_commits_aborts_or_times_out() {
    let _turn = take_turn();
    let trial = Trial::new(LEDGER).started();
    let Trial { source, target, .. } = &trial;
    let _runner = trial.ferry.follow();
    let work = ["(1); DELETE FROM ledger WHERE id = 0", "(-1)", "(-2)"];
    let [(mut kept, first), (mut undone, second), (_forgotten, third)] =
        work.map(|values| source.begin(&format!("INSERT INTO ledger VALUES {values}")));
    let on_target = [first, second, third].map(|txn| trial.target_txn(txn));
    source.sql("INSERT INTO ledger VALUES (2)");
    wait_for("an auto-commit write overtakes the open ones", || {
        target.rows("ledger") != ["0"]
    });
    assert_eq!(target.rows("ledger"), ["0", "2"]);
    kept.sql("COMMIT");
    undone.sql("ROLLBACK");
    wait_for("two entries are removed", || {
        trial.mapped_txns() == [(third, on_target[2])]
    });
    assert_eq!(target.rows("ledger"), ["1", "2"]);
    // The source logs nothing for this abort.
    source.warehouse.metastore(&format!(
        "UPDATE TXNS SET TXN_LAST_HEARTBEAT = 0 WHERE TXN_ID = {third}"
    ));
    source.sql("!run timeouts");
    wait_for("the silent abort is carried", || {
        trial.mapped_txns().is_empty()
    });
    assert_eq!(
        on_target.map(|txn| target.warehouse.has_aborted(txn)),
        [false, true, true]
    );
    // The target now forgets its aborts, so a file of theirs would show.
    target.sql("!run initiator");
    trial.assert_settled();
}

#[test]
fn a_map_entry_outlives_its_load_and_nothing_loaded_twice_has_any_effect() {
    let _turn = take_turn();
    let trial = Trial::between(&FIRST, &HIVE4, LEDGER);
    let target = trial.target.warehouse;
    let before = target.open_txns();
    trial.dump_and_load();
    let [(mut kept, first), (mut undone, second)] = [1, -1].map(|id| {
        trial
            .source
            .begin(&format!("INSERT INTO ledger VALUES ({id})"))
    });
    trial.dump_and_load();
    let early = trial.ferry.with(|early| early.place += ".early");
    assert!(
        std::process::Command::new("cp")
            .args(["-r", &trial.ferry.place, &early.place])
            .status()
            .unwrap()
            .success()
    );
    let entries = [first, second].map(|txn| (txn, trial.target_txn(txn)));
    // The checkpoint is put back later, as if a load had died just before it saved its own. Every
    // open, commit and abort then comes again.
    let checkpoint = format!(
        "FROM DATABASE_PARAMS WHERE DB_ID = (SELECT DB_ID FROM DBS WHERE NAME = 'txferry_{}')",
        trial.ferry.name
    );
    let stored = target
        .metastore(&format!(
            "SELECT PARAM_VALUE {checkpoint} AND PARAM_KEY = 'txferry.state.0'"
        ))
        .remove(0);
    trial.ferry.succeeds("load", &[]);
    assert_eq!(trial.mapped_txns(), entries);
    assert_eq!(trial.target.rows("ledger"), ["0"]);
    kept.sql("COMMIT");
    undone.sql("ROLLBACK");
    trial
        .source
        .sql("START TRANSACTION; SELECT * FROM ledger; ROLLBACK; INSERT INTO ledger VALUES (2)");
    trial.dump_and_load();
    let allocated = || {
        target.numbers(&format!(
            "SELECT T2W_TXNID FROM TXN_TO_WRITE_ID WHERE T2W_DATABASE = '{}'",
            trial.target.name
        ))
    };
    let once = allocated();
    target.sql(&format!(
        "ALTER DATABASE txferry_{} SET DBPROPERTIES ('txferry.state.0' = '{stored}')",
        trial.ferry.name
    ));
    trial.ferry.succeeds("load", &[]).names("loaded 1 of");
    early.succeeds("load", &[]).names("loaded 0 of");
    assert_eq!(allocated(), once);
    assert_eq!(target.open_txns(), before);
    assert_eq!(
        entries.map(|(_, txn)| target.has_aborted(txn)),
        [false, true]
    );
    trial.assert_settled();
}

#[test]
#[ignore = "long"]
fn hive_4_keeps_the_open_writes_of_a_table_that_has_had_no_commit_there() {
    let _turn = take_turn();
    let trial = Trial::between(&FIRST, &HIVE4, LEDGER).started();
    let begin = |id: i32| {
        trial
            .source
            .begin(&format!("INSERT INTO ledger VALUES ({id})"))
    };
    let [first, second] = [1, 2].map(begin);
    trial.ferry.catch_up();
    let third = begin(3);
    trial.ferry.catch_up();
    let writers = trial.target.warehouse.numbers(&format!(
        "SELECT T2W_TXNID FROM TXN_TO_WRITE_ID WHERE T2W_DATABASE = '{}' ORDER BY T2W_WRITEID",
        trial.target.name
    ));
    assert_eq!(
        writers,
        [first.1, second.1, third.1].map(|txn| trial.target_txn(txn))
    );
    // With the first aborted, Hive's list no longer tells that the second was.
    for txn in &writers[..2] {
        trial.target.sql(&format!("ABORT TRANSACTIONS {txn}"));
    }
    let [mut first, mut second, mut third] = [first.0, second.0, third.0];
    second.sql("COMMIT");
    trial.ferry.catch_up();
    assert_eq!(trial.target.rows("ledger"), ["0", "2"]);
    first.sql("ROLLBACK");
    third.sql("COMMIT");
    trial.ferry.catch_up();
    assert_eq!(trial.target.rows("ledger"), ["0", "2", "3"]);
    assert!(trial.ferry.txn_map().is_empty());
}

#[test]
#[ignore = "long"]
fn each_policy_has_a_map_of_its_own() {
    let _turn = take_turn();
    let whole = Trial::new(LEDGER);
    let other = Database::create(&FIRST, "");
    other.sql("CREATE TABLE people (id INT) ${acid}; CREATE TABLE people_secret (id INT)");
    let single = Trial::of(&other, &SECOND, "people");
    let both = whole.ferry.with_flags(&["--policy", &single.policy]);
    both.catch_up();
    let (mut session, txn) = whole.source.begin(&format!(
        "INSERT INTO ledger VALUES (1); INSERT INTO {}.people VALUES (1)",
        other.name
    ));
    both.catch_up();
    let [for_whole, for_single] = [&whole, &single].map(|trial| match trial.mapped_txns()[..] {
        [(source, target)] if source == txn => target,
        ref entries => panic!("the map of {} holds {entries:?}", trial.policy),
    });
    assert_ne!(for_whole, for_single);
    assert_eq!(both.txn_map().len(), 2);
    session.sql("COMMIT");
    both.catch_up();
    whole.assert_settled();
    assert_eq!(single.target.sql("SHOW TABLES"), ["people"]);
    assert_eq!(single.target.rows("people"), ["1"]);
    assert_eq!(single.mapped_txns(), []);
}

#[test]
fn a_write_whose_target_transaction_is_gone_is_loaded_all_the_same() {
    let _turn = take_turn();
    let source = Database::create(&FIRST, "");
    source.sql(
        "CREATE TABLE daily (id INT) PARTITIONED BY (day INT) ${acid}; \
        INSERT INTO daily PARTITION (day = 1) VALUES (1)",
    );
    let [run, load] = [&*SECOND, &*HIVE4].map(|to: &'static Warehouse| Trial::of(&source, to, "*"));
    let carry = || {
        run.ferry.catch_up();
        load.dump_and_load();
    };
    carry();
    let (mut session, txn) = source.begin("INSERT INTO daily PARTITION (day = 2) VALUES (2)");
    carry();
    for trial in [&run, &load] {
        trial
            .target
            .sql(&format!("ABORT TRANSACTIONS {}", trial.target_txn(txn)));
    }
    session.sql("COMMIT");
    carry();
    for trial in [&run, &load] {
        assert_eq!(trial.target.rows("daily"), ["1\t1", "2\t2"]);
        assert!(trial.ferry.txn_map().is_empty());
    }
}

#[test]
fn a_bootstrap_neither_waits_for_nor_aborts_anyone() {
    let _turn = take_turn();
    let trial = Trial::new(&format!(
        "{LEDGER}; START TRANSACTION; INSERT INTO ledger VALUES (-1); ROLLBACK"
    ));
    let [(mut kept, first), (mut undone, second)] = [1, -2].map(|id| {
        trial
            .source
            .begin(&format!("INSERT INTO ledger VALUES ({id})"))
    });
    trial.source.sql("INSERT INTO ledger VALUES (2)");
    trial.ferry.catch_up();
    assert!(FIRST.open_txns().ends_with(&[first, second]));
    assert_eq!(trial.target.rows("ledger"), ["0", "2"]);
    kept.sql("COMMIT");
    undone.sql("ROLLBACK");
    trial.ferry.catch_up();
    trial.target.sql("!run initiator");
    trial.assert_settled();
}

#[test]
#[ignore = "long"]
fn the_target_is_asked_to_compact_and_the_sources_compactions_still_fit() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE TABLE ledger (id INT) ${acid}; INSERT OVERWRITE TABLE ledger VALUES (0)",
    )
    .started();
    let folder = trial.source.folder().join("ledger");
    // Loading a file is much quicker than a query, and takes a write id as well.
    trial
        .source
        .sql("CREATE TABLE one STORED AS ORC AS SELECT 1 AS id");
    let load = format!(
        "LOAD DATA LOCAL INPATH '{}' INTO TABLE ledger; ",
        folder.with_file_name("one/000000_0").display()
    );
    trial.source.sql(&load.repeat(11));
    trial.ferry.catch_up();
    let queued = format!(
        "SELECT CQ_TABLE FROM COMPACTION_QUEUE WHERE CQ_DATABASE = '{}'",
        trial.target.name
    );
    assert_eq!(SECOND.metastore(&queued), ["ledger"]);
    trial.target.compact("ledger", "major");
    trial.source.sql("INSERT INTO ledger VALUES (2)");
    trial.source.compact("ledger", "major");
    trial.ferry.catch_up();
    trial.assert_settled();
}

#[test]
fn books_balance_and_names_swap_whenever_txferry_is_killed() {
    let _turn = take_turn();
    let tables = "CREATE TABLE debits (id INT) PARTITIONED BY (k INT) ${acid}; \
        CREATE TABLE a (x INT); CREATE TABLE b (y INT)";
    let trial = Trial::new(&format!("{LEDGER}; {tables}")).started();
    let before = SECOND.open_txns();
    for (n, end) in [(1, "COMMIT"), (2, "ROLLBACK"), (3, "COMMIT")] {
        let debit = format!("INSERT INTO debits PARTITION (k = {n}) VALUES (-{n})");
        trial.source.sql(&format!(
            "START TRANSACTION; INSERT INTO ledger VALUES ({n}); {debit}; {end}"
        ));
    }
    trial
        .source
        .sql("ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b");
    // Each run is killed after a few more calls than the last had made.
    let mut dice = Dice(4);
    let mut calls = 12;
    loop {
        let mut runner = Background::start(
            &mut trial
                .ferry
                .command("run", &["--until-caught-up", "--log-level", "debug"]),
        );
        while runner.is_running() && runner.text().matches(" took ").count() < calls {
            std::thread::sleep(Duration::from_millis(1));
        }
        if !runner.is_running() {
            runner.wait().succeeded();
            break;
        }
        drop(runner);
        let rows = trial
            .target
            .sql("SELECT id FROM ledger; SELECT id FROM debits");
        let ids: Vec<i32> = rows.iter().map(|id| id.parse().unwrap()).collect();
        assert!(
            ids.iter().sum::<i32>() == 0 && !ids.contains(&2),
            "after a kill the target shows {ids:?}"
        );
        calls += 1 + dice.below(2);
    }
    trial.assert_settled();
    assert_eq!(SECOND.open_txns(), before);
}
