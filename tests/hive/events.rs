//! Events as they are listed, and what the nullifier saves the target.

use serde_json::{Value, json};
use txferry::{Query, Tasks, events, for_each_event};
use txferry_test_support::{run, txferry};

use crate::kit::{FIRST, HIVE4, SECOND};
use crate::trial::{LEDGER, Trial, take_turn};

fn of_txn(events: &[Value], txn: u64) -> Vec<&Value> {
    events.iter().filter(|event| event["txn"] == txn).collect()
}

fn from_metastore(trial: &Trial, after: u64, flags: &[&str]) -> Vec<Value> {
    let mut command = txferry();
    command.args([
        "events",
        "--json",
        "--from",
        &trial.ferry.from,
        "--policy",
        &trial.policy,
        "--after",
        &after.to_string(),
    ]);
    run(command.args(flags), "")
        .succeeded()
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn every_transaction_has_its_open_and_its_end_and_a_commit_lists_what_it_changed() {
    let _turn = take_turn();
    let trial = Trial::new(&format!(
        "{LEDGER}; CREATE TABLE daily (id INT) PARTITIONED BY (day STRING) ${{acid}}"
    ));
    let source = &trial.source;
    let start = FIRST.latest_event();
    trial.ferry.succeeds("dump", &[]);
    source.sql("INSERT INTO ledger VALUES (1)");
    let auto = FIRST.numbers("SELECT max(T2W_TXNID) FROM TXN_TO_WRITE_ID")[0];
    let both =
        "INSERT INTO ledger VALUES (2); INSERT INTO daily PARTITION (day = 'mon') VALUES (2)";
    let work = [
        (both, "COMMIT"),
        ("SELECT * FROM ledger", "COMMIT"),
        ("INSERT INTO ledger VALUES (-1)", "ROLLBACK"),
    ];
    let [multi, empty, aborted] = work.map(|(work, end)| {
        let (mut session, txn) = source.begin(work);
        trial.ferry.succeeds("dump", &[]);
        session.sql(end);
        txn
    });
    trial.ferry.succeeds("dump", &[]);
    let [ledger, daily, monday] =
        ["ledger", "daily", "daily/day=mon"].map(|name| format!("{}.{name}", source.name));
    let ends = [
        (auto, json!([ledger])),
        (multi, json!([ledger, daily, monday])),
        (empty, json!([])),
        (aborted, Value::Null),
    ];
    for listed in [
        trial.ferry.events(&["--explain"]),
        from_metastore(&trial, start, &["--explain"]),
    ] {
        assert!(listed.is_sorted_by(|a, b| a["id"].as_u64() < b["id"].as_u64()));
        for (txn, objects) in &ends {
            let own = of_txn(&listed, *txn);
            let last = own[own.len() - 1];
            let end = if objects.is_null() {
                "ABORT_TXN"
            } else {
                "COMMIT_TXN"
            };
            assert_eq!(own[0]["type"], "OPEN_TXN");
            assert_eq!(last["type"], end);
            assert_eq!(last["objects"], *objects);
        }
        for (txn, rule) in [
            (auto, Value::Null),
            (empty, json!("empty")),
            (aborted, json!("aborted")),
        ] {
            assert!(
                of_txn(&listed, txn)
                    .iter()
                    .all(|event| event["rule"] == rule),
                "{rule}"
            );
        }
    }
    // A batch that holds only the commit must neither lose its tables nor take it for empty.
    let commit = of_txn(&from_metastore(&trial, start, &[]), multi)
        .pop()
        .unwrap()
        .clone();
    assert_eq!(
        from_metastore(
            &trial,
            commit["id"].as_u64().unwrap() - 1,
            &["--max", "1", "--nullify"]
        ),
        [commit]
    );
    let query = Query::default().nullified();
    let mut survivors = Vec::new();
    let keep = |line| {
        survivors.push(line);
        Ok(())
    };
    for_each_event(&trial.ferry.place, &query, keep).unwrap();
    assert_eq!(json!(survivors), json!(trial.ferry.events(&["--nullify"])));
    let plain = events(&trial.ferry.place, &query).unwrap();
    assert!(survivors.into_iter().map(|line| line.event).eq(plain));
    trial.ferry.succeeds("load", &[]);
    trial.assert_settled();
}

/// The log is left with no event that could hint at the partition.
#[test]
fn a_commit_of_hive_4_lists_the_partitions_of_its_write_events() {
    let _turn = take_turn();
    let setup = "CREATE TABLE daily (id INT) PARTITIONED BY (k INT) ${acid}; \
        ALTER TABLE daily ADD PARTITION (k = 1) PARTITION (k = 2)";
    let trial = Trial::between(&HIVE4, &SECOND, setup);
    let start = HIVE4.latest_event();
    trial
        .source
        .sql("INSERT INTO daily PARTITION (k = 2) VALUES (1)");
    HIVE4.metastore(&format!(
        "UPDATE NOTIFICATION_LOG SET EVENT_TYPE = 'UPDATE_PART_COL_STAT_EVENT' \
         WHERE EVENT_ID > {start} AND EVENT_TYPE = 'ALTER_PARTITION'"
    ));
    let commits = from_metastore(&trial, start, &["--nullify"]);
    let written = ["daily", "daily/k=2"].map(|name| format!("{}.{name}", trial.source.name));
    assert_eq!(
        commits[commits.len() - 1]["objects"],
        json!(written),
        "{commits:#?}"
    );
}

#[test]
fn pointless_work_costs_the_target_nothing() {
    let _turn = take_turn();
    let trial =
        Trial::new("CREATE TABLE hot (id INT) PARTITIONED BY (k INT); CREATE TABLE first (id INT)")
            .started();
    let start = FIRST.latest_event();
    let target_start = SECOND.latest_event();
    trial.source.sql(
        "CREATE TABLE stage (id INT) ${acid}; INSERT INTO stage VALUES (1); \
         ALTER TABLE stage RENAME TO staged; DROP TABLE staged; \
         ALTER TABLE hot ADD PARTITION (k = 1) PARTITION (k = 2); \
         ALTER TABLE hot DROP PARTITION (k = 2); \
         INSERT INTO hot PARTITION (k = 1) VALUES (1); \
         INSERT INTO hot PARTITION (k = 1) VALUES (2); \
         ALTER TABLE first RENAME TO second; ALTER TABLE second RENAME TO third",
    );
    let listed = from_metastore(&trial, start, &["--explain"]);
    let rules: Vec<&str> = listed
        .iter()
        .filter_map(|event| event["rule"].as_str())
        .collect();
    assert!(
        ["create-drop", "append-append", "alter-alter", "empty"]
            .iter()
            .all(|rule| rules.contains(rule)),
        "{rules:?}"
    );
    let survivors = listed.iter().filter(|event| event["rule"].is_null());
    assert!(
        survivors
            .clone()
            .all(|event| !event.to_string().contains("stage"))
            && survivors.count() <= 4,
        "{listed:#?}"
    );
    trial.ferry.catch_up();
    let done = SECOND.metastore(&format!(
        "SELECT EVENT_TYPE FROM NOTIFICATION_LOG WHERE EVENT_ID > {target_start} ORDER BY EVENT_ID"
    ));
    // The target gets one rename, the time of that change, one partition, and the checkpoint.
    assert_eq!(
        done,
        [
            "ALTER_TABLE",
            "ALTER_TABLE",
            "ADD_PARTITION",
            "ALTER_DATABASE"
        ]
    );
    let status = trial.ferry.status();
    assert!(
        status["events_nullified"].as_u64().unwrap() + 6 > status["events_read"].as_u64().unwrap(),
        "{status}"
    );
    trial.assert_settled();
}

#[test]
fn an_event_has_its_kind_of_object_old_name_location_and_write_id() {
    let _turn = take_turn();
    let trial = Trial::new(
        "CREATE TABLE a (id INT) PARTITIONED BY (k INT); ALTER TABLE a ADD PARTITION (k = 1);
         CREATE TABLE acid (id INT) ${acid}",
    );
    let start = FIRST.latest_event();
    trial.source.sql(
        "ALTER TABLE a RENAME TO b; INSERT OVERWRITE TABLE b PARTITION (k = 1) VALUES (1);
         INSERT OVERWRITE TABLE acid VALUES (1); CREATE VIEW v AS SELECT 1",
    );
    let events = from_metastore(&trial, start, &[]);
    let db = &trial.source.name;
    let folder = trial.source.folder().display().to_string();
    for wanted in [
        json!({"object": format!("{db}.b"), "old_object": format!("{db}.a"), "object_type": "table"}),
        json!({"type": "APPEND", "object_type": "partition", "overwrites": true,
               "location": format!("file:{folder}/b/k=1")}),
        json!({"type": "WRITE_ID", "write_id": 1}),
        json!({"type": "INSERT", "write_id": 1, "overwrites": true}),
        json!({"type": "CREATE", "object_type": "view"}),
    ] {
        let fields = wanted.as_object().unwrap();
        let fits = |event: &Value| fields.iter().all(|(key, value)| event[key] == *value);
        assert!(events.iter().any(fits), "none is {wanted}: {events:#?}");
    }
}

#[test]
#[ignore = "long"]
fn a_commit_names_what_it_wrote_thousands_of_events_earlier() {
    let _turn = take_turn();
    let trial = Trial::new("CREATE TABLE daily (id INT) PARTITIONED BY (day STRING) ${acid}");
    let start = FIRST.latest_event();
    let insert = "INSERT INTO daily PARTITION (day = 'mon') VALUES (1)";
    let (mut session, txn) = trial.source.begin(insert);
    FIRST.sql(&include_str!("../hivekit/workloads/backlog.hql").replace("${count}", "3000"));
    session.sql("COMMIT");
    let listed = from_metastore(&trial, start, &[]);
    let commit = *of_txn(&listed, txn).last().unwrap();
    let monday = format!("{}.daily/day=mon", trial.source.name);
    assert!(listed.len() > 3000);
    assert_eq!(commit["objects"][1], monday);

    let tasks = Tasks::new(&FIRST.url, "/a", "/b")
        .policy(&trial.policy)
        .unwrap();
    let mut batches = tasks.after(commit["id"].as_u64().unwrap() - 1);
    assert_eq!(batches.next().unwrap().unwrap().tasks[0].object, monday);
}
