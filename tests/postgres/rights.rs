//! Roles that are no superusers, as on hosted servers, and users who meddle with what txferry has
//! installed.

use txferry_test_support::{Database, Ferry, Trial, Version};

const LEDGER: &str = "create table ledger (id int primary key, note text);
    insert into ledger values (1, 'a'), (2, 'b');";

/// A hosted service's administrator, who owns the database and may replicate.
const ADMINISTRATOR: &str = "create role app login replication; alter database trial owner to app;
    grant create on schema public to app;
    grant set on parameter session_replication_role to app;";

/// A trial in which txferry connects as `app` at both ends. `setup` runs as a superuser.
fn hosted(setup: &str) -> Trial {
    let mut trial = Trial::new(&format!("{ADMINISTRATOR} {setup}"));
    trial.target.sql(ADMINISTRATOR);
    trial.ferry.from = trial.source.as_role("app").url;
    trial.ferry.to = trial.target.as_role("app").url;
    trial
}

/// A started trial with a user, `guest`, who owns the schema `yard` and nothing else.
fn with_guest() -> (Trial, Database) {
    let trial = Trial::new("create role guest login; create schema yard authorization guest");
    trial.target.sql("create role guest");
    trial.ferry.catch_up();
    let guest = trial.source.as_role("guest");
    (trial, guest)
}

fn published(source: &Database) -> String {
    source.sql(
        "select string_agg(tablename, ' ' order by tablename) from pg_publication_tables
         where schemaname <> 'txferry'",
    )
}

#[track_caller]
fn stops(ferry: &Ferry, cause: &str) {
    ferry.call("run", &[]).names(cause).exits_with(1);
}

#[test]
fn no_setting_hides_a_users_ddl() {
    let (trial, guest) = with_guest();
    // The function runs in the middle of a rewrite. It forges or clears every setting, and runs a
    // command of its own that would take the outer one's changes for sent.
    guest.sql(
        "create function yard.meddle(int) returns int language plpgsql as $$ begin
           perform set_config('txferry.' || name, value, false) from (values
             ('pending', ''), ('place', ''), ('depth', '0'), ('since', '4000000000'),
             ('noted', '4000000000'), ('busy', '(0,1)'), ('extension_commands', '(0,1) ')
           ) forged (name, value);
           comment on schema yard is 'meddled';
           perform set_config('txferry.place', '(0,1)', false);
           return $1 * 10; end $$;
         set search_path = yard;
         create table parent (id int primary key, n int);
         create table child () inherits (parent);
         insert into parent values (1, 1); insert into child values (2, 2);
         select meddle(0);
         set plpgsql.extra_errors = 'all';
         set enable_tidscan = off;
         create table later (id serial primary key, n int check (n > 0));
         grant select on later to public;
         alter table parent alter n type bigint using meddle(n), add check (n > 5), add more int;
         begin isolation level serializable;
         alter table parent alter n type int using meddle(n::int), add unique (n);
         commit",
    );
    trial.carry();

    let refusal = guest.try_sql(
        "alter table yard.parent alter n type bigint
           using length(set_config('transaction_read_only', 'on', true)) + n",
    );
    assert!(refusal.unwrap_err().contains("read-only"));
    trial.carry();
}

#[test]
fn no_setting_gets_a_user_through_the_fence() {
    let (trial, guest) = with_guest();
    guest.sql("create table yard.shed (id int primary key)");
    trial.ferry.succeeds("cutover", &["--yes"]);
    for write in [
        "alter table yard.shed disable trigger user",
        "drop table yard.shed",
        "insert into yard.shed values (1)",
    ] {
        let refusal = guest.try_sql(&format!("set txferry.session = on; {write}"));
        assert!(refusal.unwrap_err().contains("blocked"), "{write}");
    }
    trial.ferry.succeeds("cutover", &["--undo"]);
    guest.sql("drop table yard.shed");
}

#[test]
#[ignore = "long"]
fn a_publication_that_was_narrowed_for_a_while_stops_the_load() {
    let mut trial = Trial::new(&format!("{LEDGER} create role heir superuser"));
    trial.ferry.flags = vec!["--policy".into(), "public.ledger".into()];
    trial.ferry.catch_up();
    let alter = |how: &str| format!("alter publication txferry_trial {how};");
    trial.source.sql(&alter("owner to heir"));
    trial.carry();

    let all = "set (publish = 'insert, update, delete, truncate')";
    for (narrow, restore) in [
        ("set (publish = 'delete')", all),
        ("drop table ledger", "add table ledger"),
    ] {
        let update = "update ledger set note = note || '.';";
        trial
            .source
            .sql(&[&alter(narrow), update, &alter(restore)].concat());
        stops(&trial.ferry, "publication txferry_trial");
        trial.ferry.succeeds("run", &["--reconcile"]);
        trial.assert_equal();
    }
}

