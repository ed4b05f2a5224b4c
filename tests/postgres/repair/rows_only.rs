//! `txferry run --rows-only`, into a schema that the target's owner keeps.

use txferry_test_support::Trial;

use super::{Mark, churn, table};

fn with_schemas(source: &str, target: &str) -> Trial {
    let trial = Trial::new(source);
    trial.target.sql(target);
    trial
}

#[track_caller]
fn assert_same(trial: &Trial, query: &str) {
    trial.ferry.catch_up();
    assert_eq!(trial.source.sql(query), trial.target.sql(query));
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn values_are_cast_and_the_targets_schema_and_values_stay() {
    let trial = with_schemas(
        "create type mood as enum ('calm');
         create table t (id serial primary key, note text, price numeric(6, 2), at timestamp, mood mood);
         insert into t select g, g, 1.5, '2020-01-01', 'calm' from generate_series(1, 100) g;
         create table keyless as select 2.5::numeric(4, 1) as price from generate_series(1, 30);
         create view report as table t",
        "create table t (seen date, mood text, at timestamptz, price numeric(12, 4), note varchar(50),
                         id bigint primary key) partition by range (id);
         create table t_low partition of t for values from (minvalue) to (50);
         create table t_high partition of t default; create index on t (seen);
         create table keyless (price numeric(8, 3)); create table mine (t bigint references t)",
    );
    let schema = "select count(*) from pg_class where relnamespace = 'public'::regnamespace";
    let before = trial.target.sql(schema);
    let rows = "select id, note, price::float8, at::date, mood from t order by id";
    trial.ferry.succeeds("doctor", &["--rows-only"]);
    trial.ferry.succeeds("run", &["--rows-only"]);
    trial.target.sql("update t set seen = '2020-02-02'");
    trial.source.sql(&format!(
        "{} update t set id = 500 where id = 3; create index on t (note); drop view report;
         update keyless set price = 3 where ctid < '(0,20)'",
        churn("t")
    ));
    assert_same(&trial, rows);

    trial.target.sql("update t set price = 1.5001 where id = 4");
    trial
        .ferry
        .call("verify", &[])
        .exits_with(1)
        .names("public.t");
    let mark = Mark::now(&trial.target);
    trial.ferry.succeeds("resync", &["t"]);
    assert_eq!(mark.rows_written_since("t"), 1);
    assert!(
        trial
            .target
            .holds("select seen is not null from t where id = 4")
    );

    trial
        .source
        .sql("truncate t; insert into t (note) values ('only')");
    assert_same(&trial, rows);
    trial.ferry.succeeds("cutover", &["--yes"]);
    trial.ferry.succeeds("drop", &["--yes"]);
    assert_eq!(trial.target.sql(schema), before);
}

#[test]
#[ignore = "long"]
fn the_sources_partitions_need_no_counterparts() {
    let trial = with_schemas(
        "create table t (id int primary key, note text) partition by range (id);
         create table t_0 partition of t for values from (minvalue) to (10);
         create table t_1 (note text, id int not null);
         alter table t attach partition t_1 for values from (10) to (20);
         insert into t select g, g from generate_series(1, 19) g",
        "create table t (id int primary key, note text)",
    );
    trial.ferry.succeeds("run", &["--rows-only"]);
    for work in [
        &churn("t"),
        "update t set id = 0 where id = 15",
        "create table t_2 partition of t default; insert into t values (25)",
        "truncate t_1; insert into t values (11, 'again')",
        "drop table t_0",
        "drop table t_1, t_2",
    ] {
        trial.source.sql(work);
        assert_same(&trial, "select id, note from t order by id");
    }
}

#[test]
#[ignore = "long"]
fn a_new_column_or_table_waits_for_the_owner_and_then_gets_its_old_values() {
    let trial = with_schemas(
        &table("t", 10, ""),
        "create table t (id int primary key, note text)",
    );
    trial.ferry.succeeds("run", &["--rows-only"]);
    trial.source.sql("alter table t add n int default 7");
    trial
        .ferry
        .call("run", &[])
        .exits_with(1)
        .names("lacks its column n");
    trial.target.sql("alter table t add n int");
    assert_same(&trial, "table t order by id");

    trial
        .source
        .sql("alter table t alter n type bigint using n * 2");
    assert_same(&trial, "table t order by id");

    trial.source.sql(&table("later", 5, ""));
    trial
        .ferry
        .call("run", &[])
        .exits_with(1)
        .names("txferry skip public.later");
    trial
        .target
        .sql("create table later (id int primary key, note text)");
    assert_same(&trial, "table later order by id");
}

#[test]
fn a_target_that_does_not_fit_is_refused_and_one_with_rows_needs_a_reconcile() {
    let trial = with_schemas(
        &(table("t", 10, "") + &table("u", 1, "")),
        "create table t (id int)",
    );
    let ferry = trial.ferry.with_flags(&["--rows-only"]);
    trial
        .refuses(&ferry, "run", "lacks its column note")
        .names("public.u: the target lacks it");
    trial.target.sql(&format!(
        "alter table t add note text; {}",
        table("u", 3, "")
    ));
    trial.refuses(&ferry, "run", "--reconcile");
    ferry.succeeds("run", &["--reconcile"]);
    assert_same(&trial, "table u");
}

#[test]
fn a_replication_changes_over_only_with_a_reconcile() {
    let trial = Trial::started(&table("t", 10, ""));
    trial.target.sql("alter table t alter id type bigint");
    trial.source.sql(&churn("t"));
    let ferry = trial.ferry.with_flags(&["--rows-only"]);
    trial.refuses(&ferry, "run", "--reconcile");
    ferry.succeeds("run", &["--reconcile"]);
    trial.source.sql(&churn("t"));
    assert_same(&trial, "table t order by id");
}
