//! `txferry resync`, with a `run` going and without.

use txferry_test_support::{Background, Cluster, Proxy, Trial, Version, wait_for};

use super::{AT_THE_GATE, GATED, GATED_COLUMN, Mark, churn, shut, table};

fn start_resync(trial: &Trial, object: &str) -> Background {
    Background::start(&mut trial.ferry.command("resync", &[object]))
}

#[test]
fn only_what_differs_is_written_and_a_reader_keeps_its_rows() {
    let trial = Trial::started(&format!(
        "{} alter table t add unique (note); create table child (t int references t);
         insert into child values (1), (3)",
        table("t", 20_000, "")
    ));
    trial.target.sql(&format!(
        "{} update t set note = 'spare' where id = 5; update t set note = md5('5') where id = 6;
         update t set note = md5('6') where id = 5",
        churn("t")
    ));
    let mark = Mark::now(&trial.target);
    let mut reader = trial.target.session();
    reader.sql("begin isolation level repeatable read; select count(*) from t");
    let outcome = trial.ferry.succeeds("resync", &["t"]);
    outcome.names("public.t: 4 deleted, 4 inserted");
    assert_eq!(reader.sql("select note from t where id = 1"), "changed");
    drop(reader);
    trial.assert_equal();
    assert_eq!(mark.rows_written_since("t"), 4);
}

