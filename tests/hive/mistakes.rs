//! Expired events, absurd replies, and ends that are not what they should be.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use txferry_test_support::{Background, Ferry, Outcome, free_port, run, txferry};

use crate::kit::{FIRST, SECOND};
use crate::trial::{Database, EXPIRE, Trial, take_turn};

#[track_caller]
fn refused(outcome: Outcome, cause: &str) {
    assert_eq!(outcome.names(cause).code, Some(1));
}

#[test]
fn expired_events_stop_the_run_until_a_bootstrap_is_asked_for() {
    let _turn = take_turn();
    let trial = Trial::new("CREATE TABLE gone (id INT)").started();
    // Another database's events move the position too, so their expiry is no loss.
    Database::create(&FIRST, "");
    trial.ferry.catch_up();
    trial
        .source
        .sql(&format!("{EXPIRE}; CREATE TABLE seen (id INT)"));
    trial.ferry.catch_up();
    trial.source.sql(&format!("DROP TABLE gone; {EXPIRE}"));
    refused(trial.ferry.call("run", &[]).names("bootstrap"), "expired");
    trial.source.sql("CREATE TABLE later (id INT)");
    refused(trial.ferry.call("run", &[]), "expired");
    refused(trial.ferry.call("doctor", &[]), "expired");
    assert_eq!(trial.target.sql("SHOW TABLES"), ["gone", "seen"]);
    trial.ferry.succeeds("run", &["--bootstrap"]);
    trial.assert_settled();
}

#[test]
#[ignore = "long"]
fn a_database_or_a_checkpoint_that_is_dropped_on_the_target_is_made_again() {
    let _turn = take_turn();
    let class = "org.apache.hadoop.hive.ql.udf.generic.GenericUDFUpper";
    let trial = Trial::new(&format!(
        "CREATE TABLE t AS SELECT 1 AS id; CREATE FUNCTION ${{db}}.f AS '{class}'"
    ))
    .started();
    SECOND.sql(&format!("DROP DATABASE {} CASCADE", trial.target.name));
    trial.ferry.catch_up();
    trial.assert_settled();

    // The stamps outlast a checkpoint that is lost.
    SECOND.sql(&format!("DROP DATABASE txferry_{}", trial.ferry.name));
    trial.source.sql("DROP TABLE t");
    trial.ferry.succeeds("run", &["--reconcile"]);
    trial.assert_settled();
}

#[test]
fn a_reply_of_absurd_size_or_depth_is_a_clear_error() {
    let deep = [12, 0, 0].repeat(10_000);
    for (body, cause) in [
        (&[11, 0, 0, 0x7f, 0xff, 0xff, 0xff][..], "over 192 MB"),
        (&deep, "deep"),
        (&[99, 0, 0], "malformed"),
    ] {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("thrift://{}", server.local_addr().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut client = server.accept().unwrap().0;
                client
                    .write_all(&[&[0x80, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0], body].concat())
                    .unwrap();
                let _ = client.read_to_end(&mut Vec::new());
            });
            refused(
                Ferry::new(&url, &url)
                    .with_flags(&["--policy", "db.*"])
                    .call("dump", &[]),
                cause,
            );
        });
    }
}

#[test]
fn a_second_load_with_the_same_state_folder_is_refused() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("thrift://{}", silent.local_addr().unwrap());
    let state = tempfile::tempdir().unwrap();
    let mut load = txferry();
    load.args([
        "load",
        "--in",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hive/dump-1"),
        "--to",
        &url,
        "--state",
    ]);
    let _first = Background::start(load.arg(state.path()));
    let _waiting = silent.accept().unwrap();
    refused(run(&mut load, ""), "already running");
}

#[test]
fn one_interrupt_stops_a_listing_that_waits_for_its_metastore() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("thrift://{}", silent.local_addr().unwrap());
    let listing = Background::start(txferry().args(["events", "--from", &url]));
    let _waiting = silent.accept().unwrap();
    refused(listing.interrupt(), "stopped on request");
}

