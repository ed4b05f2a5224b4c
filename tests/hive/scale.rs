//! Many partitions and long backlogs, in few calls and little memory.

use txferry_test_support::{Background, wait_for};

use crate::kit::{FIRST, SECOND};
use crate::trial::{Trial, take_turn};

const MAX_MEGABYTES: u64 = 512;

#[test]
#[ignore = "long"]
fn a_long_backlog_is_read_in_pages() {
    let _turn = take_turn();
    let trial = Trial::new("CREATE TABLE t (id INT)").started();
    FIRST.sql(&include_str!("../hivekit/workloads/backlog.hql").replace("${count}", "100000"));
    let (megabytes, calls) = trial.ferry.watch_catching_up();
    FIRST.metastore("DELETE FROM NOTIFICATION_LOG");
    assert!(
        megabytes < MAX_MEGABYTES && calls.matches("get_next_notification").count() >= 100,
        "{megabytes} MB"
    );
    assert!(calls.matches("target ").count() < 30, "{calls}");
    assert!(trial.ferry.status()["events_read"].as_u64().unwrap() >= 100_000);
    trial.assert_settled();
}

/// The NameNode's own count of the listings that it has served.
fn listings() -> usize {
    let log = std::fs::read_to_string(SECOND.folder.join("hive.log")).unwrap();
    log.matches("cmd=listStatus").count()
}

#[test]
#[ignore = "long"]
fn a_write_costs_the_listings_of_its_partitions_alone() {
    let _turn = take_turn();
    let count = if std::env::var("TEST_HIVE").is_ok() {
        2000
    } else {
        200
    };
    let trial = Trial::to_disk("CREATE TABLE t (id INT) PARTITIONED BY (k INT) ${acid}");
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    for first in (0..count).step_by(200) {
        let partitions =
            String::from_iter((first..first + 200).map(|k| format!(" PARTITION (k = {k})")));
        source.sql(&format!("ALTER TABLE t ADD{partitions}"));
    }
    let runner = Background::start(&mut ferry.command("run", &[]));
    wait_for("it follows", || runner.text().contains("caught up"));
    let rows = |db: &crate::trial::Database| db.rows("t WHERE k < 4");
    for work in [
        "INSERT INTO t PARTITION (k = 1) VALUES (1)",
        "SET hive.stats.autogather=false; INSERT INTO t PARTITION (k) VALUES (2, 2), (3, 3)",
        "SET hive.stats.autogather=false; UPDATE t SET id = id + 10 WHERE k < 3",
        "DELETE FROM t WHERE id = 3 AND k < 4",
    ] {
        let (mut session, txn) = source.begin(work);
        trial.target_txn(txn);
        let before = listings();
        session.sql("COMMIT");
        wait_for("it has committed", || trial.mapped_txns().is_empty());
        let cost = listings() - before;
        eprintln!("{cost} listings for {work}");
        assert!((1..50).contains(&cost), "{cost} listings for {work}");
        assert_eq!(rows(target), rows(source));
    }

    // A streaming writer names no partition in any event, and no statement in its folders.
    let (mut session, _) = source.begin("INSERT INTO t PARTITION (k = 1) VALUES (4)");
    let folder = source.location("t");
    source.sql(&format!(
        "dfs -mv {folder}/k=1/delta_0000005_0000005_0000 {folder}/k=1/delta_0000005_0000005;
         dfs -cp {folder}/k=1/delta_0000005_0000005 {folder}/k=0"
    ));
    session.sql("COMMIT");
    wait_for("both partitions have arrived", || {
        rows(target) == rows(source)
    });
    assert!(rows(target).contains(&"4\t0".to_owned()));
}

#[test]
#[ignore = "long"]
fn a_bootstrap_goes_a_table_at_a_time_through_kills_renames_and_the_cleaner() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE TABLE b_big (line STRING); CREATE TABLE c_big (line STRING);
         CREATE TABLE d (id INT) ${acid}; INSERT INTO d VALUES (1); INSERT INTO d VALUES (2);
         CREATE TABLE e AS SELECT 1 AS id; CREATE TABLE y (id INT) PARTITIONED BY (k INT);
         INSERT INTO y PARTITION (k = 1) VALUES (1); CREATE TABLE z (id INT) ${acid};
         CREATE MATERIALIZED VIEW a_view DISABLE REWRITE AS SELECT id FROM z",
    );
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    for table in ["b_big", "c_big"] {
        for number in 0..2000 {
            std::fs::write(source.folder().join(table).join(number.to_string()), "").unwrap();
        }
    }
    // The bandwidth holds the third step in this file, which comes before the deltas of `d`.
    source.sql("CREATE TABLE cc_slow (line STRING)");
    std::fs::write(
        source.folder_of("cc_slow").join("0"),
        "slow\n".repeat(40_000),
    )
    .unwrap();
    let slowly = ["--max-bandwidth", "10kB", "--copy-threads", "1"];
    let has = |table: &str| {
        let query = format!(
            "SELECT 1 FROM TBLS t JOIN DBS d ON d.DB_ID = t.DB_ID WHERE NAME = '{}' AND TBL_NAME = '{table}'",
            target.name
        );
        !SECOND.metastore(&query).is_empty()
    };
    let first = Background::start(&mut ferry.command("run", &[]));
    wait_for("the first step has begun", || has("b_big"));
    drop(first);
    assert!(!has("z"));
    source.sql("ALTER TABLE y RENAME TO a_early; ALTER TABLE b_big RENAME TO x_late; INSERT INTO z VALUES (1)");
    let mut second = Background::start(&mut ferry.command("run", &slowly));
    for _ in 0..3 {
        if !has("d") {
            std::thread::sleep(std::time::Duration::from_secs(20));
        }
    }
    wait_for("the step of `d` has begun", || has("d"));
    source.compact("d", "major");
    while !second.text().contains("caught up") {
        assert!(second.is_running(), "{}", second.text());
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    ferry.succeeds("verify", &[]);
    assert_eq!(target.rows("d"), ["1", "2"]);
    assert_eq!(target.rows("a_early"), ["1\t1"]);
}

/// Derby takes minutes over the 10,000 partitions of `TEST_HIVE=all`, so by default there are
/// 1,000.
#[test]
#[ignore = "long"]
fn many_partitions_are_bootstrapped_in_batches() {
    let _turn = take_turn();
    let count = if std::env::var("TEST_HIVE").is_ok() {
        10_000
    } else {
        1000
    };
    let trial = Trial::between(
        &FIRST,
        &crate::kit::HIVE4,
        "CREATE TABLE t (id INT) PARTITIONED BY (k INT)",
    );
    for k in 0..count {
        let folder = trial.source.folder().join(format!("t/k={k}"));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("0"), "1\n").unwrap();
    }
    for first in (0..count).step_by(500) {
        let partitions: String = (first..first + 500)
            .map(|k| format!(" PARTITION (k = {k})"))
            .collect();
        trial.source.sql(&format!("ALTER TABLE t ADD{partitions}"));
    }
    let (megabytes, calls) = trial.ferry.watch_catching_up();
    assert!(
        megabytes < MAX_MEGABYTES && calls.matches(" took ").count() < 60 + count / 100,
        "{megabytes} MB\n{calls}"
    );
    assert_eq!(trial.target.sql("SHOW PARTITIONS t").len(), count);
    assert_eq!(
        trial
            .target
            .sql(&format!("SELECT * FROM t WHERE k = {}", count - 1))
            .len(),
        1
    );
}
