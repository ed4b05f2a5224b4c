//! A tool that understands nothing replicates by running tasks.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use txferry::{Task, Tasks};
use txferry_test_support::{Outcome, run, txferry};

use crate::compare::DatabaseFacts;
use crate::kit::{FIRST, HIVEKIT, SECOND, Warehouse};
use crate::trial::{Database, Trial, take_turn};

fn staging(db: &Database) -> String {
    format!("{}/staging/{}", db.warehouse.files, db.name)
}

fn tasks_of(trial: &Trial) -> Tasks {
    let Trial { source, target, .. } = trial;
    let tasks = Tasks::new(&source.warehouse.url, &staging(source), &staging(target));
    tasks.policy(&trial.policy).unwrap().target_db(&target.name)
}

fn perform(trial: &Trial, task: &Task) {
    let [source, target] = [&trial.source, &trial.target].map(|db| db.warehouse);
    source.sql(&task.source.join(";\n"));
    for copy in &task.copy {
        let (parent, _) = copy.to.rsplit_once('/').unwrap();
        target.sql(&format!(
            "dfs -mkdir -p {parent}; dfs -cp {} {}",
            copy.from, copy.to
        ));
    }
    target.sql(&task.target.join(";\n"));
}

/// Runs each batch so many times. Returns the tasks, and the last checkpoint.
fn carry(trial: &Trial, tasks: Tasks, times: usize) -> (Vec<Task>, u64) {
    let (mut done, mut checkpoint) = (Vec::new(), 0);
    for batch in tasks {
        let batch = batch.unwrap();
        for _ in 0..times {
            batch.tasks.iter().for_each(|task| perform(trial, task));
        }
        checkpoint = batch.checkpoint.0;
        done.extend(batch.tasks);
    }
    (done, checkpoint)
}

