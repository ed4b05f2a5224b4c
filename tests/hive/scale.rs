//! Many partitions and long backlogs, in few calls and little memory.

use crate::kit::FIRST;
use crate::trial::{Trial, take_turn};

const MAX_MEGABYTES: u64 = 512;

#[test]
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

/// Derby takes minutes over the 10,000 partitions of `TEST_HIVE=all`, so by default there are
/// 1,000.
#[test]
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
