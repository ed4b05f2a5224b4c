//! Tables that the real Spark writes, and reads again from the replica, through `tests/sparkkit`.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::trial::{Database, Trial, take_turn};

/// Runs Spark SQL with the extensions for a format, and returns the rows of several columns.
#[track_caller]
fn spark(db: &Database, format: &str, script: &str) -> Vec<String> {
    let mut child = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/sparkkit/sparkkit"
    ))
    .arg(&db.warehouse.url)
    .env("SPARK_FORMAT", format)
    .stdin(Stdio::piped())
    .stdout(Stdio::piped())
    .stderr(Stdio::piped())
    .spawn()
    .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(db.expand(script).as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{stdout}\n{stderr}");
    stdout
        .lines()
        .filter_map(|line| line.strip_prefix("row "))
        .filter(|row| row.contains(' '))
        .map(str::to_owned)
        .collect()
}

/// Carries two rounds of work, and has Spark read the replica while the source's files are away.
/// A write to the replica then leaves the source's rows alone.
fn replicate(format: &str, setup: &str, work: &str, tables: &[&str]) {
    let _turn = take_turn();
    let trial = Trial::new("");
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let queries = String::from_iter(
        tables
            .iter()
            .map(|it| format!("SELECT '{it}', id, k FROM {it} ORDER BY id;")),
    );
    spark(source, format, setup);
    ferry.catch_up();
    let rows = spark(source, format, &format!("{work}; {queries}"));
    assert_eq!(rows.len(), 2 * tables.len(), "{rows:?}");
    ferry.catch_up();
    ferry.succeeds("verify", &[]);

    let folders = [
        source.folder(),
        source.warehouse.folder.join("outside").join(&source.name),
    ];
    let away = |folder: &std::path::Path| folder.with_extension("away");
    folders
        .iter()
        .for_each(|it| fs::rename(it, away(it)).unwrap());
    let on_target = spark(target, format, &queries);
    folders
        .iter()
        .for_each(|it| fs::rename(away(it), it).unwrap());
    assert_eq!(on_target, rows);

    let overwrites = String::from_iter(
        tables
            .iter()
            .map(|it| format!("INSERT OVERWRITE {it} VALUES (9, 'z');")),
    );
    spark(target, format, &overwrites);
    assert_eq!(spark(source, format, &queries), rows);
}

#[test]
#[ignore = "long"]
fn spark_reads_its_own_and_deltas_tables_on_the_replica() {
    let setup = "CREATE TABLE json_rows (id INT, k STRING) USING json LOCATION '${dir}/json';
        CREATE TABLE csv_parts (id INT, k STRING) USING csv PARTITIONED BY (k) LOCATION '${dir}/csv';
        CREATE TABLE parquet_parts (id INT, k STRING) USING parquet PARTITIONED BY (k);
        CREATE TABLE delta_outside (id INT, k STRING) USING delta PARTITIONED BY (k) LOCATION '${dir}/delta';
        CREATE TABLE delta_before (id INT, k STRING) USING delta";
    let tables = [
        "json_rows",
        "csv_parts",
        "parquet_parts",
        "delta_outside",
        "delta_managed",
    ];
    let insert =
        |id| String::from_iter(tables.map(|it| format!("; INSERT INTO {it} VALUES ({id}, 'a')")));
    let setup = format!(
        "{setup}{}",
        insert(1).replace("delta_managed", "delta_before")
    );
    let work = format!(
        "ALTER TABLE delta_before RENAME TO delta_managed {}; UPDATE delta_outside SET k = 'b' WHERE id = 1;
         GENERATE symlink_format_manifest FOR TABLE delta_outside",
        insert(2)
    );
    replicate("delta", &setup, &work, &tables);
}

#[test]
#[ignore = "long"]
fn spark_reads_hudis_tables_on_the_replica() {
    // Hudi 0.15 cannot keep its metadata table with the Hadoop that Spark 3.5 brings.
    let setup = "CREATE TABLE merged (id INT, k STRING) USING hudi PARTITIONED BY (k) LOCATION '${dir}/merged'
        TBLPROPERTIES (type = 'mor', primaryKey = 'id', preCombineField = 'id', 'hoodie.metadata.enable' = 'false'); INSERT INTO merged VALUES (1, 'a'), (3, 'a')";
    let work = "INSERT INTO merged VALUES (2, 'b'); DELETE FROM merged WHERE id = 3";
    replicate("hudi", setup, work, &["merged"]);
}
