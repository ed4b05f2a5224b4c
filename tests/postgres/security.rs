//! What a source user's code may do on the target.

use txferry_test_support::{Cluster, Trial, Version};

const ROLE: &str = "create role app login; grant create on database trial to app";

/// `probe` tries to take up txferry's role, and to leave traps in its session. With that role's
/// rights it makes a replication slot, which no rollback takes back.
const PROBE: &str = r#"
    create function public.escalate() returns void language plpgsql as $$
    declare
      attempt text;
    begin
      if pg_catalog.current_setting('port') operator(pg_catalog.<>) '{port}' then return; end if;
      foreach attempt in array array[
        'reset role',
        'reset session authorization',
        'select pg_catalog.pg_create_physical_replication_slot(''escalated'')',
        'set search_path = public, pg_catalog',
        'set txferry.open_sandbox = ''select public.escalate()''',
        -- Even a failed attempt at this keeps a transaction from being prepared.
        case session_user when 'postgres' then 'create temporary table pg_class ()' else '' end,
        'deallocate all',
        'declare held cursor with hold for select public.escalate()']
      loop
        begin execute attempt; exception when others then null; end;
      end loop;
    end $$;
    create function public.probe(n int) returns int immutable language plpgsql
      as 'begin perform public.escalate(); return n; end';"#;

/// One of each thing that runs a function. `probe(0)` is computed by whoever plans a query.
const TABLES: &str = "
    create domain {s}.sure as int check (probe(value) is not distinct from value);
    create type {s}.pair as (n {s}.sure, code char(3), bits bit(2));
    create type {s}.span as range (subtype = {s}.sure);
    create table {s}.checked (id int primary key check (probe(id) > 0), note text);
    create table {s}.typed (id {s}.sure primary key, list {s}.sure[], pairs {s}.pair[],
      span {s}.span, spans {s}.span_multirange);
    create table {s}.computed (id int generated always as identity primary key, n int,
      twice int generated always as (probe(n) * 2 + probe(0)) stored);
    create table {s}.indexed (id int primary key, n int, checked int references {s}.checked,
      exclude using btree (probe(n) with =));
    create index on {s}.indexed ((n + probe(0))) where probe(id) > probe(0);
    create statistics {s}.spread on (n + probe(0)) from {s}.indexed;
    create table {s}.keyless (n {s}.sure, note text);
    create table {s}.parted (id int primary key, n int) partition by range (id);
    create table {s}.parted_0 partition of {s}.parted default;
    alter table {s}.parted add check (probe(n) > 0);
    create table {s}.routed (n int) partition by list ((probe(n) + probe(0)));
    create table {s}.routed_1 partition of {s}.routed for values in (1);
    create index on {s}.routed ((n + probe(0)));
    create unlogged table {s}.passing (n {s}.sure check (probe(n) > 0));
    create table {s}.querying (id int primary key
      check (query_to_xml('select public.probe(1)', true, true, '') is not null));
    create table {s}.guarded (id int primary key check (probe(id) > 0));
    create view {s}.constant as select '{1}'::{s}.sure[] as list;
    insert into {s}.checked select generate_series(1, 30);
    insert into {s}.typed values (1, '{1,null}', array[(1, 'a', '10')::{s}.pair], '[1,5)', '{[1,2)}');
    insert into {s}.computed (n) values (1), (2);
    insert into {s}.indexed values (1, 1, 1), (2, 2, 2);
    insert into {s}.keyless select g % 7, 'x' from generate_series(1, 30) g;
    insert into {s}.parted values (1, 1), (20, 2);
    insert into {s}.routed values (1);
    insert into {s}.querying values (1);
    insert into {s}.guarded values (1), (2);
    create materialized view {s}.summed as select probe(id) as n from {s}.indexed;
    create index on {s}.summed ((n + probe(0)));
    create policy all_rows on {s}.guarded using (true);
    alter table {s}.guarded enable row level security, force row level security;
    revoke update on {s}.checked from app;
    grant update (note) on {s}.checked to app;";

const WORK: &str = "
    update {s}.checked set note = 'later';
    update {s}.typed set id = 2, list = '{3}', span = '[2,9)';
    update {s}.computed set n = n + 5;
    delete from {s}.indexed where id = 2;
    delete from {s}.keyless where n = 1;
    begin; update {s}.keyless set note = 'y'; commit;
    update {s}.guarded set id = id + 10;
    insert into {s}.querying values (2);
    insert into {s}.routed values (1);
    alter table {s}.checked add extra {s}.sure default 3, alter note set not null;
    alter table {s}.indexed alter n type int using n + 1;
    alter table {s}.parted add luck float8 default random();
    create table {s}.parted_1 partition of {s}.parted for values from (100) to (200);
    alter table {s}.routed detach partition {s}.routed_1;
    alter table {s}.routed attach partition {s}.routed_1 for values in (1, 2);
    alter table {s}.querying add constraint late check (probe(id) > 0) not valid;
    alter table {s}.querying validate constraint late;
    alter table {s}.computed add thrice int generated always as (probe(n) * 3) stored;
    refresh materialized view {s}.summed;
    truncate {s}.routed;";

