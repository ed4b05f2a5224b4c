//! What a released txferry stored, which every later one must read. Add a folder for a new format;
//! change none.
//!
//! In each, `dump` was made by running `history.sql` and dumping at each of its marks. `target.sql`
//! is what `pg_dump` printed of a target, with its schema `txferry`, that had loaded all but the
//! last increment. `source.sql.gz` is the same of a source, and `state` the state folder, of a
//! `run` through that history. A sample has only those of these that differ from an earlier
//! sample's.

use std::path::{Path, PathBuf};
use std::process::Command;

use txferry_test_support::{Trial, run};

use crate::harmless::{SECRET, assert_the_owner_can_dump};

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/samples")
        .join(name)
}

/// A trial whose source has been through the sample's history, and whose dump is the sample's.
fn sample(name: &str) -> (Trial, PathBuf) {
    let mut trial = Trial::new("");
    let folder = folder(name);
    trial.source.file(&folder.join("history.sql"));
    trial.ferry.place = folder.join("dump").display().to_string();
    (trial, folder)
}

/// Restores a sample's source into the trial's.
fn restore_source(trial: &Trial, sample: &Path) {
    let mut gzip = Command::new("gzip");
    gzip.arg("-dc").arg(sample.join("source.sql.gz"));
    let script = run(&mut gzip, "").succeeded().stdout;
    trial.source.sql(&script);
}

#[test]
fn a_dump_of_format_1_loads_and_lists() {
    let (trial, _) = sample("postgres-1");
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
    assert!(
        trial
            .ferry
            .events(&[])
            .iter()
            .any(|event| event["type"] == "TRUNCATE" && event["object"] == "public.notes")
    );
}