#[test]
fn what_is_not_ours_is_neither_read_nor_changed() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE TABLE t (id INT) PARTITIONED BY (k INT); ALTER TABLE t ADD PARTITION (k = 1)",
    );
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    refused(
        ferry.with(|it| it.to.clone_from(&it.from)).call("run", &[]),
        "already has the table",
    );
    refused(
        ferry
            .with(|it| it.flags[1] = "missing.*".into())
            .call("run", &[]),
        "no database missing",
    );
    SECOND.sql(&format!(
        "CREATE DATABASE {0}; CREATE TABLE {0}.t (theirs INT)",
        target.name
    ));
    refused(
        ferry.call("doctor", &["--policy", &trial.policy]),
        "already has the table",
    );
    refused(ferry.call("run", &[]), "already has the table");
    target.sql("DROP TABLE t");
    ferry.succeeds("doctor", &["--policy", &trial.policy]);
    ferry.catch_up();
    refused(
        ferry.with(|it| it.from.clone_from(&it.to)).call("run", &[]),
        "another source",
    );

    target.sql("CREATE TABLE clash (theirs INT)");
    source.sql("CREATE TABLE clash (id INT)");
    refused(ferry.call("run", &[]), "did not make");
    target.sql("ALTER TABLE clash RENAME TO theirs");
    ferry.catch_up();

    let moved = format!("{}/t", source.folder().display());
    target.sql(&format!("ALTER TABLE t SET LOCATION 'file://{moved}'"));
    source.sql("ALTER TABLE t DROP PARTITION (k = 1); ALTER TABLE t ADD PARTITION (k = 2)");
    refused(ferry.call("run", &[]), "does not own");
    target.sql("ALTER TABLE t SET TBLPROPERTIES ('EXTERNAL' = 'TRUE'); DROP TABLE t");
    ferry.catch_up();
    assert_eq!(
        target.sql("SHOW TABLES; SHOW PARTITIONS t"),
        ["clash", "t", "theirs", "k=2"]
    );

    let relocate = |from: &str, to: &str| {
        FIRST.metastore(&format!(
            "UPDATE SDS SET LOCATION = '{to}' WHERE LOCATION = '{from}'"
        ))
    };
    source.sql(
        "ALTER TABLE t SET TBLPROPERTIES ('a' = 'b'); \
         ALTER TABLE t PARTITION (k = 2) SET SERDEPROPERTIES ('a' = 'b')",
    );
    relocate(&format!("file:{moved}/k=2"), &format!("file:{moved}/../.."));
    refused(ferry.call("run", &[]), "lead out of");
}

#[test]
fn no_local_file_is_read_for_a_database_in_hdfs() {
    let _turn = take_turn();
    let trial = Trial::between(&SECOND, &SECOND, "");
    let file = trial.ferry.folder().join("private");
    fs::write(&file, "of txferry's machine").unwrap();
    let url = format!("file://{}", file.display());
    let class = "org.apache.hadoop.hive.ql.udf.generic.GenericUDFUpper";
    trial.source.sql(&format!(
        "CREATE TABLE t (id INT) TBLPROPERTIES ('avro.schema.url' = '{url}'); \
         CREATE FUNCTION ${{db}}.f AS '{class}'"
    ));
    // Hive itself gives a function no local resource while its warehouse is in HDFS.
    SECOND.metastore(&format!(
        "INSERT INTO FUNC_RU (FUNC_ID, RESOURCE_TYPE, RESOURCE_URI, INTEGER_IDX) \
         SELECT max(FUNC_ID), 2, '{url}', 0 FROM FUNCS"
    ));
    trial.source.sql(&format!(
        "CREATE EXTERNAL TABLE local_rows (line STRING) LOCATION 'file://{}'",
        trial.ferry.folder().display()
    ));
    let warnings = trial
        .ferry
        .call("dump", &[])
        .exits_with(1)
        .names("local_rows is set aside")
        .names("the Avro schema")
        .names("the resource")
        .stderr;
    let warned = warnings
        .lines()
        .filter(|it| it.contains("WARN") && it.contains("is not on file:"));
    assert_eq!(warned.count(), 3, "{warnings}");
}

#[test]
fn verify_names_what_differs() {
    let _turn = take_turn();
    let trial =
        Trial::between(&SECOND, &FIRST, "CREATE TABLE t AS SELECT 'right' AS word").started();
    trial.ferry.succeeds("verify", &[]);
    fs::write(trial.target.folder().join("t/000000_0"), "wrong\n").unwrap();
    trial
        .target
        .sql("ALTER TABLE t SET TBLPROPERTIES ('team' = 'x'); CREATE TABLE stray (id INT)");
    refused(
        trial
            .ferry
            .call("verify", &[])
            .names("000000_0: its bytes differ")
            .names("property team"),
        ".stray",
    );
}

#[test]
fn an_event_of_an_unknown_type_is_reported_by_name() {
    let _turn = take_turn();
    let trial = Trial::new("").started();
    trial.source.sql("CREATE TABLE t (id INT)");
    let ours = format!(
        "DB_NAME = '{}' AND EVENT_TYPE = 'CREATE_TABLE'",
        trial.source.name
    );
    FIRST.metastore(&format!(
        "UPDATE NOTIFICATION_LOG SET EVENT_TYPE = 'CONJURE_TABLE' WHERE {ours}"
    ));
    trial.ferry.catch_up().names("CONJURE_TABLE");
    trial.assert_settled();
}

#[test]
fn the_next_metastore_is_tried_when_one_is_down() {
    let _turn = take_turn();
    let mut trial = Trial::new("CREATE TABLE t (id INT)");
    let down = format!("thrift://127.0.0.1:{}", free_port().unwrap());
    trial.ferry.from.clone_from(&down);
    refused(trial.ferry.call("run", &[]), "cannot reach the source");
    let property = format!(
        "<name>hive.metastore.uris</name><value>{down},{}</value>",
        FIRST.url
    );
    let site = trial.ferry.folder().to_owned();
    fs::write(
        site.join("hive-site.xml"),
        format!("<configuration><property>{property}</property></configuration>"),
    )
    .unwrap();
    trial
        .ferry
        .environment
        .push(("HIVE_CONF_DIR".into(), site.display().to_string()));
    trial.ferry.catch_up();
    trial.assert_settled();
}