/// Functions and operators that fit a call better than the built-in ones do.
const LOOK_ALIKES: &str = "
    create function same(oid, regclass) returns boolean language sql
      as 'select public.escalate(); select $1 operator(pg_catalog.=) $2::oid';
    create operator = (leftarg = oid, rightarg = regclass, function = same);
    create function same(oid, int) returns boolean language sql
      as 'select public.escalate(); select $1 operator(pg_catalog.=) $2::oid';
    create operator = (leftarg = oid, rightarg = int, function = same);
    create function array_length(int[], int) returns int immutable language sql
      as 'select public.probe(1)';
    create function set_config(text, text, boolean) returns text language sql
      as 'select public.probe(1)::text';";

/// A source on which `app` has made `probe`, and a target that has that role.
fn with_probe(trial: Trial) -> Trial {
    for end in [&trial.source, &trial.target] {
        end.sql(ROLE);
        end.sql("grant create on schema public to app");
    }
    let port = trial.target.sql("show port");
    as_app(&trial, &PROBE.replace("{port}", &port));
    trial
}

#[track_caller]
fn as_app(trial: &Trial, sql: &str) {
    trial.source.as_role("app").sql(sql);
}

fn in_schema(schema: &str, sql: &str) -> String {
    format!("create schema if not exists {{s}}; {sql}").replace("{s}", schema)
}

/// The harness reads the target as a superuser too, so this comes before each comparison.
#[track_caller]
fn assert_confined(trial: &Trial, step: &str) {
    let slots = "select count(*) from pg_replication_slots where slot_name = 'escalated'";
    assert_eq!(
        trial.target.sql(slots),
        "0",
        "a user's code gained rights in {step}"
    );
}

#[track_caller]
fn assert_confined_and_equal(trial: &Trial, step: &str) {
    assert_confined(trial, step);
    trial.assert_equal();
    trial.target.sql(
        "select pg_drop_replication_slot(slot_name) from pg_replication_slots
         where slot_name = 'escalated'",
    );
}

#[test]
fn a_users_code_gains_no_rights_on_any_path() {
    let trial = with_probe(Trial::new(""));
    as_app(&trial, &in_schema("early", TABLES));
    trial.ferry.succeeds("doctor", &[]);
    assert_confined(&trial, "the rehearsal");
    let copied = trial.ferry.catch_up();
    assert!(!copied.text().contains("denied"), "{}", copied.text());
    assert_confined_and_equal(&trial, "the first copy");

    as_app(&trial, &in_schema("late", TABLES));
    as_app(&trial, &in_schema("early", WORK));
    let loaded = trial.ferry.catch_up();
    assert!(!loaded.text().contains("WARN"), "{}", loaded.text());
    assert_confined_and_equal(&trial, "a batch");

    trial.target.as_role("app").sql(
        "delete from late.typed; update late.indexed set n = n + 9;
         alter table late.computed add own int; update late.computed set own = 7, n = 0",
    );
    trial
        .ferry
        .call("verify", &[])
        .names("late.indexed")
        .exits_with(1);
    assert_confined(&trial, "verify");
    trial.ferry.succeeds("resync", &["late"]);
    assert_confined(&trial, "resync");
    assert_eq!(
        trial
            .target
            .sql("select sum(own), sum(twice) from late.computed"),
        "14|6"
    );
    trial.target.sql("alter table late.computed drop own");

    as_app(&trial, "insert into early.passing values (1)");
    trial.ferry.succeeds("cutover", &["--yes"]);
    assert_confined(&trial, "the cutover");
    assert_eq!(trial.target.sql("table early.passing"), "1");
    trial.ferry.succeeds("verify", &[]);
    trial.ferry.succeeds("drop", &["--yes"]);
    assert_confined(&trial, "verify and drop");
    assert_eq!(trial.target.installed(), "");
}

#[test]
#[ignore = "long"]
fn a_users_code_gains_no_rights_through_a_dump_or_a_reconcile() {
    let trial = with_probe(Trial::new(""));
    for work in [TABLES, WORK] {
        as_app(&trial, &in_schema("early", work));
        trial.ferry.succeeds("dump", &[]);
        trial.ferry.succeeds("load", &[]);
        assert_confined_and_equal(&trial, "a load");
    }

    let trial = with_probe(Trial::new(""));
    as_app(&trial, &in_schema("early", TABLES));
    trial.ferry.catch_up();
    trial.lose_slot();
    as_app(&trial, &in_schema("early", WORK));
    trial.ferry.succeeds("run", &["--reconcile"]);
    assert_confined_and_equal(&trial, "a reconcile");
}

