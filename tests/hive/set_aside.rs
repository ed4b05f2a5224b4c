//! What is skipped or cannot be read stays as it is, and the rest goes on.

use std::fs;

use serde_json::json;
use txferry_test_support::wait_for;

use crate::trial::{LEDGER, Trial, take_turn};

#[test]
fn a_missing_folder_or_an_archived_partition_empties_nothing_and_stops_nothing_else() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE EXTERNAL TABLE mounted (id INT) LOCATION '${dir}/mounted';
         CREATE TABLE daily (id INT) PARTITIONED BY (k INT); ALTER TABLE daily ADD PARTITION (k = 1) PARTITION (k = 2)",
    );
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let (mounted, daily) = (source.folder_of("mounted"), source.folder_of("daily"));
    for folder in [&mounted, &daily.join("k=1"), &daily.join("k=2")] {
        fs::write(folder.join("0"), "1\n").unwrap();
    }
    ferry.catch_up();
    let away = ferry.folder().join("away");
    fs::create_dir(&away).unwrap();
    fs::rename(&mounted, away.join("mounted")).unwrap();
    fs::rename(daily.join("k=1"), away.join("k=1")).unwrap();
    let archived = format!("file:{}/k=2", daily.display());
    source.sql(&format!(
        "CREATE TABLE later (id INT); !metastore UPDATE SDS SET LOCATION = 'har:/k=2/data.har' WHERE LOCATION = '{archived}'"
    ));
    let names = ["daily/k=1", "daily/k=2", "mounted"].map(|it| format!("{}.{it}", source.name));
    ferry.call("run", &[]).exits_with(1).names("archived");
    assert_eq!(ferry.status()["syncing"], json!(names));
    assert_eq!(
        target.sql("SELECT * FROM mounted; SELECT * FROM daily; SHOW TABLES 'later'"),
        ["1", "1\t1", "1\t2", "later"]
    );
    ferry
        .call("verify", &[])
        .exits_with(1)
        .names("not compared");

    fs::rename(away.join("mounted"), &mounted).unwrap();
    fs::write(mounted.join("1"), "2\n").unwrap();
    fs::create_dir(daily.join("k=1")).unwrap();
    ferry.succeeds("skip", &[&names[1], "--yes"]);
    ferry.catch_up();
    assert_eq!(target.sql("SELECT * FROM daily"), ["1\t2"]);
    assert_eq!(target.rows("mounted"), ["1", "2"]);
}

#[test]
#[ignore = "long"]
fn skip_and_resync_work_beside_a_run_with_another_state_folder() {
    let _turn = take_turn();
    let trial = Trial::to_disk(&format!(
        "{LEDGER}; CREATE TABLE t AS SELECT 'right' AS word"
    ))
    .started();
    let Trial { source, target, .. } = &trial;
    let name = |table| format!("{}.{table}", source.name);
    let runner = trial.ferry.follow();
    wait_for("it follows", || runner.text().contains("caught up"));
    let ferry = trial
        .ferry
        .with(|it| it.state = it.folder().join("elsewhere"));
    ferry
        .call("skip", &[&name("typo"), "--yes"])
        .exits_with(1)
        .names("neither end");
    ferry.succeeds("skip", &[&name("ledger"), "--yes"]);
    source.sql("INSERT INTO ledger VALUES (1); ALTER TABLE ledger RENAME TO book; CREATE TABLE later (id INT)");
    wait_for("the rest goes on", || {
        target.sql("SHOW TABLES") == ["later", "ledger", "t"]
    });
    assert_eq!(target.rows("ledger"), ["0"]);
    assert_eq!(
        ferry.status()["skipped"],
        json!([name("book"), name("ledger")])
    );
    ferry.call("verify", &[]).exits_with(1).names("is skipped");

    // Neither its size nor its time shows that this file has changed.
    let file = target.folder_of("t").join("000000_0");
    let time = file.metadata().unwrap().modified().unwrap();
    fs::write(&file, "wrong\n").unwrap();
    fs::File::open(&file).unwrap().set_modified(time).unwrap();
    for table in ["book", "ledger", "t"] {
        ferry.succeeds("resync", &[&name(table)]);
    }
    trial.assert_settled();
    runner.terminate().succeeded();

    target.sql("CREATE TABLE clash (theirs STRING)");
    source.sql("CREATE TABLE clash AS SELECT 1 AS id");
    trial
        .ferry
        .call("run", &[])
        .exits_with(1)
        .names("txferry skip");
    trial.ferry.succeeds("resync", &[&name("clash")]);
    trial.assert_settled();
    ferry.succeeds("skip", &[&name("t"), "--yes"]);
    ferry.succeeds("drop", &["--yes"]);
}

#[test]
#[ignore = "long"]
fn a_dump_sets_a_table_aside_and_brings_it_later() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE EXTERNAL TABLE mounted (id INT) LOCATION '${dir}/mounted'; INSERT INTO mounted VALUES (1)",
    );
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    trial.dump_and_load();
    let (mounted, away) = (source.folder_of("mounted"), ferry.folder().join("away"));
    fs::rename(&mounted, &away).unwrap();
    source.sql("CREATE TABLE later AS SELECT 1 AS id");
    for verb in ["dump", "load"] {
        ferry
            .call(verb, &[])
            .exits_with(1)
            .names("mounted is set aside");
    }
    assert_eq!([target.rows("mounted"), target.rows("later")], [["1"]; 2]);
    fs::rename(&away, &mounted).unwrap();
    source.sql("INSERT INTO mounted VALUES (2)");
    trial.dump_and_load();
    trial.assert_settled();
}
