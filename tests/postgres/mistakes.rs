//! What operators really do. Each mistake is refused by name and changes nothing; put right, the
//! replication works.

use txferry_test_support::{Cluster, Ferry, Trial, Version, assert_equal, wait_for};

pub const SETUP: &str = "
    create table ledger (id int primary key, note text);
    create table notes (note text);
    insert into ledger select g, md5(g::text) from generate_series(1, 2000) g;
    insert into notes values ('a'), ('a');";
pub const CHANGE: &str = "
    begin;
    insert into ledger select max(id) + 1, 'new' from ledger;
    update ledger set note = note || '.' where id < 9;
    delete from ledger where id = (select min(id) from ledger where id > 9);
    update notes set note = note || '.';
    insert into notes values ('b');
    commit;";

#[test]
fn a_source_whose_wal_level_is_not_logical() {
    let version = Version::of_this_test();
    let trial = Trial::between(
        Cluster::private(version, &[("wal_level", "replica")]),
        Cluster::lease(version),
        SETUP,
    );
    trial.refuses(&trial.ferry, "run", "wal_level");
    trial.refuses(&trial.ferry, "dump", "wal_level");
    trial.source.sql("alter system set wal_level = logical");
    trial.source_cluster.restart().unwrap();
    trial.carry();
}

#[test]
fn the_same_database_at_both_ends() {
    let trial = Trial::new(SETUP);
    let port = trial.source_cluster.port();
    for spelling in [
        trial.source.url.clone(),
        format!("host=localhost port={port} user=postgres dbname=trial"),
    ] {
        trial.refuses(
            &trial.ferry.with(|ferry| ferry.to = spelling),
            "run",
            "same",
        );
    }
    trial.carry();
}

#[test]
fn two_databases_of_one_server_are_no_mistake() {
    let cluster = Cluster::lease(Version::of_this_test());
    let [source, twin] = ["trial", "twin"].map(|name| cluster.create(name, ""));
    let ferry = Ferry::new(&source.url, &twin.url);
    for work in [SETUP, CHANGE] {
        source.sql(work);
        ferry.catch_up();
        assert_equal(&source, &twin);
    }
}

#[test]
fn a_replication_named_probe_is_no_mistake() {
    let trial = Trial::new(SETUP);
    trial
        .ferry
        .with(|ferry| ferry.name = "probe".into())
        .succeeds("dump", &[]);
    trial.carry();
}

#[test]
fn the_ends_swapped() {
    let trial = Trial::started(SETUP);
    trial.source.sql(CHANGE);
    let backwards = trial
        .ferry
        .with(|ferry| std::mem::swap(&mut ferry.from, &mut ferry.to));
    for mistaken in [
        backwards.with(|ferry| ferry.state = ferry.folder().join("elsewhere")),
        backwards,
    ] {
        trial.refuses(
            &mistaken,
            "run",
            "swap|other way|is the source|is the target",
        );
    }
    trial.carry();
}

