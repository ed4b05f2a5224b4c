//! A first copy that goes on after a kill, a lost connection or an error.

use txferry_test_support::{Background, Proxy, Trial, wait_for};

use super::{AT_THE_GATE, GATED, GATED_COLUMN, Mark, churn, shut, table};

const ROWS: u32 = 2000;

fn with_tables(names: &[&str], more: &str) -> Trial {
    let tables: String = names.iter().map(|name| table(name, ROWS, "")).collect();
    Trial::new(&format!(
        "{GATED} {} {tables} {more}",
        table("slow", 10, GATED_COLUMN)
    ))
}

/// Kills a first copy when all but the table `slow` is copied.
fn kill_at_the_gate(trial: &Trial) {
    let _gate = shut(&trial.target);
    let _runner = trial.ferry.follow();
    trial.target.wait_until("the copy waits", AT_THE_GATE);
}

#[test]
fn finished_tables_stay_whatever_ddl_came_between() {
    let trial = with_tables(
        &[
            "added",
            "renamed",
            "left_hand",
            "right_hand",
            "narrowed",
            "retyped",
            "dropped",
            "moved",
        ],
        "create type mood as enum ('sad'); alter table added add mood mood default 'sad';
         update right_hand set note = 'right'; alter table narrowed add gone int not null default 1;
         create view over_narrowed as select id, gone from narrowed;
         create table keyless as select g % 3 as n from generate_series(1, 90) g",
    );
    kill_at_the_gate(&trial);
    let mark = Mark::now(&trial.target);
    trial.source.sql(&format!(
        "{} {} alter table added add n int not null default 7;
         alter type mood rename value 'sad' to 'blue'; alter type mood add value 'glad';
         alter table renamed rename to other; alter table other rename note to remark;
         alter table left_hand rename to spare; alter table right_hand rename to left_hand;
         alter table spare rename to right_hand;
         drop view over_narrowed; alter table narrowed drop gone;
         create view over_narrowed as select id from narrowed;
         alter table retyped alter note type int using id;
         drop table dropped; create schema far; alter table moved set schema far;
         delete from keyless where ctid = '(0,1)'; insert into keyless values (1); {}",
        churn("added"),
        churn("slow"),
        table("later", 5, "")
    ));
    trial.carry().names("goes on from what the target has");
    assert_eq!(mark.rows_written_since("added"), 2);
    assert_eq!(mark.rows_written_since("keyless"), 0);
    for table in ["other", "left_hand", "right_hand", "narrowed", "far.moved"] {
        assert_eq!(mark.rows_written_since(table), 0, "{table}");
    }
}

/// A low fill factor makes the table large enough for several ranges.
#[test]
#[ignore = "long"]
fn the_finished_parts_of_a_large_table_stay() {
    let trial = Trial::new(&format!(
        "{GATED} create table big (id int primary key, note text,
           ok boolean generated always as (gated(id, 39000)) stored) with (fillfactor = 10);
         insert into big select g, repeat('x', 800) from generate_series(1, 40000) g"
    ));
    {
        let _gate = shut(&trial.target);
        let mut runner = trial.ferry.follow();
        trial.arrives(&mut runner, "select count(*) > 25000 from big");
    }
    let mark = Mark::now(&trial.target);
    trial.source.sql(&format!(
        "{} update big set id = id + 50000 where id between 10 and 20;
         update big set id = -id where id > 39990",
        churn("big")
    ));
    trial.carry();
    assert!(mark.rows_written_since("big") < 15_000);
}

#[test]
fn finished_indexes_stay() {
    let trial = Trial::new(&format!(
        "{GATED} {} create index by_note on t (note); create index waits on t (gated(id))",
        table("t", ROWS, "")
    ));
    let files = "select relfilenode from pg_class where relname in ('t', 'by_note') order by 1";
    let before = {
        let _gate = shut(&trial.target);
        let mut runner = trial.ferry.follow();
        trial.arrives(&mut runner, "select to_regclass('by_note') is not null");
        trial.target.sql(files)
    };
    trial.source.sql(&churn("t"));
    trial.carry();
    assert_eq!(trial.target.sql(files), before);
}

