//! `doctor` lists every problem at once, with a remedy, and changes nothing.

use serde_json::Value;
use txferry_test_support::{Ferry, Trial, free_port};

/// The exit code, and the problems of one severity.
fn findings(ferry: &Ferry, severity: &str) -> (Option<i32>, String) {
    let outcome = ferry.call("doctor", &["--json"]);
    let all: Vec<Value> = outcome
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        all.iter()
            .all(|finding| !finding["remedy"].as_str().unwrap().is_empty())
    );
    let problems = all
        .iter()
        .filter(|finding| finding["severity"] == severity)
        .map(|finding| finding["problem"].to_string())
        .collect();
    (outcome.code, problems)
}

#[test]
fn every_problem_is_listed_at_once() {
    let trial = Trial::new(
        "create role alice;
         create table keyless (n int);
         alter table keyless owner to alice;
         create unlogged table cache (n int);
         create table ledger (id int primary key);
         select lo_create(0);
         alter database trial owner to alice;
         create role guest login",
    );
    trial
        .target
        .sql("create table ledger (id int); insert into ledger values (1)");
    trial.refuses(&trial.ferry, "doctor", "not ready");
    for (severity, words) in [
        ("error", ["alice", "ledger"]),
        ("warning", ["cache", "owner"]),
        ("note", ["keyless", "WAL"]),
    ] {
        let (_, problems) = findings(&trial.ferry, severity);
        assert!(
            words.iter().all(|word| problems.contains(word)),
            "{severity}: {problems}"
        );
    }
    assert!(!trial.ferry.state.exists());

    let closed = format!("postgres://127.0.0.1:{}/trial", free_port().unwrap());
    let hampered = trial.ferry.with(|ferry| {
        ferry.from = trial.source.as_role("guest").url;
        ferry.to = closed;
    });
    let (code, problems) = findings(&hampered, "error");
    assert!(code == Some(1), "{problems}");
    assert!(
        ["refused", "replication", "does not own"]
            .iter()
            .all(|word| problems.contains(word)),
        "{problems}"
    );

    trial.target.sql("drop table ledger; create role alice");
    assert_eq!(findings(&trial.ferry, "error"), (Some(0), String::new()));
    trial.carry();
    assert_eq!(findings(&trial.ferry, "error"), (Some(0), String::new()));
    trial.wait_for_idle_slot();
    trial
        .source
        .sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    assert!(findings(&trial.ferry, "error").1.contains("slot"));
}

#[test]
fn it_warns_that_a_run_without_the_policy_would_widen() {
    let trial = Trial::new(
        "create table ledger (id int primary key); create table other (id int primary key)",
    );
    let policy = ["--policy", "public.ledger"];
    trial.ferry.succeeds("run", &policy);
    let (code, warnings) = findings(&trial.ferry, "warning");
    assert!(code == Some(0), "{warnings}");
    assert!(warnings.contains("will widen"), "{warnings}");
    assert!(
        !trial
            .ferry
            .succeeds("doctor", &policy)
            .stdout
            .contains("will widen")
    );
}