#[test]
fn a_target_of_format_1_goes_on_and_a_newer_one_is_refused() {
    let (trial, folder) = sample("postgres-1");
    trial.target.file(&folder.join("target.sql"));
    trial
        .target
        .sql("update txferry.target_format set version = version + 1000");
    trial.refuses(&trial.ferry, "load", "newer txferry");
    trial
        .target
        .sql("update txferry.target_format set version = version - 1000");
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

/// No slot can be kept in a sample, so its replication can only be dropped. Another one shares what
/// it installed.
#[test]
fn a_source_of_format_1_serves_and_can_be_dropped() {
    let trial = Trial::new("");
    restore_source(&trial, &folder("postgres-1"));
    let other = trial.ferry.with(|ferry| ferry.name = "other".into());
    trial
        .source
        .sql("update txferry.installed set format = format + 1000");
    other.call("run", &[]).names("format 1001").exits_with(1);
    trial
        .source
        .sql("update txferry.installed set format = format - 1000");
    for work in [
        "select",
        "alter table labels add note text default 'n'; delete from notes",
    ] {
        trial.source.sql(work);
        other.catch_up();
        trial.assert_equal();
    }
    for ferry in [&trial.ferry, &other] {
        ferry.succeeds("drop", &["--yes"]);
    }
    assert_eq!(trial.source.installed(), "");
}

/// The sample is of a server that is gone, so none of its events may be loaded.
#[test]
fn a_state_folder_of_format_1_opens() {
    let trial = Trial::new("create table notes (body text)");
    run(
        Command::new("cp")
            .arg("-R")
            .arg(folder("postgres-1").join("state"))
            .arg(&trial.ferry.state),
        "",
    )
    .succeeded();
    trial.carry();
    trial.source.sql("insert into notes values ('new')");
    trial.carry();
}

#[test]
fn records_that_hold_the_servers_own_options_load() {
    let (trial, _) = sample("postgres-1-attver");
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

#[test]
fn a_dump_and_a_target_of_format_2_load() {
    let (trial, folder) = sample("postgres-2");
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
    trial.empty_target();
    trial.target.file(&folder.join("target.sql"));
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

/// The dump has a locked policy, and the target knows the source's last commit.
#[test]
fn a_target_whose_tables_have_format_3_goes_on() {
    let (trial, folder) = sample("postgres-3");
    trial.target.file(&folder.join("target.sql"));
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

/// The sample's `run` was killed when one lane of a batch had committed. No slot can be kept in a
/// sample, so the target is handed back to the dump, which has that batch too.
#[test]
fn a_target_whose_tables_have_format_4_finishes_its_lanes() {
    let (trial, folder) = sample("postgres-4");
    trial.target.file(&folder.join("target.sql"));
    trial.target.sql(
        r#"update txferry.target_replications set setup = setup::jsonb || '{"dump": "ec932114f10785dc"}'"#,
    );
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

/// The sample's target has loaded that of `postgres-2`, with an index skipped.
#[test]
fn a_target_whose_tables_have_format_2_keeps_what_is_skipped() {
    let (trial, _) = sample("postgres-2");
    trial
        .target
        .file(&folder("postgres-states").join("target.sql"));
    trial.ferry.succeeds("load", &[]);
    trial
        .target
        .sql("create index queue_tags_idx on queue using gin (tags)");
    trial.assert_equal();
    let states = "select object, cause from txferry.target_stale";
    assert_eq!(
        trial.target.sql(states),
        "public.queue_tags_idx|public.queue_tags_idx"
    );
}

/// Turns the target's tables into those that the sample of format 1 has.
fn downgrade_target(trial: &Trial) {
    trial.target.sql(
        "update txferry.target_format set version = 1;
         drop table txferry.target_skips, txferry.target_requests, txferry.target_ranges,
           txferry.target_stamps, txferry.target_roles, txferry.target_lanes;
         alter table txferry.target_progress drop last_commit, drop last_commit_micros;
         update txferry.target_replications
           set setup = setup::jsonb - '{incarnation, seal}'::text[];
         alter table txferry.target_stale drop state, drop object, drop cause;
         alter table txferry.target_replications drop adopted, drop has_slot, drop refused,
           drop halt, drop cutover, drop reversal",
    );
    let columns = "
        select table_name, column_name, data_type from information_schema.columns
        where table_schema = 'txferry' order by table_name, ordinal_position";
    let released = trial.target_cluster.create("released", "");
    released.file(&folder("postgres-1").join("target.sql"));
    assert_eq!(trial.target.sql(columns), released.sql(columns));
}

#[test]
fn a_table_that_awaited_a_sync_in_format_1_gets_it_and_only_a_writer_upgrades() {
    let trial = Trial::started(
        "create table t (id int primary key); create table child (t int references t);
         insert into t values (1), (2); insert into child values (1)",
    );
    downgrade_target(&trial);
    let oid = trial.source.sql("select 't'::regclass::oid");
    trial.target.sql(&format!(
        "delete from t where id = 2; insert into txferry.target_stale values ('trial', {oid})"
    ));
    assert_eq!(trial.ferry.status()["syncing"][0], "public.t");
    trial.ferry.succeeds("doctor", &[]);
    assert_eq!(trial.target.sql("table txferry.target_format"), "1");
    trial.carry();
    assert_eq!(trial.target.sql("table txferry.target_format"), "4");
}

#[test]
fn an_unfinished_copy_of_format_1_is_finished() {
    for verb in ["run", "load"] {
        let trial = Trial::new("create table t as select generate_series(1, 10) as n");
        if verb == "load" {
            trial.ferry.succeeds("dump", &[]);
        }
        trial.ferry.succeeds(verb, &[]);
        downgrade_target(&trial);
        trial.target.sql(
            "update txferry.target_replications set copied = false;
             update txferry.target_progress set position = 0, last_event_id = 0;
             delete from t where n > 5",
        );
        trial.ferry.succeeds(verb, &[]);
        trial.assert_equal();
    }
}

#[test]
fn a_source_of_format_2_serves() {
    let trial = Trial::new("");
    restore_source(&trial, &folder("postgres-2"));
    let other = trial.ferry.with(|ferry| ferry.name = "other".into());
    for work in ["select", "alter table queue drop note"] {
        trial.source.sql(work);
        other.catch_up();
        trial.assert_equal();
    }
}

#[test]
fn the_owner_can_dump_the_ends_of_format_1_after_a_start() {
    let (trial, folder) = sample("postgres-1");
    let owner =
        "create role app login in role pg_read_all_data; alter database trial owner to app;";
    trial.target.file(&folder.join("target.sql"));
    trial.target.sql(&format!(
        r#"{owner} insert into txferry.target_records values ('another', 1, '{{"format": 1, "id": 1,
             "keyword": "USER MAPPING", "options": ["password={SECRET}"],
             "def": {{"kind": "user_mapping"}}}}')"#
    ));
    trial.ferry.succeeds("load", &[]);
    assert_the_owner_can_dump(&trial.target);

    let trial = Trial::new(owner);
    restore_source(&trial, &folder);
    trial
        .ferry
        .with(|ferry| ferry.name = "other".into())
        .catch_up();
    assert_the_owner_can_dump(&trial.source);
}

/// Format 1 had no record of an index on an extension's table, so the target never got it.
#[test]
fn an_upgrade_from_format_1_brings_the_parts_of_extensions_tables() {
    let trial = Trial::started(
        "create extension hstore;
         create table queue (id int);
         alter extension hstore add table queue;
         create index due on queue (id);
         alter table queue owner to pg_monitor;
         insert into queue values (1)",
    );
    trial
        .source
        .sql("update txferry.installed set format = 1, digest = ''");
    trial.target.sql(
        r#"drop index due;
           alter table queue owner to postgres;
           delete from txferry.target_records where record like '%"name":"due"%';
           update txferry.target_records set record = replace(record, '"format":2',
             '"format":1')"#,
    );
    trial.carry();
}