#[test]
fn a_target_table_that_holds_rows() {
    let trial = Trial::new(SETUP);
    trial.target.sql(
        "create table ledger (id int primary key, note text);
         insert into ledger values (-1, 'precious')",
    );
    trial.refuses(&trial.ferry, "run", "ledger");
    trial.ferry.succeeds("dump", &[]);
    trial.refuses(&trial.ferry, "load", "ledger");
    trial.target.sql("drop table ledger");
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

#[test]
fn a_policy_that_matches_nothing() {
    let trial = Trial::new(SETUP);
    trial.refuses(
        &trial.ferry.with_flags(&["--policy", "pubilc.*"]),
        "run",
        "pubilc",
    );
    for verb in ["run", "dump"] {
        trial.refuses(
            &trial
                .ferry
                .with_flags(&["--policy", "public.notes", "--policy", "public.ledgre"]),
            verb,
            "ledgre",
        );
    }
    trial.carry();
}

/// No new slot may skip the gap, at the first try or the second.
fn a_gap_is_noticed(harm: impl FnOnce(&Trial)) {
    let trial = Trial::started(SETUP);
    trial.wait_for_idle_slot();
    trial.source.sql(CHANGE);
    harm(&trial);
    for _ in 0..2 {
        trial.refuses(&trial.ferry, "run", "slot");
    }
    trial.ferry.succeeds("drop", &["--yes"]);
    trial.empty_target();
    trial.carry();
}

#[test]
fn a_slot_that_was_dropped() {
    a_gap_is_noticed(|trial| {
        trial
            .source
            .sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    });
}

#[test]
fn a_slot_that_was_advanced() {
    let advance = "
        select pg_replication_slot_advance(slot_name, pg_current_wal_lsn())
        from pg_replication_slots";
    a_gap_is_noticed(|trial| {
        trial.source.sql(advance);
    });
}

#[test]
fn a_slot_that_the_server_gave_up() {
    a_gap_is_noticed(|trial| {
        let lost = "
            select pg_current_xact_id(); select pg_switch_wal(); checkpoint;
            select bool_and(wal_status = 'lost') from pg_replication_slots";
        trial
            .source
            .sql("alter system set max_slot_wal_keep_size = '1MB'; select pg_reload_conf()");
        wait_for("the server gives up the slot", || {
            trial.source.sql(lost).ends_with('t')
        });
        trial
            .source
            .sql("alter system reset all; select pg_reload_conf()");
    });
}

#[test]
#[ignore = "long"]
fn an_event_trigger_or_a_publication_that_was_tampered_with() {
    let trial = Trial::started(SETUP);
    let dumper = trial.ferry.with(|ferry| ferry.name = "dumped".into());
    dumper.succeeds("dump", &[]);
    for (harm, cause) in [
        (
            "alter event trigger txferry_command_ended disable",
            "txferry_command_ended has been disabled",
        ),
        (
            "drop event trigger txferry_objects_dropped",
            "txferry_objects_dropped is gone",
        ),
    ] {
        trial.source.sql(&format!("{harm}; {CHANGE}"));
        trial.refuses(&dumper, "dump", cause);
        trial.refuses(&trial.ferry, "doctor", cause);
        trial
            .refuses(&trial.ferry, "run", cause)
            .names("--reconcile");
        trial.ferry.succeeds("run", &["--reconcile"]);
        trial.carry();
    }
    trial
        .source
        .sql("drop publication txferry_trial, txferry_dumped");
    trial.refuses(&trial.ferry, "run", "txferry_trial has been dropped");
    trial.refuses(&dumper, "dump", "txferry_dumped has been dropped");
}

#[test]
fn a_start_mends_old_functions_and_a_table_that_fired_no_trigger() {
    let trial = Trial::started(SETUP);
    let functions = "
        select string_agg(xmin::text, ' ' order by oid) from pg_proc
        where pronamespace = 'txferry'::regnamespace";
    let before = trial.source.sql(functions);
    trial.carry();
    assert_eq!(trial.source.sql(functions), before);
    trial.source.sql(
        "update txferry.installed set digest = 'older';
         create or replace function txferry.command_ended() returns event_trigger language plpgsql
           as 'begin end'",
    );
    trial.carry();
    trial.source.sql(
        "alter table ledger add extra int; explain analyze create table unseen as select 1 as n",
    );
    assert!(trial.source.try_sql("update unseen set n = 2").is_err());
    trial
        .carry()
        .names("REPLICA IDENTITY FULL on public.unseen");
    trial.source.sql("update unseen set n = 2");
    trial.carry();
}

#[test]
fn an_empty_table_that_no_trigger_saw_arrives_at_the_next_start_or_the_cutover() {
    let trial = Trial::started(SETUP);
    let make = |name: &str| {
        let sql = format!("explain analyze create table {name} as select 1 as n with no data");
        trial.source.sql(&sql);
    };
    make("early");
    trial.carry().names("public.early was made without");

    let mut runner = trial.ferry.follow();
    trial.source.sql("insert into notes values ('following')");
    trial.settle(&mut runner);
    make("late");
    trial.ferry.succeeds("cutover", &["--yes"]);
    assert_eq!(trial.target.sql("select count(*) from late"), "0");
}

#[test]
fn a_target_that_has_drifted() {
    let trial = Trial::started(SETUP);
    trial.target.sql("delete from ledger where id = 1729");
    trial.source.sql(
        "begin;
         insert into notes values ('with it');
         update ledger set note = 'x' where id in (1, 1729);
         commit",
    );
    for _ in 0..2 {
        trial.refuses(&trial.ferry, "run", "ledger");
    }
    trial
        .target
        .sql("insert into ledger values (1729, md5('1729'))");
    trial.carry();
}

#[test]
fn latin1_into_utf8_is_no_mistake() {
    let trial = Trial::new("");
    trial
        .source_cluster
        .create("trial", "template template0 encoding 'LATIN1' locale 'C'");
    for work in [
        r#"create type humeur as enum ('gaie', 'fâchée');
           create table café (id int primary key, clé text unique, mots text[] default '{à,ÿ}',
                              doc jsonb default '{"ß": "Ø"}', h humeur default 'fâchée');
           insert into café values (1, 'déjà'), (2, 'Ã©')"#,
        "insert into café select 3, string_agg(chr(g), '') from generate_series(161, 255) g;
         update café set clé = 'señor' where id = 1",
        "alter table café add größe text default '½'; insert into café values (4, 'þ')",
    ] {
        trial.source.sql(work);
        trial.carry();
    }
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn a_target_that_lacks_roles() {
    let trial = Trial::new(SETUP);
    for (role, work) in [
        ("alice", "alter table ledger owner to alice"),
        (
            "carla",
            "begin; grant update on ledger to carla; insert into notes values ('granted'); commit",
        ),
    ] {
        trial.source.sql(&format!("create role {role}; {work}"));
        trial.refuses(&trial.ferry, "run", role);
        trial.target.sql(&format!("create role {role}"));
        trial.carry();
    }
}

#[test]
fn a_source_role_that_is_no_superuser_is_warned_about_schema_changes() {
    let mut trial = Trial::new(SETUP);
    trial.target.sql("create role tenant");
    trial.source.sql(
        "create role tenant login replication; grant create on database trial to tenant;
         alter table ledger owner to tenant; alter table notes owner to tenant",
    );
    trial.ferry.from = trial.source.as_role("tenant").url;
    trial.carry().names("schema change");
    let mut runner = trial.ferry.follow();
    trial.source.sql(&format!("truncate notes; {CHANGE}"));
    trial.settle(&mut runner);
    drop(runner);
    trial
        .source
        .sql("alter table ledger add extra int; insert into ledger values (0, 'wider', 1)");
    trial.carry().names("ledger");
    trial.ferry.succeeds("drop", &["--yes"]);
}

#[test]
fn an_ordinary_user_of_the_source_cannot_steer_the_target() {
    let trial = Trial::new(&format!(
        "{SETUP} create role guest login; create schema yard authorization guest"
    ));
    trial.target.sql("create role guest");
    trial.carry();
    let guest = trial.source.as_role("guest");
    guest.sql(
        r#"select pg_logical_emit_message(transactional, prefix, content) from unnest(array[true,
             false]) transactional,
           unnest(array['txferry', 'txferry_trial', 'txferry.rows', 'trial', '']) prefix,
           unnest(array['drop table public.ledger', '{"sql": "drop table public.ledger"}', '',
             '\xff00fe']::bytea[]) content"#,
    );
    let own = trial.source.sql(
        "select oid::regclass from pg_class where relnamespace = 'txferry'::regnamespace
           and relkind = 'r'",
    );
    let writes = own.lines().flat_map(|table| {
        [
            format!("insert into {table} default values"),
            format!("truncate {table}"),
        ]
    });
    for write in writes.chain([
        "create table txferry.mine ()".into(),
        "drop schema txferry cascade".into(),
    ]) {
        let denial = guest
            .try_sql(&format!("\\set VERBOSITY sqlstate\n{write}"))
            .unwrap_err();
        assert!(denial.contains("42501"), "{write}: {denial}");
    }
    guest.sql(
        "create table yard.shed (id serial primary key, tool text);
         insert into yard.shed (tool) values ('rake');
         alter table yard.shed add n int default 2;
         create index on yard.shed (tool);
         create temp table scratch (n int);
         create table yard.gone (n int);
         insert into yard.gone values (1);
         update yard.gone set n = 2;
         drop table yard.gone",
    );
    trial.carry();
}
