//! Replicates each folder of `tests/cases/hive`: `setup.hql` runs before the bootstrap, and
//! `work.hql` after.
//!
//! The source does the work once, for a target of Hive 3 and one of Hive 4 together.
//! `TEST_CASES=name,name` picks cases.

use std::fs;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use crate::compare::DatabaseFacts;
use crate::kit::{FIRST, HIVE4, SECOND};
use crate::trial::{Database, Trial, take_turn};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// The work is done while txferry is stopped, so that one batch holds all of it.
    Batch,
    /// txferry follows while the work is done.
    Live,
    /// Through `dump` and `load`, each load made twice.
    Dump,
    /// As `Batch`, with `--no-nullify`.
    Plain,
}

const MODES: [Mode; 4] = [Mode::Batch, Mode::Live, Mode::Dump, Mode::Plain];

/// Brings the target up to date in a mode's way.
fn carry(trial: &Trial, mode: Mode) {
    match mode {
        Mode::Batch | Mode::Live => {
            trial.ferry.succeeds("run", &[]);
        }
        Mode::Plain => {
            trial.ferry.succeeds("run", &["--no-nullify"]);
        }
        Mode::Dump => {
            trial.dump_and_load();
            trial.ferry.succeeds("load", &[]);
        }
    }
}

/// `drop` has left neither its database nor a stamp on the target.
fn assert_nothing_is_left(trial: &Trial) {
    let name = &trial.source.name;
    let databases = format!("SELECT NAME FROM DBS WHERE NAME LIKE '%{name}%' AND NAME <> '{name}'");
    let stamps = format!("SELECT TBL_ID FROM TABLE_PARAMS WHERE PARAM_VALUE LIKE '{name}:%'");
    for query in [databases, stamps] {
        assert_eq!(trial.target.warehouse.metastore(&query), [""; 0]);
    }
}

/// Runs a case against Hive 3 in the first mode, and against Hive 4 in the second.
fn replicate(case: &Path, modes: [Mode; 2]) {
    let source = Database::create(&FIRST, "");
    source.sql(&fs::read_to_string(case.join("setup.hql")).unwrap());
    let trials = [
        (Trial::of(&source, &SECOND, "*"), modes[0]),
        (Trial::of(&source, &HIVE4, "*"), modes[1]),
    ];
    let mut runners = Vec::new();
    for (trial, mode) in &trials {
        carry(trial, *mode);
        trial.ferry.succeeds("verify", &[]);
        runners.push(match mode {
            Mode::Live => Some(trial.ferry.follow()),
            _ => None,
        });
    }
    source.sql(&fs::read_to_string(case.join("work.hql")).unwrap());
    let wanted = DatabaseFacts::of(&source).unwrap();
    for ((trial, mode), runner) in trials.iter().zip(runners) {
        if let Some(mut runner) = runner {
            trial.settle(&mut runner, &wanted);
        }
        carry(trial, *mode);
        trial.assert_map_is_empty();
        trial.ferry.succeeds("verify", &[]);
        trial.ferry.succeeds("drop", &["--yes"]);
        trial.assert_matches(&wanted);
        assert_nothing_is_left(trial);
    }
}

/// The folders of all cases, sorted.
pub fn all() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases/hive");
    let mut cases: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    cases.sort();
    assert!(!cases.is_empty());
    cases
}

/// Whether `TEST_CASES` names a case, if it is set.
pub fn is_chosen(name: &str) -> Option<bool> {
    let chosen = std::env::var("TEST_CASES").ok()?;
    Some(chosen.split(',').any(|other| other == name))
}

#[track_caller]
pub fn assert_none_failed(failed: &[impl AsRef<str>]) {
    let names = Vec::from_iter(failed.iter().map(AsRef::as_ref));
    assert!(names.is_empty(), "these cases failed: {}", names.join(","));
}

#[test]
fn every_case_ends_equal() {
    let cases = all();
    let is_thorough = std::env::var("TEST_HIVE").is_ok();
    let rounds = if is_thorough { MODES.len() } else { 1 };
    let mut failed = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let name = case.file_name().unwrap().to_str().unwrap();
        // A case takes half a minute, so by default one in 14 is run. Two of them cover each mode.
        if !is_chosen(name).unwrap_or(is_thorough || index % 14 == 0) {
            continue;
        }
        for round in index..index + rounds {
            let _turn = take_turn();
            let modes = [round, round + 1].map(|at| MODES[at % MODES.len()]);
            if catch_unwind(|| replicate(case, modes)).is_err() {
                eprintln!("that was {name}, in the modes {modes:?}\n");
                failed.push(name);
            }
        }
    }
    assert_none_failed(&failed);
}

#[test]
fn a_database_is_renamed_on_the_way_with_its_views_and_functions() {
    let _turn = take_turn();
    let mut trial =
        Trial::new("CREATE TABLE t (id INT) ${acid}; CREATE VIEW v AS SELECT id FROM t");
    let jar = trial.ferry.folder().join("f.jar");
    fs::write(&jar, "a function's code").unwrap();
    let class = "org.apache.hadoop.hive.ql.udf.generic.GenericUDFUpper";
    trial.source.sql(&format!(
        "CREATE FUNCTION ${{db}}.f AS '{class}' USING FILE 'file://{}'",
        jar.display()
    ));
    trial.target.name += "_copy";
    trial.policy = format!("{}.*", trial.target.name);
    let (mut session, txn) = trial.source.begin("INSERT INTO t VALUES (1)");
    trial
        .ferry
        .succeeds("run", &["--target-db", &trial.target.name]);
    trial.target_txn(txn);
    session.sql("COMMIT");
    trial.ferry.catch_up();
    assert_eq!(trial.target.rows("v"), ["1"]);
    let copy = trial
        .target
        .warehouse
        .metastore("SELECT RESOURCE_URI FROM FUNC_RU")
        .remove(0);
    assert!(copy.starts_with(&trial.target.warehouse.files), "{copy}");
    trial.ferry.succeeds("verify", &[]);
    trial
        .ferry
        .call("run", &["--target-db", "other"])
        .names("was started for");
}
