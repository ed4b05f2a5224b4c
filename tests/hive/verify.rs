//! `verify` where the two ends have compacted differently.

use std::fs;

use crate::kit::{FIRST, HIVE4, SECOND};
use crate::trial::{Trial, take_turn};

#[test]
#[ignore = "long"]
fn rows_are_compared_after_a_compaction() {
    let _turn = take_turn();
    let trial = Trial::to_disk(
        "CREATE TABLE t (id INT, at TIMESTAMP, price DECIMAL(9, 2), tags MAP<STRING, ARRAY<DATE>>) STORED AS ORC;
         INSERT INTO t SELECT 1, '9999-12-31 23:59:59.123456789', 1.5, map('a', array(date '2024-02-29'));
         INSERT INTO t (id) VALUES (2), (3); ALTER TABLE t SET TBLPROPERTIES ('transactional' = 'true');
         ALTER TABLE t ADD COLUMNS (note STRING); UPDATE t SET note = 'new' WHERE id = 3",
    )
    .started();
    trial.target.compact("t", "major");
    trial.ferry.succeeds("verify", &[]);

    let base = trial
        .target
        .folder_of("t")
        .join("base_10000001/bucket_00000");
    let sound = fs::read(&base).unwrap();
    fs::write(&base, &sound[sound.len() / 2..]).unwrap();
    trial
        .ferry
        .call("verify", &[])
        .exits_with(1)
        .names("not compared");
    fs::remove_file(&base).unwrap();
    trial
        .ferry
        .call("verify", &[])
        .exits_with(1)
        .names("3 on the source, 0 on the target");
    trial
        .ferry
        .succeeds("resync", &[&format!("{}.t", trial.source.name)]);
    trial.assert_settled();
}

#[test]
#[ignore = "long"]
fn each_kind_of_compaction_at_either_end_compares_equal() {
    let _turn = take_turn();
    let setup = "CREATE TABLE t (id INT) CLUSTERED BY (id) INTO 2 BUCKETS ${acid};
        INSERT INTO t VALUES (1), (2), (3); INSERT INTO t VALUES (4); DELETE FROM t WHERE id = 2;
        INSERT OVERWRITE DIRECTORY '${dir}/loaded' STORED AS ORC SELECT 5; CREATE TABLE loaded (id INT) ${acid};
        LOAD DATA INPATH '${dir}/loaded/000000_0' INTO TABLE loaded; INSERT INTO loaded VALUES (6)";
    for to in [&*SECOND, &*HIVE4] {
        let trial = Trial::between(&FIRST, to, setup).started();
        trial.target.compact("t", "minor");
        trial.ferry.succeeds("verify", &[]);
        trial.source.compact("t", "major");
        trial.source.compact("loaded", "major");
        trial.ferry.succeeds("verify", &[]);
        trial
            .source
            .sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (9)");
        trial.ferry.call("verify", &[]).exits_with(1);
    }
}