#[test]
fn a_table_without_a_key_keeps_as_many_of_each_row_as_the_source() {
    let trial = Trial::started(
        r#"create table "odd one" (n int, doc json, spot point);
           insert into "odd one" select g % 3, '{}' from generate_series(1, 300) g;
           insert into "odd one" values (null, null, null), (null, null, null)"#,
    );
    trial.target.sql(
        r#"delete from "odd one" where ctid in ('(0,1)', '(0,4)') or n is null;
           insert into "odd one" values (2, '{}'), (2, '{ }')"#,
    );
    let outcome = trial.ferry.succeeds("resync", &[r#"public."odd one""#]);
    outcome.names("2 deleted, 4 inserted");
    trial.assert_equal();
}

#[test]
fn the_rest_goes_on_and_the_tables_own_changes_follow() {
    let trial = Trial::started(&format!(
        "{GATED} {} {} create table tally (n int); alter table slow add n int",
        table("slow", 100, GATED_COLUMN),
        table("t", 1, "")
    ));
    let mut runner = trial.ferry.follow();
    trial.target.sql("delete from slow where id < 50");
    let gate = shut(&trial.target);
    let mut writer = trial.source.session();
    writer.sql("begin; insert into tally values (1)");
    let resync = start_resync(&trial, "public.slow");
    wait_for("the snapshot waits", || {
        runner.text().contains("waiting for the source's")
    });
    trial
        .source
        .sql("insert into t values (2); update slow set n = 1");
    trial.arrives(&mut runner, "select count(*) = 2 from t");
    assert_eq!(trial.ferry.status()["syncing"][0], "public.slow");
    trial
        .ferry
        .call("status", &["--max-lag", "1h"])
        .exits_with(1);

    writer.sql("commit; begin; update slow set n = 2 where id = 60; prepare transaction 'p'");
    // The snapshot may wait for the prepared transaction too.
    trial.source.sql("commit prepared 'p'");
    trial.target.wait_until("the rows wait", AT_THE_GATE);
    trial
        .source
        .sql(&format!("insert into t values (3); {}", churn("slow")));
    trial.arrives(&mut runner, "select count(*) = 3 from t");
    drop(gate);
    resync.wait().succeeded();
    trial.settle(&mut runner);
    assert!(trial.ferry.status()["syncing"][0].is_null());
}

#[test]
#[ignore = "long"]
fn ddl_on_the_table_meanwhile_holds_nothing_up_and_ends_exact() {
    for ddl in [
        "alter table slow add n int default 3",
        "truncate slow; insert into slow values (7, 'only')",
        "alter table slow add luck float8 default random()",
        "alter table slow rename to spare; alter table t rename to slow; alter table spare rename to t",
        "drop table slow",
    ] {
        let trial = Trial::started(&format!(
            "{GATED} {} {} create table beats (n int)",
            table("slow", 100, GATED_COLUMN),
            table("t", 1, "")
        ));
        let mut runner = trial.ferry.follow();
        trial.target.sql("delete from slow where id < 50");
        let gate = shut(&trial.target);
        let resync = start_resync(&trial, "public.slow");
        trial.target.wait_until("the rows wait", AT_THE_GATE);
        let mut migration = trial
            .source
            .psql(&["-c", ddl, "-c", "insert into beats values (1)"]);
        let migration = Background::start(&mut migration);
        trial.arrives(&mut runner, "select count(*) = 1 from beats");
        migration.wait().succeeded();
        drop(gate);
        resync.wait().succeeded();
        trial.settle(&mut runner);
    }
}

#[test]
fn drifted_rows_do_not_stop_the_ddl_that_comes_before_the_resync() {
    let trial = Trial::started(&table("t", 100, ""));
    trial
        .target
        .sql("update t set note = null where id = 1; update t set note = 'x' where id > 90");
    trial
        .source
        .sql("alter table t alter note set not null; create unique index on t (note)");
    trial.ferry.call("run", &[]).exits_with(1);
    trial.ferry.succeeds("resync", &["public.t"]);
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_missing_table_is_made_again_with_all_that_went_with_it() {
    let trial = Trial::started(
        "create schema shop; create type shop.mood as enum ('calm');
         create table shop.t (id serial primary key, mood shop.mood, gone int);
         insert into shop.t (mood) select 'calm' from generate_series(1, 50);
         create table child (t int references shop.t); insert into child values (1);
         create view report as select id from shop.t;
         create materialized view total as select count(*) from shop.t",
    );
    trial.target.sql("drop schema shop cascade");
    trial.source.sql(
        "insert into shop.t default values; alter table shop.t drop gone;
         create index on shop.t (mood); create view later as table shop.t;
         refresh materialized view total; insert into child values (51)",
    );
    trial
        .ferry
        .call("run", &[])
        .exits_with(1)
        .names("txferry resync");
    trial.ferry.succeeds("resync", &["shop.t"]);
    trial.assert_equal();
    trial.source.sql("insert into shop.t default values");
    trial.carry();
}

#[test]
#[ignore = "long"]
fn any_object_is_made_equal_and_the_targets_own_stay() {
    let trial = Trial::started(&format!(
        "{} create index by_note on t (note); create view report as select id from t;
         create function one() returns int language sql as 'select 1'; create sequence ticket;
         select nextval('ticket')",
        table("t", 10, "")
    ));
    trial.target.sql(
        "drop index by_note; create index by_note on t (id, note); create index mine on t (id);
         create or replace view report as select id from t where false; drop sequence ticket;
         create or replace function one() returns int language sql as 'select 2';
         alter table t add seen text; update t set seen = id, note = 'wrong' where id < 3",
    );
    for object in ["ticket", "by_note", "report", "one", "t"] {
        trial.ferry.succeeds("resync", &[object]);
    }
    assert_eq!(
        trial
            .target
            .sql("select string_agg(seen, '' order by id) from t"),
        "12"
    );
    trial.target.sql("drop index mine; alter table t drop seen");
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn triggers_stay_silent_and_checks_let_the_sources_rows_in() {
    let trial = Trial::started(&format!(
        "{} create table audit (n int);
         create function audit() returns trigger language plpgsql
           as 'begin insert into public.audit values (1); return null; end';
         create trigger audit after insert or delete on t for each row execute function audit();
         alter table t enable always trigger audit, add check (id > 5) not valid",
        table("t", 10, "")
    ));
    for tampering in ["delete from t where id < 3", "truncate t"] {
        trial.target.sql(&format!("{tampering}; truncate audit"));
        trial.ferry.succeeds("resync", &["t"]);
        trial.assert_equal();
    }
}

#[test]
fn a_resync_that_fails_leaves_the_table_following() {
    let source = Cluster::private(Version::of_this_test(), &[("max_replication_slots", "1")]);
    let target = Cluster::lease(Version::of_this_test());
    let trial = Trial::between(
        source,
        target,
        "create table t (n int); insert into t values (1)",
    );
    trial.ferry.catch_up();
    trial.source.sql("insert into t values (2)");
    trial
        .ferry
        .call("resync", &["t"])
        .exits_with(1)
        .names("slot");
    trial.source.sql("insert into t values (3)");
    trial.carry();

    let mut runner = trial.ferry.follow();
    wait_for("txferry follows", || {
        trial.ferry.status()["state"] == "following"
    });
    trial
        .ferry
        .call("resync", &["t"])
        .exits_with(1)
        .names("slot");
    trial.source.sql("insert into t values (4)");
    trial.settle(&mut runner);
    trial
        .ferry
        .call("resync", &["typo"])
        .exits_with(1)
        .names("no object named");
}

#[test]
fn a_resync_that_is_killed_is_finished_by_the_next_run() {
    let trial = Trial::started(&(GATED.to_owned() + &table("slow", 100, GATED_COLUMN)));
    trial.target.sql("delete from slow where id < 50");
    {
        let _gate = shut(&trial.target);
        let _resync = start_resync(&trial, "slow");
        trial.target.wait_until("the rows wait", AT_THE_GATE);
    }
    trial.source.sql(&churn("slow"));
    trial.carry();
}

#[test]
fn a_wider_policy_is_copied_beside_the_stream() {
    let trial = Trial::new(&format!(
        "{GATED} {} {} alter table slow add t int references t;
         create materialized view total as select count(*) from slow",
        table("t", 1, ""),
        table("slow", 100, GATED_COLUMN)
    ));
    trial.ferry.with_flags(&["--policy", "public.t"]).catch_up();
    let gate = shut(&trial.target);
    let mut runner = trial.ferry.follow();
    trial.target.wait_until("the rows wait", AT_THE_GATE);
    trial
        .source
        .sql("insert into t values (2); update slow set t = 2");
    trial.arrives(&mut runner, "select count(*) = 2 from t");
    drop(gate);
    trial.settle(&mut runner);
}

#[test]
#[ignore = "long"]
fn a_policy_that_is_widened_while_the_target_is_down_is_published_too() {
    let trial = Trial::new(&(table("t", 1, "") + &table("u", 3, "")));
    trial.ferry.with_flags(&["--policy", "public.t"]).catch_up();
    let proxy = Proxy::to(trial.target_cluster.port());
    proxy.cut_after(1);
    let ferry = trial
        .ferry
        .with(|ferry| ferry.to = proxy.url(&trial.target.url));
    let mut runner = ferry.follow();
    trial.settle(&mut runner);
    assert_eq!(proxy.cuts(), 1);
    trial.source.sql(&churn("u"));
    trial.settle(&mut runner);
}

#[test]
fn without_event_triggers_a_resync_carries_all_ddl_and_new_tables_follow() {
    let mut trial = Trial::new(
        "create role tenant login replication; grant create on database trial to tenant;
         grant create on schema public to tenant",
    );
    trial.target.sql("create role tenant");
    let tenant = trial.source.as_role("tenant");
    tenant.sql(&(table("t", 10, "") + &table("price", 3, "")));
    trial.ferry.from.clone_from(&tenant.url);
    trial.ferry.catch_up();
    tenant.sql(&format!(
        "alter table t add n int default 3; alter table price alter note type int using id * 100;
         {} create table keyless as select 1 as n",
        table("later", 3, "")
    ));
    trial.ferry.succeeds("resync", &["t"]);
    tenant.sql(&(churn("later") + "update keyless set n = 2"));
    trial.carry();
}

#[test]
fn nothing_overwrites_a_target_that_has_been_cut_over_to() {
    let trial = Trial::started(&table("t", 10, ""));
    trial.ferry.succeeds("cutover", &["--yes"]);
    trial.target.sql(&churn("t"));
    let before = trial.target.contents();
    trial
        .ferry
        .call("resync", &["t"])
        .exits_with(1)
        .names("cut over");
    trial
        .ferry
        .call("run", &["--reconcile"])
        .exits_with(1)
        .names("cut over");
    assert_eq!(trial.target.contents(), before);
}

#[test]
#[ignore = "long"]
fn memory_does_not_grow_with_the_rows_that_differ() {
    let trial = Trial::started(
        "create table wide (id int, note text);
         insert into wide select g, repeat('x', 1500) from generate_series(1, 100000) g",
    );
    trial.target.sql("update wide set id = -id");
    let mut runner = trial.ferry.follow();
    wait_for("txferry follows", || {
        trial.ferry.status()["state"] == "following"
    });
    trial.ferry.succeeds("resync", &["wide"]);
    trial.arrives(
        &mut runner,
        "select min(id) = 1 and count(*) = 100000 from wide",
    );
    assert!(runner.peak_megabytes() < 100, "{}", runner.peak_megabytes());
}
