//! Schema changes that a case cannot show: concurrent ones, hostile ones, and what must not harm
//! the source.

use std::fs;
use std::path::Path;

use txferry_test_support::{Cluster, Trial, Version};

/// The cases that leave the most kinds of object behind.
const RICH_CASES: [&str; 6] = [
    "types-and-domains",
    "partitioned-parts",
    "inheritance-changes",
    "columns-and-sequences",
    "owners-and-privileges",
    "rare-objects",
];

fn case(name: &str, file: &str) -> String {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/cases/schema")
            .join(name)
            .join(file),
    )
    .unwrap()
}

#[test]
#[ignore = "long"]
fn a_first_copy_makes_what_a_history_left_also_on_a_newer_version() {
    for name in RICH_CASES {
        let [source, target] = [Version::Usual, Version::Newest].map(Cluster::lease);
        let history = case(name, "setup.sql") + &case(name, "work.sql");
        let mut trial = Trial::between(source, target, &history);
        trial.source.is_restorable = !history.contains("-- unrestorable");
        // A first copy refreshes each materialized view, so the source's must be current.
        trial.source.sql(
            "select format('refresh materialized view %I.%I', schemaname, matviewname)
             from pg_matviews \\gexec",
        );
        trial.carry();
        trial.ferry.succeeds("verify", &[]);
    }
}

#[test]
fn an_old_snapshot_undoes_nobodys_ddl() {
    let trial = Trial::started(
        "create table t (id int primary key, a int, gone int); insert into t values (1, 1, 1)",
    );
    let mut late = trial.source.session();
    late.sql("begin isolation level repeatable read; select 1");
    trial.source.sql(
        "alter table t add column b int default 2;
         alter table t rename a to z;
         alter table t drop column gone;
         comment on table t is 'kept';
         create index on t (z);
         alter table t rename to u",
    );
    late.sql(
        "alter table u add column c float8 default random();
         insert into u values (2, 2, 2, 2);
         commit",
    );
    trial.carry();
}

#[test]
fn an_old_snapshot_may_alter_a_table_that_it_cannot_see() {
    let trial = Trial::started("");
    let mut late = trial.source.session();
    late.sql("begin isolation level repeatable read; select 1");
    trial
        .source
        .sql("create table t (id int primary key, a int); insert into t values (1, 1)");
    late.sql(
        "alter table t add column b int default 3;
         alter table t alter a type bigint using a + 1;
         insert into t values (2);
         commit",
    );
    trial.carry();
}

#[test]
fn commands_that_take_no_lock_on_each_other_both_arrive() {
    let trial =
        Trial::started("create table t (id int primary key, a int); create view v as table t");
    let mut open = trial.source.session();
    open.sql("begin; comment on column t.a is 'mine'; alter table t alter id set statistics 7");
    trial.source.sql("grant select on t to public; drop view v");
    open.sql("commit");
    trial.carry();
}

#[test]
fn serializable_migrations_do_not_fail_each_other() {
    let trial = Trial::started(
        "create table a (id int primary key, x int); create table b (id int primary key, x int)",
    );
    let mut sessions = [trial.source.session(), trial.source.session()];
    for step in [
        "begin isolation level serializable",
        "alter table @ drop column x",
        "create table @_log (n int)",
        "commit",
    ] {
        for (session, table) in sessions.iter_mut().zip(["a", "b"]) {
            session.sql(&step.replace('@', table));
        }
    }
    trial.carry();
}