/// The killed copy's session still waits at the gate, with all its rows sent.
#[test]
fn a_session_that_outlives_its_copy_commits_nothing() {
    let mut trial = Trial::new(&format!(
        "{GATED} create table slow (id int {GATED_COLUMN}); insert into slow values (1)"
    ));
    let proxy = Proxy::to(trial.target_cluster.port());
    trial.ferry.to = proxy.url(&trial.target.url);
    let gate = shut(&trial.target);
    let runner = trial.ferry.follow();
    trial.target.wait_until("the copy waits", AT_THE_GATE);
    let waiting = "select pid from pg_stat_activity where wait_event = 'advisory'";
    let first = trial.target.sql(waiting);
    proxy.set_stalled(true);
    drop(runner);
    // The sessions that held the locks end, as they would when the server noticed.
    trial.target.sql(&format!(
        "select pg_terminate_backend(pid) from pg_stat_activity
         where application_name like 'txferry%' and pid <> {first}"
    ));
    let mut runner = trial
        .ferry
        .with(|ferry| ferry.to = trial.target.url.clone())
        .follow();
    wait_for("the next copy waits", || {
        let pids = trial.target.sql(waiting);
        !pids.is_empty() && pids != first
    });
    drop(gate);
    trial.settle(&mut runner);
}

#[test]
fn a_lost_connection_keeps_what_is_copied() {
    let trial = with_tables(&["t"], "");
    let gate = shut(&trial.target);
    let mut runner = trial.ferry.follow();
    trial.target.wait_until("the copy waits", AT_THE_GATE);
    let mark = Mark::now(&trial.target);
    trial.source.sql(&churn("t"));
    trial.target.sql(
        "select pg_terminate_backend(pid) from pg_stat_activity where wait_event = 'advisory'",
    );
    drop(gate);
    trial.settle(&mut runner);
    assert_eq!(mark.rows_written_since("t"), 2);
}

const NEEDS_A_SETTING: &str = "
    create function tenant(int) returns text language plpgsql immutable
      as 'begin return current_setting(''app.tenant''); end';
    set app.tenant = 'north';
    create table site (id int, tenant text generated always as (tenant(id)) stored);
    insert into site values (1);";

#[test]
fn an_error_frees_the_source_and_keeps_the_targets_rows_until_it_is_put_right() {
    let trial = Trial::new(&(table("t", ROWS, "") + NEEDS_A_SETTING));
    let failure = trial.ferry.call("run", &[]).exits_with(1);
    failure
        .names("next run goes on")
        .names("txferry skip public.site");
    assert_eq!(trial.source.installed(), "");
    let mark = Mark::now(&trial.target);
    trial.source.sql(&churn("t"));
    trial
        .target
        .sql("alter database trial set app.tenant = north");
    trial.ferry.catch_up();
    assert_eq!(trial.source.contents(), trial.target.contents());
    assert_eq!(mark.rows_written_since("t"), 2);
}

#[test]
fn a_copy_that_has_given_up_its_slot_does_not_take_anothers_and_can_be_dropped() {
    let trial = Trial::new(&(table("t", ROWS, "") + NEEDS_A_SETTING));
    trial.ferry.call("run", &[]).exits_with(1);
    let other = trial.ferry.with(|ferry| ferry.state.push("other"));
    other.succeeds("dump", &[]);
    trial.refuses(&trial.ferry, "run", "already has a replication");
    let with_both_ends = trial.ferry.call("drop", &["--yes"]);
    with_both_ends.names("another target or dump").exits_with(1);
    let mut drop_target = txferry_test_support::txferry();
    drop_target.env("HOME", trial.ferry.folder());
    drop_target.args([
        "drop",
        "--yes",
        "--name",
        "trial",
        "--to",
        &trial.target.url,
    ]);
    txferry_test_support::run(&mut drop_target, "").succeeded();
    assert!(trial.target.holds("select to_regclass('t') is null"));
    assert_eq!(trial.target.installed(), "");
    other.succeeds("dump", &[]);
}

#[test]
fn a_load_goes_on_from_its_finished_ranges() {
    let trial = with_tables(&["t"], "create table keyless as select 1 as n");
    trial.ferry.succeeds("dump", &[]);
    {
        let _gate = shut(&trial.target);
        let _loader = Background::start(&mut trial.ferry.command("load", &[]));
        trial.target.wait_until("the copy waits", AT_THE_GATE);
    }
    let mark = Mark::now(&trial.target);
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
    assert_eq!(mark.rows_written_since("t"), 0);
}

#[test]
#[ignore = "long"]
fn a_long_copy_lets_the_source_discard_its_wal() {
    let trial = with_tables(&["t"], "");
    let gate = shut(&trial.target);
    let mut runner = trial.ferry.follow();
    trial.target.wait_until("the copy waits", AT_THE_GATE);
    trial.source.sql(&(churn("t") + &table("later", 10, "")));
    crate::stress::assert_wal_released(&trial, &mut runner);
    drop(gate);
    trial.settle(&mut runner);
}