/// IMPORT keeps statistics of its own, so here they must be right rather than absent.
#[track_caller]
fn assert_matches(trial: &Trial, wanted: &DatabaseFacts) {
    let mut differences = wanted.differences(&trial.source, &trial.target);
    differences.retain(|line| !line.ends_with("BASIC_STATS"));
    // This view has partition keys, which become columns.
    differences.retain(|line| !line.contains(" per_shop: ") || line.contains(": rows "));
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[track_caller]
fn assert_equal(trial: &Trial) {
    assert_matches(trial, &DatabaseFacts::of(&trial.source).unwrap());
}

/// Each task's type and object, without the database.
fn summary(tasks: &[Task]) -> Vec<String> {
    let line = |task: &Task| format!("{} {}", task.kind, task.object.split_once('.').unwrap().1);
    tasks.iter().map(line).collect()
}

fn call(trial: &Trial, flags: &[&str]) -> Outcome {
    let mut command = txferry();
    command.args([
        "tasks",
        "--from",
        &trial.ferry.from,
        "--policy",
        &trial.policy,
    ]);
    command.args(["--staging", &staging(&trial.source)]);
    command.args(["--target-staging", &staging(&trial.target)]);
    run(command.args(flags), "")
}

/// Goes on from a bootstrap in small batches. Then it starts from nothing in batches of each size,
/// and runs the largest twice.
fn replay(case: &Path, sizes: &[u64]) {
    let start = FIRST.latest_event();
    let trial = Trial::new(&fs::read_to_string(case.join("setup.hql")).unwrap());
    let (_, checkpoint) = carry(&trial, tasks_of(&trial).bootstrap(), 1);
    trial
        .source
        .sql(&fs::read_to_string(case.join("work.hql")).unwrap());
    let wanted = DatabaseFacts::of(&trial.source).unwrap();
    let (_, checkpoint) = carry(&trial, tasks_of(&trial).after(checkpoint).at_most(7), 1);
    if case.ends_with("loaded-and-written-behind-hives-back") {
        carry(
            &trial,
            tasks_of(&trial).after(checkpoint).with_external(),
            1,
        );
    }
    assert_matches(&trial, &wanted);
    for size in sizes {
        SECOND.sql(&format!("DROP DATABASE {} CASCADE", trial.target.name));
        let times = if *size > 100 { 2 } else { 1 };
        let (_, checkpoint) = carry(&trial, tasks_of(&trial).after(start).at_most(*size), times);
        assert_matches(&trial, &wanted);
        let (more, _) = carry(&trial, tasks_of(&trial).after(checkpoint), 1);
        assert_eq!(more, [], "running tasks has made more of them");
    }
}

/// `TEST_CASES=name,name` picks cases.
#[test]
#[ignore = "long"]
fn every_case_ends_equal_by_tasks() {
    let mut failed = Vec::new();
    for case in crate::cases::all() {
        let name = case.file_name().unwrap().to_str().unwrap().to_owned();
        let setup = std::fs::read_to_string(case.join("setup.hql")).unwrap();
        let is_due =
            crate::cases::is_chosen(&name) != Some(false) && !setup.contains("-- never by tasks");
        let _turn = take_turn();
        if is_due && catch_unwind(|| replay(&case, &[20, 1000])).is_err() {
            eprintln!("that was {name}\n");
            failed.push(name);
        }
    }
    crate::cases::assert_none_failed(&failed);
}

#[test]
#[ignore = "long"]
fn only_what_has_changed_and_committed_is_copied_into_a_database_of_another_name() {
    let _turn = take_turn();
    let mut trial = Trial::new(
        "CREATE TABLE acid (id INT) PARTITIONED BY (k STRING) ${acid};
         ALTER TABLE acid ADD PARTITION (k = 'a') PARTITION (k = 'empty');
         CREATE EXTERNAL TABLE outside (id INT) PARTITIONED BY (k INT) LOCATION '${dir}';
         ALTER TABLE outside ADD PARTITION (k = 1) PARTITION (k = 2);
         CREATE VIEW v AS SELECT id FROM acid",
    );
    trial.target.name += "_copy";
    let (_, checkpoint) = carry(&trial, tasks_of(&trial).bootstrap(), 1);

    let (mut open, _) = trial
        .source
        .begin("INSERT INTO acid PARTITION (k = 'a') VALUES (1)");
    trial.source.sql(
        r"CREATE TABLE scratch (id INT); DROP TABLE scratch;
          INSERT INTO outside PARTITION (k = 1) VALUES (1);
          ALTER TABLE outside SET TBLPROPERTIES ('it\'s' = 'a\073 \044{b}')",
    );
    let (tasks, checkpoint) = carry(&trial, tasks_of(&trial).after(checkpoint), 2);
    assert_eq!(summary(&tasks), ["ALTER outside", "APPEND outside/k=1"]);

    open.sql("COMMIT");
    let (tasks, _) = carry(&trial, tasks_of(&trial).after(checkpoint), 1);
    assert_eq!(summary(&tasks), ["APPEND acid/k=a"]);
    assert_eq!(trial.target.sql("SELECT count(*) FROM v"), ["1"]);
    assert_equal(&trial);
}

#[test]
fn a_listing_says_where_to_go_on_from_or_why_it_cannot() {
    let _turn = take_turn();
    let trial = Trial::new("");
    let start = FIRST.latest_event().to_string();
    trial
        .source
        .sql("CREATE TABLE scratch (id INT); DROP TABLE scratch");
    let types = |flags: &[&str]| {
        let listing = call(&trial, &[&["--after", &start], flags].concat())
            .succeeded()
            .stdout;
        let lines = listing
            .lines()
            .map(|line| serde_json::from_str(line).unwrap());
        let lines: Vec<Value> = lines.collect();
        assert_eq!(lines.last().unwrap()["id"], FIRST.latest_event());
        Vec::from_iter(
            lines
                .iter()
                .map(|line| line["type"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(types(&[]), ["CHECKPOINT"]);
    assert_eq!(types(&["--again"]), ["DROP", "CHECKPOINT"]);
    call(&trial, &["--after", "999999999"])
        .names("log ends at")
        .exits_with(1);
    let listed = Tasks::new(&trial.ferry.from, "/a b", "/c")
        .policy("d.*")
        .unwrap()
        .next();
    assert!(
        listed
            .unwrap()
            .unwrap_err()
            .to_string()
            .contains("--staging")
    );
}

#[test]
#[ignore = "long"]
fn the_example_replicates_between_two_warehouses_on_hdfs() {
    let _turn = take_turn();
    let target = Box::leak(Box::new(Warehouse::start(&["--hdfs"], &[])));
    let source = Database::create(&SECOND, "");
    let trial = Trial::of(&source, target, "*");
    let jar = format!("{}/f.jar", staging(&source));
    let class = "org.apache.hadoop.hive.ql.udf.generic.GenericUDFUpper";
    for work in [
        "CREATE TABLE a (id INT) ${acid}; INSERT INTO a VALUES (1)",
        &format!(
            "ALTER TABLE a RENAME TO b; INSERT INTO b VALUES (2);
             dfs -mkdir -p {}; dfs -touchz {jar};
             CREATE FUNCTION ${{db}}.f AS '{class}' USING FILE '{jar}'",
            staging(&source)
        ),
    ] {
        source.sql(work);
        let hive = |warehouse: &Warehouse| format!("{HIVEKIT} sql {}", warehouse.folder.display());
        let mut example = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/examples/replicate_by_tasks.py"
        ));
        example
            .arg("--checkpoint")
            .arg(trial.ferry.folder().join("checkpoint.json"))
            .args(["--txferry", env!("CARGO_BIN_EXE_txferry")])
            .args([
                "--source-hive",
                &hive(&SECOND),
                "--target-hive",
                &hive(target),
            ])
            .args(["--distcp", &format!("{HIVEKIT} distcp"), "--"])
            .args(["--from", &SECOND.url, "--policy", &trial.policy])
            .args([
                "--staging",
                &staging(&source),
                "--target-staging",
                &staging(&trial.target),
            ]);
        run(&mut example, "").succeeded();
        assert_equal(&trial);
    }
    let resource = target
        .metastore("SELECT RESOURCE_URI FROM FUNC_RU")
        .remove(0);
    assert!(resource.starts_with(&target.files), "{resource}");
}

/// Prints the figures of the page on performance.
#[test]
#[ignore = "long"]
fn nullifying_saves_most_tasks_of_the_churn_workload() {
    let _turn = take_turn();
    FIRST.sql(include_str!("../hivekit/workloads/setup.hql"));
    let source = Database {
        warehouse: &FIRST,
        name: "churn".to_owned(),
    };
    let trial = Trial::of(&source, &SECOND, "*");
    let after = carry(&trial, tasks_of(&trial).bootstrap(), 1).1;
    FIRST.sql(include_str!("../hivekit/workloads/churn.hql"));
    let after_flag = format!("--after={after}");
    let [kept, all] = [&[][..], &["--no-nullify"]].map(|flags| {
        let listing = call(&trial, &[&[after_flag.as_str()], flags].concat())
            .succeeded()
            .stdout;
        let (tasks, mut copies, mut bytes) = (listing.lines().count() - 1, 0, 0);
        for line in listing.lines().take(tasks) {
            let task: Value = serde_json::from_str(line).unwrap();
            for statement in task["source"].as_array().unwrap() {
                FIRST.sql(statement.as_str().unwrap());
            }
            for copy in task["copy"].as_array().unwrap() {
                copies += 1;
                bytes += size_of_files(Path::new(
                    &copy["from"].as_str().unwrap()["file://".len()..],
                ));
            }
        }
        eprintln!("{flags:?}: {tasks} tasks, {copies} copies, {bytes} bytes");
        tasks
    });
    assert!(kept * 5 < all);
    carry(&trial, tasks_of(&trial).after(after), 1);
    assert_equal(&trial);
}

/// Without Hadoop's checksum files.
fn size_of_files(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| size_of_files(&entry.unwrap().path()))
            .sum(),
        Err(_) if path.extension().is_some_and(|ending| ending == "crc") => 0,
        Err(_) => path.metadata().unwrap().len(),
    }
}