#[test]
fn the_triggers_lend_a_user_no_rights() {
    let trial = Trial::new(
        "create role guest login;
         create schema yard authorization guest;
         create table ledger (id int)",
    );
    trial.target.sql("create role guest");
    trial.carry();
    // Each trap raises if it runs as anyone else, which the triggers would report, and the load
    // would stop.
    trial.source.as_role("guest").sql(
        r#"create function yard.trap() returns int language plpgsql immutable as $$ begin
             if current_user <> 'guest' and session_user = 'guest' then
               raise 'ran as %', current_user;
             end if;
             perform pg_catalog.pg_logical_emit_message(true, 'txferry', e'9\tforged\n')
               where session_user = 'guest';
             return 1; end $$;
           create type yard.mood as enum ('calm');
           create function yard.say(yard.mood) returns text language sql return yard.trap()::text;
           create cast (yard.mood as text) with function yard.say as implicit;
           create function yard.format(text, yard.mood) returns text
             language sql return yard.trap()::text;
           create function yard.age(xid) returns int language sql return yard.trap();
           set search_path = yard, pg_catalog;
           create temp table pg_class (oid oid);
           create temp table notes (id int);
           select set_config('txferry.' || name, 'x''); drop table ledger; --', false)
             from unnest(array['busy', 'pending', 'since', 'depth', 'noted']) name;
           create table "a""; drop table ledger; --" (id int primary key,
             "$$ '{view} %s\" mood default 'calm');
           alter table "a""; drop table ledger; --" enable row level security,
             force row level security;
           create policy anyone on "a""; drop table ledger; --" using (trap() = 1);
           insert into "a""; drop table ledger; --" values (1);
           create index on "a""; drop table ledger; --" ((id + trap()));
           create statistics shape on (id * trap()) from "a""; drop table ledger; --";
           set txferry.busy = '(0,1)';
           alter table "a""; drop table ledger; --" add column luck float8 default random();
           create materialized view "m'; --" as select 'calm'::mood as v, 1 as n;
           create index on "m'; --" ((n + trap()));
           refresh materialized view "m'; --";
           comment on schema yard is $c$ '; drop table ledger; $$ \ $c$"#,
    );
    let outcome = trial.carry();
    assert!(
        !outcome.text().contains("materialized view"),
        "{}",
        outcome.text()
    );
}

#[test]
fn dropped_and_reassigned_owners_are_followed_or_named() {
    let trial = Trial::new(
        "create role leaver;
         create role heir;
         create table kept (id int);
         grant select on kept to leaver",
    );
    trial.target.sql("create role leaver; create role heir");
    trial.carry();
    trial.source.sql(
        "create table gone (id serial);
         alter table gone owner to leaver;
         create policy theirs on kept to leaver, heir using (true);
         alter default privileges for role leaver grant select on tables to heir;
         drop owned by leaver",
    );
    trial.carry();
    trial
        .source
        .sql("alter table kept owner to leaver; reassign owned by leaver to heir");
    trial.ferry.catch_up();
    trial.ferry.call("verify", &[]).names("kept").exits_with(1);
}

#[test]
fn a_materialized_view_that_comes_out_otherwise_is_named() {
    let trial = Trial::started("");
    trial.source.sql(
        "set timezone = 'Asia/Tokyo';
         create materialized view local as select timestamptz '2020-01-01 20:00+00'::date,
           now() > '2020-01-01' as later;
         create materialized view lucky as select random()",
    );
    let outcome = trial.ferry.catch_up().names("public.lucky");
    assert!(
        !outcome.text().contains("public.local"),
        "{}",
        outcome.text()
    );
}

#[test]
fn a_table_without_any_identity_is_refused_unless_it_is_excluded() {
    let trial = Trial::on(
        Version::Newest,
        "create table tile (side int, area int generated always as (side * side) virtual);
         insert into tile values (1)",
    );
    trial.refuses(&trial.ferry, "run", "tile");
    trial.ferry.succeeds("run", &["--exclude", "public.tile"]);
    trial
        .source
        .sql("update tile set side = 2; delete from tile");
}

#[test]
fn a_users_event_trigger_may_run_ddl_of_its_own() {
    let trial = Trial::started(
        "create function guard() returns event_trigger language plpgsql as $$ declare made record;
           begin
           for made in select * from pg_event_trigger_ddl_commands()
             where command_tag = 'CREATE TABLE' and schema_name = 'public' loop
             execute format('alter table %s enable row level security', made.object_identity);
             execute format('comment on table %s is ''guarded''', made.object_identity);
           end loop; end $$;
         create event trigger a_guard on ddl_command_end when tag in ('CREATE TABLE')
           execute function guard()",
    );
    trial.source.sql(
        "create table t (id serial, n int check (n > 0), unique (n));
         insert into t (n) values (1);
         update t set n = 2",
    );
    trial.carry();
}

#[test]
fn what_is_not_carried_is_named() {
    let trial =
        Trial::started("create type span as range (subtype = int, multirange_type_name = spans)");
    trial.source.sql(
        "comment on type spans is 'many'; comment on function pg_backend_pid is 'mine';
         revoke execute on function pg_sleep from public",
    );
    trial
        .ferry
        .catch_up()
        .names("spans")
        .names("pg_backend_pid")
        .names("pg_sleep");
    trial.ferry.call("doctor", &[]).names("pg_sleep");
}

#[test]
fn the_targets_own_objects_stop_a_drop_rather_than_vanish() {
    let trial = Trial::started("create table t (id int primary key)");
    trial.target.sql("create view report as table t");
    trial.source.sql("drop table t cascade");
    trial.ferry.call("run", &[]).names("report").exits_with(1);
    trial.target.sql("drop view report");
    trial.carry();
}

#[test]
fn functions_may_rely_on_the_applications_own_search_path() {
    const PATH: &str = "set search_path = app, addons;";
    let trial = Trial::on(
        Version::Usual,
        &format!(
            "create schema app;
             create schema addons;
             create extension unaccent schema addons;
             {PATH}
             create table article (id int primary key, code text, title text);
             create table label (code text primary key, text text);
             insert into label values ('a', 'Apple');
             create function text_of(text) returns text language sql immutable
               as 'select text from label where code = $1';
             create function plain(text) returns text language sql immutable
               as 'select lower(unaccent($1))';
             alter table article add label text generated always as (text_of(code)) stored;
             create index on article (plain(title));
             insert into article values (1, 'a', 'Étude')"
        ),
    );
    for work in [
        "select",
        "insert into article values (2, 'a', 'Über');
         update article set title = 'Año' where id = 1",
        "alter table article add luck float8 default random();
         create materialized view titles as select plain(title) from article",
    ] {
        trial.source.sql(&format!("{PATH} {work}"));
        trial.ferry.catch_up();
        let rows = format!("{PATH} table article order by id");
        assert_eq!(trial.source.sql(&rows), trial.target.sql(&rows));
        trial.ferry.succeeds("verify", &[]);
    }
}
