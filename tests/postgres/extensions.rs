//! Extensions, beyond what a case can show: scripts that write rows, other versions, and jobs that
//! must not run twice.

use std::fs;

use parking_lot::Mutex;
use txferry_test_support::{Cluster, Database, Trial, Version};

/// An extension whose scripts write rows, to its own table and to a user's, and change its table in
/// between.
const LEDGER: [(&str, &str); 4] = [
    (
        "test_ledger.control",
        "default_version = '2'\nrelocatable = true",
    ),
    (
        "test_ledger--1.sql",
        "create table rate (code text primary key, factor int check (factor < 10),
           stamp float8 default random());
         create index rate_old on rate (factor);
         insert into rate (code, factor) values ('a', 1)",
    ),
    (
        "test_ledger--1--2.sql",
        "insert into rate (code, factor) values ('b', 2);
         drop index rate_old;
         alter table rate rename factor to ratio;
         alter table rate add note text;
         update rate set note = code || random();
         create index rate_new on rate (ratio);
         do $$ begin if to_regclass('public.upgrades') is not null then insert into public.upgrades
           values (random()); end if; end $$",
    ),
    // Installed by itself, version 3 has a wider column and one more.
    (
        "test_ledger--3.sql",
        "create table rate (code text primary key, factor int8, stamp float8, more int default 0)",
    ),
];

/// Puts the extension beside the server's own, where it stays for later runs.
fn offer_ledger(server: &Database) {
    let folder =
        server.sql("select setting || '/extension' from pg_config where name = 'SHAREDIR'");
    static WRITING: Mutex<()> = Mutex::new(());
    let _alone = WRITING.lock();
    for (name, text) in LEDGER {
        let path = format!("{folder}/{name}");
        if fs::read_to_string(&path).ok().as_deref() != Some(text) {
            fs::write(path, text).unwrap();
        }
    }
}

#[test]
fn rows_that_a_script_writes_arrive_once() {
    for is_streamed in [false, true] {
        let trial = Trial::new("create table upgrades (n float8)");
        offer_ledger(&trial.source);
        if is_streamed {
            trial.stream_early();
        }
        trial.source.sql(
            "create extension test_ledger version '1';
             alter table rate drop constraint rate_factor_check;
             insert into rate values ('own', 50)",
        );
        trial.carry();
        trial.source.sql(
            "begin;
             insert into upgrades select generate_series(1, 3000);
             insert into rate values ('before', 3);
             savepoint trying;
             alter extension test_ledger update;
             insert into upgrades select generate_series(1, 3000);
             rollback to trying;
             insert into rate values ('between', 4);
             alter extension test_ledger update;
             insert into rate values ('after', 5);
             commit",
        );
        trial.carry();
        trial.ferry.succeeds("verify", &[]);
        trial.source.sql(
            "drop extension test_ledger; create extension test_ledger; update rate set ratio = 7",
        );
        trial.carry();
    }
}

#[test]
fn rows_reach_another_version_of_an_extensions_table() {
    let trial = Trial::new("");
    offer_ledger(&trial.source);
    trial
        .source
        .sql("create extension test_ledger version '1'; create index own on rate (stamp)");
    trial.target.sql("create extension test_ledger version '3'");
    trial.ferry.catch_up();
    trial.source.sql(
        "insert into rate values ('b', 2), ('c', 3); update rate set factor = 9 where code = 'a'",
    );
    trial.ferry.catch_up();
    let rows = "select code, factor, stamp from rate order by 1";
    assert_eq!(trial.source.sql(rows), trial.target.sql(rows));
    trial
        .ferry
        .succeeds("verify", &[])
        .names("version 1 on the source and 3 on the target");
    trial.target.sql("drop index own");
    trial
        .ferry
        .call("verify", &[])
        .names("public.own")
        .exits_with(1);
}

#[test]
#[ignore = "long"]
fn postgis_moves_to_a_newer_server_and_a_newer_postgis() {
    let [source, target] = [Version::Usual, Version::Newest].map(Cluster::lease);
    let trial = Trial::between(
        source,
        target,
        include_str!("../cases/extensions/postgis-family/setup.sql"),
    );
    trial.ferry.catch_up();
    trial
        .source
        .sql(include_str!("../cases/extensions/postgis-family/work.sql"));
    trial.ferry.catch_up();
    trial.ferry.succeeds("verify", &[]);
    let shapes = "
        select id, st_area(outline::geometry) from parcel order by 1;
        select count(*) from spatial_ref_sys";
    assert_eq!(trial.source.sql(shapes), trial.target.sql(shapes));
}

#[test]
fn a_first_copy_that_failed_is_undone_around_an_extensions_own_objects() {
    let trial = Trial::on(
        Version::Usual,
        "create extension postgis_topology cascade;
         create sequence ticket;
         alter extension postgis add sequence ticket;
         create function tenant(int) returns text language plpgsql immutable
           as 'begin return current_setting(''app.tenant''); end';
         set app.tenant = 'north';
         create table site (id int primary key, tenant text generated always as (tenant(id)) stored);
         insert into site values (1)",
    );
    let failure = trial
        .ferry
        .call("run", &[])
        .exits_with(1)
        .names("app.tenant");
    assert!(!failure.text().contains("stays until"), "{failure:?}");
    trial
        .target
        .sql("alter database trial set app.tenant = north");
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("table site"), "1|north");
}

