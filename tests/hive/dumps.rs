//! Dumps: in S3, damaged, merged, compacted and pruned.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use txferry_test_support::S3Server;

use crate::kit::{FIRST, HIVE4, SECOND};
use crate::trial::{LEDGER, Trial, take_turn};

/// The folders of the increments that have not been pruned.
fn increments(place: &str) -> Vec<PathBuf> {
    let mut all: Vec<_> = fs::read_dir(place)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|it| it.is_dir())
        .collect();
    all.sort();
    all
}

#[test]
fn a_dump_travels_through_s3_without_the_sources_files() {
    let _turn = take_turn();
    let mut trial = Trial::new(LEDGER);
    trial.ferry.place = S3Server::shared().bucket("hive-dumps") + "/ledger";
    trial.ferry.succeeds("dump", &[]);
    trial.source.sql("INSERT INTO ledger VALUES (1)");
    trial.ferry.succeeds("dump", &[]);
    let folder = trial.source.folder();
    let away = folder.with_extension("away");
    fs::rename(&folder, &away).unwrap();
    trial.ferry.succeeds("load", &[]);
    fs::rename(&away, &folder).unwrap();
    trial.assert_settled();
}

#[test]
fn a_dump_is_checked_first_and_can_be_compacted_and_pruned() {
    let _turn = take_turn();
    let behind = Trial::new(&format!(
        "{LEDGER}; CREATE TABLE old (id INT) PARTITIONED BY (k INT)"
    ));
    let Trial { source, ferry, .. } = &behind;
    behind.dump_and_load();
    source.sql(
        "CREATE TABLE brief AS SELECT 'never loaded' AS word; \
         ALTER TABLE old ADD PARTITION (k = 1) PARTITION (k = 2)",
    );
    let (mut session, _) = source.begin("INSERT INTO ledger VALUES (1)");
    ferry.succeeds("dump", &[]);
    session.sql("COMMIT");
    source.sql(
        "DROP TABLE brief; ALTER TABLE old RENAME TO new; ALTER TABLE new DROP PARTITION (k = 1)",
    );
    ferry.succeeds("dump", &[]);

    let before = SECOND.latest_event();
    let file = increments(&ferry.place)[2].join("1");
    let sound = fs::read(&file).unwrap();
    let mut damaged = sound.clone();
    *damaged.last_mut().unwrap() ^= 0xff;
    fs::write(&file, damaged).unwrap();
    assert_eq!(ferry.call("load", &[]).names("damaged").code, Some(1));
    assert_eq!(SECOND.latest_event(), before);
    fs::write(&file, sound).unwrap();

    ferry.succeeds("dump", &["--compact"]);
    let [only] = &increments(&ferry.place)[..] else {
        panic!("the compaction left other increments")
    };
    let holds_brief =
        |file: &Path| String::from_utf8_lossy(&fs::read(file).unwrap()).contains("never loaded");
    assert!(
        !fs::read_dir(only)
            .unwrap()
            .any(|file| holds_brief(&file.unwrap().path()))
    );
    let mut fresh = Trial::of(source, &HIVE4, "*");
    fresh.ferry.place.clone_from(&ferry.place);
    for trial in [&behind, &fresh] {
        trial.ferry.succeeds("load", &[]);
        trial.assert_settled();
    }

    source.sql("INSERT INTO ledger VALUES (2)");
    ferry.succeeds("dump", &[]);
    ferry.succeeds("load", &["--prune"]);
    assert_eq!(increments(&ferry.place).len(), 1);
    source.sql("DELETE FROM ledger WHERE id = 0");
    behind.dump_and_load();
    behind.assert_settled();
}

#[test]
fn a_dump_of_format_2_is_read() {
    let _turn = take_turn();
    let mut trial = Trial::to_disk("");
    trial.ferry.place = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hive/dump-2").into();
    trial.target.name = "sample_2".into();
    trial.ferry.succeeds("load", &[]);
    assert_eq!(trial.target.rows("linked"), ["1"]);
    let secret = trial.target.folder_of("lake").join("mon/000000_0");
    assert_eq!(secret.metadata().unwrap().mode() & 0o777, 0o600);
    let grant = "SELECT TBL_PRIV FROM TBL_PRIVS WHERE PRINCIPAL_NAME = 'sample_reader'";
    assert_eq!(FIRST.metastore(grant), ["SELECT"]);
    let highest = "SELECT LONG_HIGH_VALUE FROM PART_COL_STATS WHERE DB_NAME = 'sample_2'";
    assert_eq!(FIRST.numbers(highest), [7]);
}

#[test]
fn a_dump_of_format_1_is_read() {
    let _turn = take_turn();
    let mut trial = Trial::between(&FIRST, &SECOND, "");
    trial.ferry.place = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hive/dump-1").into();
    trial.target.name = "sample".into();
    trial.ferry.succeeds("load", &[]);
    assert_eq!(trial.target.rows("daily"), ["1\tmon", "2\ttue"]);
    assert!(
        trial
            .ferry
            .events(&[])
            .iter()
            .any(|event| event["objects"][1] == "sample.daily/day=tue")
    );
}
