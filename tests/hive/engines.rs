//! Files that other programs write, with no event.

use std::fs;

use txferry_test_support::wait_for;

use crate::kit::{FIRST, SECOND};
use crate::trial::{LEDGER, Trial, take_turn};

#[test]
fn a_formats_folder_arrives_whole_and_names_the_targets_files() {
    let _turn = take_turn();
    let trial = Trial::between(
        &FIRST,
        &SECOND,
        "CREATE EXTERNAL TABLE lake (id INT) PARTITIONED BY (day STRING) LOCATION '${dir}/lake';
         ALTER TABLE lake ADD PARTITION (day = 'mon') LOCATION '${dir}/lake/2024/mon';
         CREATE TABLE frozen (id INT) TBLPROPERTIES ('metadata_location' = '${dir}/frozen/1.json')",
    );
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let lake = source.folder_of("lake");
    for (name, text) in [
        ("2024/mon/0", "1\n".to_owned()),
        (
            "2024/mon/.hoodie_partition_metadata",
            "partitionDepth=2\n".to_owned(),
        ),
        (
            ".hoodie/hoodie.properties",
            "hoodie.table.name=lake\n".to_owned(),
        ),
        (
            "_spark_metadata/0",
            format!("{{\"path\":\"file://{}/2024/mon/0\"}}\n", lake.display()),
        ),
    ] {
        fs::create_dir_all(lake.join(name).parent().unwrap()).unwrap();
        fs::write(lake.join(name), text).unwrap();
    }
    ferry
        .catch_up()
        .names("frozen is not carried: its rows are kept by Iceberg");
    assert_eq!(target.rows("lake"), ["1\tmon"]);
    let copy = target.location("lake");
    let read = |name| target.sql(&format!("dfs -cat {copy}/{name}")).concat();
    assert_eq!(
        read("2024/mon/.hoodie_partition_metadata"),
        "partitionDepth=2"
    );
    assert_eq!(
        read("_spark_metadata/0"),
        format!("{{\"path\":\"{copy}/2024/mon/0\"}}")
    );
    source.sql("DROP TABLE frozen");
    ferry.succeeds("verify", &[]);

    // A shallow clone names its files by their full paths.
    fs::create_dir(lake.join("_delta_log")).unwrap();
    let action = format!(
        "{{\"add\":{{\"path\":\"file:{}/2024/mon/0\"}}}}\n",
        lake.display()
    );
    fs::write(lake.join("_delta_log/0.json"), action).unwrap();
    source.sql("ALTER TABLE lake SET TBLPROPERTIES ('index' = '${dir}/lake/2024')");
    ferry.catch_up();
    target.sql(&format!(
        "ALTER TABLE lake SET SERDEPROPERTIES ('path' = 'file:{}')",
        lake.display()
    ));
    ferry
        .call("verify", &[])
        .exits_with(1)
        .names("points into the source")
        .names("names files outside its table");
}

#[test]
#[ignore = "long"]
fn a_file_that_is_closed_after_its_commit_arrives_again() {
    let _turn = take_turn();
    let trial = Trial::new(LEDGER);
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let delta = source
        .folder_of("ledger")
        .join("delta_0000001_0000001_0000");
    let (file, side_file) = (
        delta.join("bucket_00000"),
        delta.join("bucket_00000_flush_length"),
    );
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..3]).unwrap();
    fs::write(&side_file, 0u64.to_be_bytes()).unwrap();
    let runner = ferry.follow();
    wait_for("it follows", || runner.text().contains("caught up"));
    fs::write(&file, whole).unwrap();
    fs::remove_file(side_file).unwrap();
    wait_for("the file has grown", || {
        ferry.call("verify", &[]).code == Some(0)
    });
    assert_eq!(target.rows("ledger"), ["0"]);
}
