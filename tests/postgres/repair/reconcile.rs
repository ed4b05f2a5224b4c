//! `txferry run --reconcile`. The cases run through it too, after a lost slot.

use txferry_test_support::{Background, Trial};

use super::{AT_THE_GATE, GATED, GATED_COLUMN, Mark, churn, restore_backup, shut, table};

fn from_a_backup(setup: &str) -> Trial {
    let trial = Trial::new(setup);
    restore_backup(&trial.source, &trial.target);
    trial
}

#[test]
fn a_restored_backup_gets_what_has_changed_and_is_told_what() {
    let trial = from_a_backup(&format!(
        "{} {} create view report as select id, note from t;
         create index by_note on t (note); create materialized view total as select count(*) from t;
         create table parts (id int, check (id > 0)) partition by range (id); create index on parts (id);
         create table parts_1 partition of parts for values from (1) to (10);
         create table parts_rest partition of parts default; insert into parts values (1), (15);
         create function twice(n int) returns int language sql immutable as 'select 2 * n';
         create table nullable as select 1 as id, null::int as n",
        table("t", 5000, ""),
        table("same", 10, "")
    ));
    let mark = Mark::now(&trial.target);
    trial.source.sql(&format!(
        "{} insert into t values (9000); refresh materialized view total;
         alter table t add n int default 7; drop view report; create view report as select n from t;
         drop index by_note; create unique index by_note on t (note, id);
         delete from parts where id = 15;
         create table parts_2 partition of parts for values from (10) to (20);
         insert into parts values (15);
         drop function twice; create function twice(n int) returns int8 language sql as 'select 2';
         update nullable set n = 1; alter table nullable alter n set not null;
         comment on table same is 'as it was'; grant select on same to public; {}",
        churn("t"),
        table("later", 10, "")
    ));
    trial.refuses(&trial.ferry, "run", "--reconcile");
    trial
        .ferry
        .succeeds("run", &["--reconcile"])
        .names("rows of public.t: 2 deleted, 3 inserted")
        .names("making the table public.later")
        .names("remaking the view public.report")
        .names("altering the table public.same");
    trial.assert_equal();
    assert_eq!(mark.rows_written_since("t"), 3);
    trial.source.sql(&churn("later"));
    trial.carry();
    let again = trial
        .ferry
        .succeeds("run", &["--reconcile"])
        .names("no row differed");
    assert!(!again.text().contains("ing the "), "{again:?}");
}

#[test]
fn nothing_that_is_the_targets_own_is_dropped() {
    let trial =
        from_a_backup(&(table("t", 10, "") + "create view report as select id, note from t"));
    trial.target.sql(
        "create table mine as select 1 as id; create index my_index on t (note);
         alter table t add seen text; update t set seen = id; create view my_view as table report",
    );
    trial.source.sql(&format!(
        "{} drop view report; create view report as select note from t",
        churn("t")
    ));
    let refusal = trial.ferry.call("run", &["--reconcile"]).exits_with(1);
    refusal
        .names("public.my_view")
        .names("txferry skip public.report");
    trial.ferry.succeeds("drop", &["--yes"]);
    trial.target.sql("drop view my_view");
    trial
        .ferry
        .succeeds("run", &["--reconcile"])
        .names("the table public.mine stays")
        .names("the index public.my_index stays")
        .names("the column public.t.seen stays");
    assert_eq!(
        trial.target.sql("select note, seen from t where id = 1"),
        "changed|1"
    );
    trial
        .target
        .sql("drop table mine; drop index my_index; alter table t drop seen");
    trial.assert_equal();
}

/// Nothing tells what the source has dropped or renamed since a backup from the target's own.
#[test]
fn what_a_backup_has_too_many_is_kept_out_of_the_way() {
    let trial = from_a_backup(
        "create extension citext; create table t (id int primary key, name citext, old_name text);
         insert into t values (1, 'a', 'kept'); create table days (day int) partition by range (day);
         create table days_1 partition of days for values from (1) to (2); insert into days values (1)",
    );
    trial.source.sql(
        "create schema addons; alter extension citext set schema addons;
         alter table t rename old_name to new_name; alter table t alter new_name set not null;
         alter table t rename constraint t_pkey to t_key; drop table days_1;
         create table days_rest partition of days default; insert into days values (1), (1)",
    );
    let outcome = trial.ferry.succeeds("run", &["--reconcile"]);
    outcome.names("detaching the table public.days_1");
    assert_eq!(
        trial.target.sql("select old_name, day from t, days_1"),
        "kept|1"
    );
    trial
        .target
        .sql("drop table days_1; alter table t drop old_name");
    trial.assert_equal();
}