#[test]
fn verify_sees_into_an_extension() {
    let trial = Trial::started(
        "create extension hstore;
         create table queue (id int);
         alter extension hstore add table queue;
         create index due on queue (id)",
    );
    trial.ferry.succeeds("verify", &[]);
    trial.target.sql(
        "drop index due;
         alter table queue owner to pg_monitor;
         alter function akeys(hstore) volatile",
    );
    trial
        .ferry
        .call("verify", &[])
        .names("due")
        .names("pg_monitor")
        .names("akeys")
        .exits_with(1);
}

#[test]
fn an_extension_stays_its_owners() {
    let trial = Trial::new(
        "create role app;
         grant create on database trial to app;
         set role app;
         create extension citext",
    );
    trial
        .target
        .sql("create role app; grant create on database trial to app");
    trial.carry();
    trial.target.sql("set role app; drop extension citext");
}

#[test]
fn scheduled_jobs_wait_for_the_cutover() {
    let settings = [
        ("shared_preload_libraries", "pg_cron"),
        ("cron.database_name", "trial"),
    ];
    let [source, target] = [(); 2].map(|()| Cluster::private(Version::Usual, &settings));
    let trial = Trial::between(
        source,
        target,
        "create extension pg_cron;
         select cron.schedule('0 0 1 1 *', 'select 1'), cron.schedule('0 0 1 1 *', 'select 2')",
    );
    let active =
        "select coalesce(string_agg(jobid::text, ',' order by jobid), 'none') from cron.job
         where active";
    let mut runner = trial.ferry.follow();
    trial.arrives(&mut runner, "select count(*) = 2 from cron.job");
    trial
        .source
        .sql("select cron.schedule('0 0 1 1 *', 'select 3'), cron.alter_job(2, active => false)");
    trial.arrives(&mut runner, "select count(*) = 3 from cron.job");
    assert_eq!(trial.target.sql(active), "none");
    trial.ferry.succeeds("verify", &[]);

    trial.ferry.succeeds("cutover", &["--yes"]);
    assert_eq!(trial.target.sql(active), "1,3");
    assert!(
        trial
            .target
            .holds("select bool_and(nodeport = inet_server_port()) from cron.job where active")
    );
    trial.ferry.succeeds("verify", &[]);
    drop(runner);
    trial.wait_for_idle_slot();
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql(active), "1,3");

    trial.ferry.succeeds("cutover", &["--undo"]);
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql(active), "none");
    trial
        .ferry
        .succeeds("drop", &["--yes"])
        .names("jobid IN (1, 3)");
    assert_eq!(trial.target.installed(), "");
}

#[test]
fn doctor_finds_a_target_that_cannot_have_pg_cron() {
    let settings = [
        ("shared_preload_libraries", "pg_cron"),
        ("cron.database_name", "trial"),
    ];
    let source = Cluster::private(Version::Usual, &settings);
    let target = Cluster::lease(Version::Usual);
    let trial = Trial::between(source, target, "create extension pg_cron");
    trial.refuses(&trial.ferry, "doctor", "cron.database_name");
}

#[test]
fn a_wider_policy_brings_a_foreign_key_to_an_extensions_table() {
    let trial = Trial::new("");
    offer_ledger(&trial.source);
    trial.source.sql(
        "create extension test_ledger;
         create schema app;
         create table app.price (code text references rate);
         insert into app.price values ('a')",
    );
    trial
        .ferry
        .with_flags(&["--policy", "app.*"])
        .catch_up()
        .names("price_code_fkey is not carried");
    trial.carry();
}

#[test]
fn a_table_of_the_targets_own_is_not_taken_for_an_extensions() {
    let make = |name: &str| {
        format!("create table {name} (id int); alter extension hstore add table {name};")
    };
    let trial = Trial::new(&format!("create extension hstore; {}", make("first")));
    trial
        .target
        .sql("create table first as select 1 as id; create table later as select 2 as id");
    trial.refuses(&trial.ferry, "run", "already has public.first");
    trial.target.sql("drop table first");
    trial.ferry.catch_up();
    trial.source.sql(&make("later"));
    trial.refuses(&trial.ferry, "run", "later");
    assert_eq!(trial.target.sql("table later"), "2");
}

#[test]
fn rows_that_an_event_trigger_writes_around_an_extension_arrive() {
    for counts in ["on", "off"] {
        let trial = Trial::started(
            "create table ddl_log (tag text);
             create function log_ddl() returns event_trigger language plpgsql
               as 'begin insert into public.ddl_log values (tg_tag); end';
             create event trigger audit on ddl_command_end when tag in ('CREATE EXTENSION')
               execute function log_ddl()",
        );
        trial.source.sql(&format!(
            "set track_counts = {counts};
             create extension citext;
             create extension if not exists citext"
        ));
        trial.carry();
    }
}