#[test]
#[ignore = "long"]
fn whatever_has_been_tampered_with_is_named_and_reconciled() {
    let mut trial = Trial::on(Version::Newest, LEDGER);
    trial.ferry.flags = vec!["--policy".into(), "public.ledger".into()];
    trial.ferry.catch_up();
    // With the triggers off, only the catalogs tell.
    let unseen = "set event_triggers = off; alter publication txferry_trial";
    for (tampering, cause) in [
        ("set (publish_via_partition_root)", "through their root"),
        ("set (publish_generated_columns = none)", "generated"),
        ("drop table ledger", "lacks public.ledger"),
        ("add table ledger (id)", "column list"),
        ("set table ledger where (id > 1)", "row filter"),
    ] {
        trial.source.sql(&format!(
            "{unseen} set (publish_via_partition_root = false, publish_generated_columns = stored);
             alter publication txferry_trial {tampering}"
        ));
        trial.ferry.call("doctor", &[]).names(cause).exits_with(1);
    }
    trial.source.sql(
        "alter event trigger txferry_command_ended disable;
         drop event trigger txferry_objects_dropped;
         update ledger set note = 'unseen'",
    );
    stops(&trial.ferry, "txferry_trial");
    trial.ferry.succeeds("run", &["--reconcile"]);
    trial
        .source
        .sql("alter table ledger add n int; update ledger set n = id");
    trial.carry();
}

#[test]
#[ignore = "long"]
fn a_table_that_can_have_no_identity_costs_the_others_nothing() {
    let trial = Trial::on(
        Version::Newest,
        &format!("{LEDGER} create schema far; create table far.away (n int)"),
    );
    trial.ferry.catch_up();
    trial.source.sql(
        "create table odd (a int, b int generated always as (a * 2));
         insert into odd values (1), (2); update odd set a = a + 2; delete from odd where a = 3;
         create table later (n int); insert into later values (1); update later set n = 2;
         update ledger set note = 'later'; delete from ledger where id = 1",
    );
    assert_eq!(published(&trial.source), "away later ledger");
    stops(&trial.ferry, "public.odd");
    for table in ["table ledger", "table later"] {
        assert_eq!(trial.source.sql(table), trial.target.sql(table));
    }

    trial.source.sql(
        "create table far.odd (a int, b int generated always as (a * 2));
         update far.odd set a = 1; drop table far.odd;
         insert into far.away values (1); update far.away set n = 2;
         alter table odd add primary key (a); update odd set a = 5",
    );
    trial.carry();
}

#[test]
fn other_roles_tables_need_no_ownership_and_keep_working() {
    let trial = hosted(&format!(
        "create table foreign_keyless (n int);
         create extension citext;
         create table provided (n int); insert into provided values (1);
         alter extension citext add table provided;
         set role app; {LEDGER}"
    ));
    trial.refuses(&trial.ferry, "run", "does not own public.foreign_keyless");
    let ferry = trial
        .ferry
        .with_flags(&["--exclude", "public.foreign_keyless"]);
    ferry.catch_up().names("left out: public.provided");

    trial.source.sql(
        "create table theirs (n int);
         set role app; create table ours (n int); insert into ours values (1)",
    );
    ferry.call("resync", &["public.ledger"]);
    assert_eq!(published(&trial.source), "ledger ours");
    trial.source.sql(
        "update theirs set n = 1; update foreign_keyless set n = 1; update provided set n = 2;
         update ours set n = 2",
    );
    ferry.succeeds("drop", &["--yes"]);
    assert_eq!(trial.source.installed(), "");
}

/// As on Supabase, the event triggers belong to a role that does not own every table.
#[test]
fn triggers_of_a_lesser_role_leave_a_table_out_that_it_cannot_alter() {
    let mut trial = hosted(&format!("alter role app superuser; set role app; {LEDGER}"));
    trial.ferry.flags = vec!["--policy".into(), "public.ledger".into()];
    trial.ferry.catch_up();
    trial.source.sql("alter role app nosuperuser");
    trial.ferry.flags.clear();
    trial.carry();

    trial.source.sql(
        "create table theirs (n int); insert into theirs values (1); update theirs set n = 2;
         set role app; create table ours (n int); insert into ours values (1);
         update ours set n = 2",
    );
    assert_eq!(published(&trial.source), "ledger ours");
    trial.source.sql(
        "alter table ledger owner to postgres; alter table ledger drop constraint ledger_pkey;
         update ledger set note = 'still works'",
    );
    assert_eq!(published(&trial.source), "ours");
    stops(&trial.ferry, "public.theirs");
}

#[test]
fn doctor_names_each_missing_right_with_its_remedy() {
    let trial = hosted(&format!(
        "create role alice; grant alice to app;
         create extension pg_buffercache;
         create sequence tickets;
         create schema closed; create table closed.room (id int primary key);
         alter table closed.room owner to alice;
         set role app; {LEDGER}
         alter table ledger enable row level security, force row level security"
    ));
    trial.target.sql("create role alice");
    let found = trial.ferry.call("doctor", &[]).exits_with(1).text();
    for expected in [
        "may not read public.tickets",
        "may not use the schemas closed",
        "rows of public.ledger from this role, which lacks BYPASSRLS",
        "rows of public.ledger from the target's role",
        "no member of alice, postgres",
        "extensions pg_buffercache",
    ] {
        assert!(found.contains(expected), "{expected} is not in {found}");
    }

    for end in [&trial.source, &trial.target] {
        end.sql("revoke execute on function pg_control_system from public");
    }
    let found = trial.ferry.call("doctor", &[]).exits_with(1);
    found
        .names("on the source: GRANT EXECUTE")
        .names("on the target: GRANT EXECUTE");
}