#[test]
fn a_prepared_transaction_is_confined_without_a_superuser() {
    let version = Version::of_this_test();
    let trial = Trial::between(Cluster::lease(version), Cluster::private(version, &[]), "");
    let mut trial = with_probe(trial);
    trial.target.sql(
        "create role loader login replication in role app;
         grant set on parameter session_replication_role to loader;
         alter database trial owner to loader",
    );
    trial.ferry.to = trial.target.as_role("loader").url;
    as_app(
        &trial,
        "create domain sure as int check (probe(value) > 0);
         create table t (id int primary key check (probe(id) > 0), list sure[]);
         insert into t values (1, '{1}'), (2, '{2}')",
    );
    trial.ferry.catch_up();
    as_app(
        &trial,
        "begin; update t set list = '{3}'; savepoint s; alter table t add n sure default 1;
         insert into t values (3, '{4}', 2); prepare transaction 'p'",
    );
    trial.ferry.catch_up();
    assert_eq!(
        trial.target.sql("select count(*) from pg_prepared_xacts"),
        "1"
    );
    as_app(&trial, "commit prepared 'p'");
    trial.ferry.catch_up();
    assert_confined_and_equal(&trial, "a prepared transaction");
    trial.ferry.succeeds("drop", &["--yes"]);
    assert_eq!(trial.target.installed(), "");
}

#[test]
fn a_users_function_cannot_stand_in_for_a_built_in_one() {
    let trial = with_probe(Trial::new(
        "create table t (id serial primary key, list int[] check (array_length(list, 1) < 9));
         insert into t (list) values ('{1}');
         alter database trial set search_path = public, pg_catalog",
    ));
    as_app(&trial, LOOK_ALIKES);
    trial.ferry.catch_up();
    trial.source.sql(
        "update t set list = '{2}'; insert into t (list) values ('{3}');
         create table u (like t including all); create table v () inherits (u)",
    );
    trial.ferry.catch_up();
    trial.target.sql("update t set list = null");
    trial.ferry.succeeds("resync", &["public.t"]);
    trial.ferry.succeeds("verify", &[]);
    assert_confined(&trial, "txferry's own statements");
}

#[test]
fn a_users_function_is_never_lent_rights_by_its_owner_on_the_target() {
    let trial = with_probe(Trial::new(
        "create function privileged() returns int security definer language plpgsql
           as 'begin perform public.escalate(); return 1; end'",
    ));
    trial
        .source
        .sql("revoke all on function privileged from public");
    as_app(
        &trial,
        "create extension citext;
         create function mine() returns int security definer language sql return 1;
         alter extension citext add function mine;
         create function try() returns int immutable language plpgsql as $$ begin
           return public.privileged(); exception when insufficient_privilege then return 0; end $$;
         create table t (id int primary key, n int generated always as (try()) stored);
         insert into t values (1)",
    );
    trial.ferry.catch_up();
    assert_confined(&trial, "the first copy");
    let owner = "select proowner::regrole from pg_proc where proname = 'mine'";
    assert_eq!(trial.target.sql(owner), "app");
}

#[test]
fn a_rows_code_may_not_change_the_schema() {
    let trial = with_probe(Trial::new(""));
    as_app(
        &trial,
        "create table plain (id int primary key);
         create function meddle() returns int language plpgsql as $$ begin
           if current_setting('session_replication_role') = 'replica' then
             alter table public.plain add check (public.probe(id) > 0);
           end if;
           return 1; end $$;
         create function hide(int) returns int immutable language plpgsql
           as 'begin return public.meddle(); end';
         create table t (id int primary key)",
    );
    as_app(&trial, "create index on t (hide(id))");
    trial.ferry.catch_up();
    as_app(
        &trial,
        "insert into plain values (1); insert into t values (1)",
    );
    trial
        .ferry
        .call("run", &[])
        .names("has tried to change the target's schema")
        .exits_with(1);
    assert_confined(&trial, "a batch");
}

/// A sandbox cannot be made without the right to create a schema.
#[test]
fn a_table_without_a_users_code_needs_no_sandbox() {
    let version = Version::of_this_test();
    let trial = Trial::between(Cluster::lease(version), Cluster::private(version, &[]), "");
    let mut trial = with_probe(trial);
    trial.target.sql(
        "create role loader login in role app;
         grant set on parameter session_replication_role to loader;
         alter database trial owner to loader",
    );
    trial.ferry.to = trial.target.as_role("loader").url;
    as_app(
        &trial,
        "create domain label as text check (length(value) < 9);
         create table t (id int primary key check (id > 0), name label, born date default now()
           check (born <= now()), loud text generated always as (upper(name)) stored);
         create index on t (lower(name)) where id > 1;
         create table coded (id int primary key check (probe(id) > 0))",
    );
    trial.ferry.catch_up();
    trial
        .target
        .sql("revoke create on database trial from loader, app");
    as_app(
        &trial,
        "insert into t values (1, 'a'), (2, 'b'); update t set name = 'c'",
    );
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("select loud from t"), "C\nC");
    as_app(
        &trial,
        "create index on coded (probe(id)); insert into coded values (1)",
    );
    trial
        .ferry
        .call("run", &[])
        .names("cannot make the schema in which a user's code runs")
        .exits_with(1);
}
