//! Files: in S3 and HDFS, under a name service, throttled, resumed, and through DistCp.

use std::fs;
use std::os::unix::fs::MetadataExt;

use txferry_test_support::{Background, S3Server, free_port, wait_for};

use crate::kit::{FIRST, HIVE4, HIVEKIT, SECOND};
use crate::trial::{Database, LEDGER, Trial, take_turn};

#[test]
fn a_warehouse_in_s3_is_a_target_and_then_a_source() {
    let _turn = take_turn();
    let plain = "CREATE TABLE plain (word STRING) PARTITIONED BY (k STRING); \
        INSERT INTO plain PARTITION (k = 'a/b c') VALUES ('old')";
    let trial = Trial::new(&format!("{LEDGER}; {plain}"));
    let bucket = S3Server::shared()
        .bucket("warehouse")
        .replace("s3:", "s3a:");
    SECOND.sql(&format!(
        "CREATE DATABASE {} LOCATION '{bucket}/copy.db'",
        trial.target.name
    ));
    trial.ferry.catch_up();
    trial.source.sql(
        "INSERT INTO ledger VALUES (1); \
        INSERT OVERWRITE TABLE plain PARTITION (k = 'a/b c') VALUES ('new')",
    );
    trial.ferry.catch_up();
    trial.assert_settled();
    assert!(
        trial
            .target
            .sql("DESCRIBE FORMATTED ledger")
            .concat()
            .contains(&bucket)
    );
    Trial::of(&trial.target, &HIVE4, "*")
        .started()
        .assert_settled();
}

#[test]
fn hdfs_is_found_through_a_name_service_whose_first_name_node_is_down() {
    let _turn = take_turn();
    let mut trial = Trial::between(&SECOND, &FIRST, "CREATE TABLE t AS SELECT 1 AS id");
    let folder = format!("/warehouse/{}.db/t", trial.source.name);
    SECOND.metastore(&format!(
        "UPDATE SDS SET LOCATION = 'hdfs://pair{folder}' WHERE LOCATION = '{}{folder}'",
        SECOND.files
    ));
    let settings = [
        ("dfs.nameservices", "pair".to_owned()),
        ("dfs.ha.namenodes.pair", "a,b".to_owned()),
        (
            "dfs.namenode.rpc-address.pair.a",
            format!("127.0.0.1:{}", free_port().unwrap()),
        ),
        (
            "dfs.namenode.rpc-address.pair.b",
            SECOND.files.replace("hdfs://", ""),
        ),
    ];
    let properties = settings.map(|(name, value)| {
        format!("<property><name>{name}</name><value>{value}</value></property>")
    });
    let site = trial.ferry.folder().to_owned();
    fs::write(
        site.join("hdfs-site.xml"),
        format!("<configuration>{}</configuration>", properties.concat()),
    )
    .unwrap();
    trial
        .ferry
        .environment
        .push(("HADOOP_CONF_DIR".into(), site.display().to_string()));
    trial.ferry.catch_up();
    assert_eq!(trial.target.rows("t"), ["1"]);
}

/// Writes files into a folder of a database, each with so many lines.
fn write_files(source: &Database, folder: &str, files: &[(&str, usize)]) {
    for (name, lines) in files {
        let path = source.folder().join(folder).join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "1234567\n".repeat(*lines)).unwrap();
    }
}

#[test]
#[ignore = "long"]
fn a_throttled_copy_that_is_killed_leaves_no_half_file_and_resumes() {
    let _turn = take_turn();
    let trial = Trial::between(&FIRST, &HIVE4, "CREATE TABLE t (id INT)");
    write_files(&trial.source, "t", &[("a", 1), ("b", 1 << 20)]);
    let folder = HIVE4
        .folder
        .join(format!("external/{}.db/t", trial.target.name));
    let count_files = || fs::read_dir(&folder).unwrap().count();
    // At this rate the second file would take hours.
    let runner = Background::start(&mut trial.ferry.command("run", &["--max-bandwidth", "1kB"]));
    wait_for("one file has arrived and the other is on its way", || {
        folder.join("a").exists() && count_files() == 2
    });
    drop(runner);
    assert!(!folder.join("b").exists());
    assert_eq!(
        trial
            .ferry
            .call("status", &["--max-lag", "1h"])
            .names("first copy")
            .code,
        Some(1)
    );
    let first = folder.join("a").metadata().unwrap().ino();
    trial.ferry.catch_up();
    assert_eq!(folder.join("a").metadata().unwrap().ino(), first);
    assert_eq!(count_files(), 2);
    trial.ferry.succeeds("verify", &[]);
}

#[test]
#[ignore = "long"]
fn distcp_copies_what_is_large_and_nothing_is_committed_when_it_fails() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE TABLE ledger (id INT) ${acid}; CREATE TABLE t (id INT) PARTITIONED BY (k STRING)",
    )
    .started();
    trial.source.sql("INSERT INTO ledger VALUES (1)");
    let failed = trial
        .ferry
        .call("run", &["--distcp-above", "0", "--distcp-command", "false"])
        .names("tried 3 times");
    assert_eq!(failed.code, Some(1));
    assert_eq!(trial.target.rows("ledger"), [""; 0]);

    trial
        .source
        .sql("ALTER TABLE t ADD PARTITION (k = 'a $(b) `c`') PARTITION (k = 'd/e')");
    write_files(
        &trial.source,
        "t",
        &[
            ("k=a $(b) `c`/0", 300),
            ("k=a $(b) `c`/1", 1),
            ("k=d%2Fe/0", 1),
            ("k=d%2Fe/1", 1),
        ],
    );
    let flags = [
        "--distcp-above",
        "2kB",
        "--distcp-command",
        &format!("{HIVEKIT} distcp"),
        "--log-level",
        "debug",
    ];
    trial
        .ferry
        .succeeds("run", &flags)
        .names("DistCp has copied 4 of 4 files");
    trial.assert_settled();
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn hive_4_is_read_as_a_source() {
    let _turn = take_turn();
    let trial = Trial::between(
        &HIVE4,
        &SECOND,
        "CREATE TABLE daily (id INT) PARTITIONED BY (k INT) ${acid}",
    )
    .started();
    trial.source.sql(&format!(
        "{LEDGER}; INSERT INTO ledger VALUES (1); INSERT INTO daily PARTITION (k = 1) VALUES (1)"
    ));
    trial.source.compact("ledger", "major");
    trial
        .source
        .sql("ALTER TABLE ledger RENAME TO book; INSERT INTO book VALUES (2)");
    let names: Vec<_> = fs::read_dir(trial.source.folder().join("book"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert!(format!("{names:?}").contains("_v0"), "{names:?}");
    assert_eq!(
        HIVE4.metastore("SELECT DISTINCT MESSAGE_FORMAT FROM NOTIFICATION_LOG"),
        ["gzip(json-2.0)"]
    );
    trial.ferry.catch_up();
    assert_eq!(trial.target.rows("book"), ["0", "1", "2"]);
    assert_eq!(trial.target.rows("daily"), ["1\t1"]);
    assert_eq!(trial.mapped_txns(), []);
}
