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

/// Has the target refuse one kind of statement, whoever runs it.
fn refuse_on_target(trial: &Trial, tag: &str) {
    trial.target.sql(&format!(
        "create schema guard;
         create function guard.refuse() returns event_trigger language plpgsql
           as 'begin raise ''not here''; end';
         create event trigger guard on ddl_command_start when tag in ('{tag}')
           execute function guard.refuse();
         alter event trigger guard enable always"
    ));
}

#[test]
fn each_object_that_the_target_would_refuse_is_named_but_not_what_needs_it() {
    let trial = Trial::new(
        "create table ledger (id int primary key, note text);
         create view report as table ledger;
         create view summary as select count(*) from report;
         alter collation \"POSIX\" rename to house;
         create index by_note on ledger (note collate house)",
    );
    refuse_on_target(&trial, "CREATE VIEW");
    trial.refuses(&trial.ferry, "doctor", "not ready");
    let (_, problems) = findings(&trial.ferry, "error");
    assert!(
        problems.contains("view public.report: not here"),
        "{problems}"
    );
    assert!(problems.contains("index public.by_note"), "{problems}");
    assert!(!problems.contains("summary"), "{problems}");

    trial
        .target
        .sql("drop schema guard cascade; alter collation \"POSIX\" rename to house");
    trial.ferry.succeeds("doctor", &[]);
    trial.carry();
}

/// A stock server has no room for the locks of all these tables in one transaction.
#[test]
#[ignore = "long"]
fn a_large_schema_is_tried_in_several_transactions() {
    let trial = Trial::new(
        "create table t0 (id int primary key) partition by list (id);
         create table t0_rest partition of t0 default;
         create function is_known(int) returns boolean language sql immutable
           as 'select $1 in (select id from public.t0)';
         create table early (id int);
         create extension unaccent;
         alter function unaccent(text) immutable",
    );
    let locks = "select current_setting('max_locks_per_transaction')::int
                        * current_setting('max_connections')::int";
    let tables = trial.target.sql(locks).parse::<usize>().unwrap() / 2;
    let statements: String = (1..=tables)
        .map(|n| format!("create table t{n} (id serial primary key, note text);\n"))
        .collect();
    trial.source.sql(&statements);
    trial.source.sql(
        "alter table t1 add foreign key (id) references t0;
         create index on early (is_known(id));
         create index on t2 (unaccent(note));
         create policy last on t1 using (true)",
    );
    refuse_on_target(&trial, "CREATE POLICY");
    let outcome = trial.ferry.call("doctor", &[]).exits_with(1);
    assert!(
        !outcome.stdout.contains("could not be tried"),
        "{outcome:?}"
    );
    outcome.names("policy public.t1").names("1 error,");
}

#[test]
fn an_object_behind_a_lock_is_named_as_not_tried() {
    let trial = Trial::new("create table ledger (id int primary key)");
    let mut session = trial.target.session();
    session.sql("begin; create table ledger (id int)");
    trial
        .ferry
        .succeeds("doctor", &[])
        .names("table public.ledger and what needs it could not be tried");
}