#[test]
fn a_partition_that_is_excluded_stays_attached() {
    let trial = from_a_backup(
        "create table days (day int) partition by range (day);
         create table days_1 partition of days for values from (1) to (2); insert into days values (1)",
    );
    trial
        .ferry
        .succeeds("run", &["--reconcile", "--exclude", "public.days_1"]);
    trial.assert_equal();
}

#[test]
fn a_lost_slot_names_it_and_only_the_command_line_gives_it() {
    let trial = Trial::started(&(table("t", 1000, "") + "create table gone (id int)"));
    trial
        .source
        .sql("begin; insert into t values (5000); prepare transaction 'p'");
    trial.ferry.catch_up();
    let events_read = trial.ferry.status()["events_read"].as_u64();
    trial.lose_slot();
    trial.source.sql(&format!(
        "commit prepared 'p'; drop table gone; {}",
        churn("t")
    ));
    let mark = Mark::now(&trial.target);
    let variable = ("TXFERRY_RECONCILE".to_owned(), "true".to_owned());
    let service = trial.ferry.with(|ferry| ferry.environment.push(variable));
    trial.refuses(&service, "run", "--reconcile");
    trial
        .ferry
        .succeeds("run", &["--reconcile"])
        .names("dropping the table public.gone");
    trial.assert_equal();
    assert_eq!(mark.rows_written_since("t"), 3);
    assert!(trial.ferry.status()["events_read"].as_u64() >= events_read);
}

#[test]
fn a_dropped_publication_and_disabled_triggers_are_mended() {
    let trial = Trial::started(&table("t", 100, ""));
    trial.source.sql(&format!(
        "select format('alter event trigger %I disable', evtname) from pg_event_trigger \\gexec
         drop publication txferry_trial; alter table t add n int default 1; {}",
        churn("t")
    ));
    trial.refuses(&trial.ferry, "run", "--reconcile");
    trial.ferry.succeeds("run", &["--reconcile"]);
    trial
        .source
        .sql("alter table t drop n; delete from t where id = 9");
    trial.carry();
}

#[test]
fn one_that_is_killed_goes_on_with_the_next_run_and_drop_undoes_none_of_it() {
    for is_dropped in [false, true] {
        let trial = from_a_backup(&(GATED.to_owned() + &table("slow", 100, GATED_COLUMN)));
        trial.source.sql("insert into slow values (500)");
        {
            let _gate = shut(&trial.target);
            let _runner = Background::start(&mut trial.ferry.command("run", &["--reconcile"]));
            trial.target.wait_until("the rows wait", AT_THE_GATE);
        }
        if is_dropped {
            trial.ferry.succeeds("drop", &["--yes"]);
            assert!(trial.target.holds("select count(*) >= 100 from slow"));
        } else {
            trial.carry();
        }
    }
}

/// Such a backup has txferry's own schema, event triggers and publication.
#[test]
fn a_backup_of_a_source_that_is_being_replicated_will_do() {
    let trial = Trial::started(&(table("t", 100, "") + "create table keyless as select 1 as n"));
    let second = trial.target_cluster.create("second", "");
    restore_backup(&trial.source, &second);
    trial.source.sql(&(churn("t") + "alter table t add n int"));
    let ferry = trial.ferry.with(|ferry| {
        ferry.to = second.url.clone();
        ferry.name = "second".into();
    });
    ferry.succeeds("run", &["--reconcile"]);
    trial
        .source
        .sql("alter table t drop n; update keyless set n = 2");
    ferry.catch_up();
    txferry_test_support::assert_equal(&trial.source, &second);
}
