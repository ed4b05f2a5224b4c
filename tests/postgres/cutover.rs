//! Switching an application over: nothing that the source acknowledged is lost, and it acknowledges
//! nothing afterwards.

use txferry_test_support::{Background, Database, Trial, wait_for};

const SETUP: &str = "
    create table orders (id serial primary key, note text);
    insert into orders (note) select md5(g::text) from generate_series(1, 500) g;
    create table parts (id int, day int) partition by range (day);
    create table parts_1 partition of parts default;";
const WRITE: &str = "insert into orders (note) values ('new')";
const BLOCKED: &str = "blocked by txferry cutover";

#[track_caller]
fn assert_blocked(source: &Database, write: &str) {
    let refusal = source.try_sql(write).expect_err(write);
    assert!(refusal.contains(BLOCKED), "{write}: {refusal}");
}

#[test]
fn under_a_writer_with_run_going() {
    let trial = Trial::started(SETUP);
    let mut runner = trial.ferry.follow();
    let script = trial.ferry.folder().join("writer.sql");
    std::fs::write(&script, format!("{WRITE} \\watch 0.01\n")).unwrap();
    let writer = Background::start(&mut trial.source.psql(&["-f", script.to_str().unwrap()]));
    trial.arrives(&mut runner, "select count(*) > 510 from orders");
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select count(*) from orders");

    trial
        .ferry
        .succeeds("cutover", &["--yes"])
        .names("writes were blocked for");
    writer.wait().names(BLOCKED);
    trial.assert_equal();
    old.sql(&format!(
        "do $$ begin {WRITE}; raise 'let in'; exception when read_only_sql_transaction then null;
           end $$;
         commit"
    ));
    for write in [
        WRITE,
        &format!("begin read write; {WRITE}; commit"),
        &format!("set session_replication_role = replica; {WRITE}"),
        "update orders set note = ''",
        "with gone as (delete from orders returning id) select count(*) from gone",
        "copy orders (note) from program 'echo a'",
        "truncate parts",
        "insert into parts values (1, 1)",
        "insert into parts_1 values (1, 1)",
        "create table late ()",
        "alter table orders disable trigger all",
        "drop table orders",
    ] {
        assert_blocked(&trial.source, write);
    }
    trial.source.sql(
        "create temp table report as select * from orders;
         update report set note = '';
         drop table report",
    );

    // Neither a runner nor a second cutover may set the target's sequences back.
    trial.target.sql(WRITE);
    runner.terminate().succeeded();
    trial.ferry.catch_up();
    trial.ferry.succeeds("cutover", &["--yes"]).names("already");
    trial.target.sql(WRITE);

    trial.ferry.succeeds("drop", &["--yes"]);
    assert!(
        trial
            .source
            .holds("select count(*) = 0 from pg_replication_slots")
    );
    assert_blocked(&trial.source, WRITE);
    trial.ferry.succeeds("cutover", &["--undo"]);
    trial.source.sql(WRITE);
    assert_eq!(trial.source.installed(), "");
    assert_eq!(trial.target.installed(), "");
}

#[test]
fn brings_what_the_stream_does_not_and_can_be_undone_and_repeated() {
    let trial = Trial::started(&format!(
        "{SETUP} create unlogged table cache (id serial primary key, doc text, size int
           generated always as (length(doc)) stored)"
    ));
    trial.target.sql("create role app");
    trial.source.sql(
        r#"create role app;
           alter database trial set search_path = "$user", "Odd, one", public;
           alter role app in database trial set statement_timeout = '7s';
           insert into cache (doc) values (E'a\tb'), (null);
           insert into parts select g, g from generate_series(1, 900) g;
           select lo_from_bytea(7001, convert_to(repeat('xyz', 900000), 'UTF8')), lo_create(7002),
             lo_create(7003);
           alter large object 7001 owner to app;
           grant select on large object 7002 to app;
           comment on large object 7002 is 'it''s';
           alter table orders cluster on orders_pkey;
           cluster orders;
           create index by_note on orders (note);
           cluster orders using by_note"#,
    );
    // Autovacuum may get to a partition first, and never analyzes its root.
    trial.ferry.catch_up();
    trial.target.sql("analyze parts_1");
    let rest = "
        select * from cache order by id;
        select last_value from cache_id_seq;
        select oid, lomowner::regrole, lomacl, md5(lo_get(oid)),
          obj_description(oid, 'pg_largeobject') from pg_largeobject_metadata order by 1;
        select setrole::regrole, setconfig from pg_db_role_setting order by setrole";
    for change in [
        "select lo_unlink(7003), lo_put(7001, 5, 'new'); delete from cache where doc is null",
        WRITE,
    ] {
        trial.ferry.succeeds("cutover", &["--yes"]);
        trial.assert_equal();
        assert_eq!(trial.source.sql(rest), trial.target.sql(rest));
        assert!(trial.target.holds(
            "select count(distinct tablename) = 3 from pg_stats where tablename in ('parts',
               'parts_1', 'cache')"
        ));
        trial
            .ferry
            .succeeds("cutover", &["--undo"])
            .names("takes writes again");
        trial.source.sql(change);
    }
    trial.carry();
}

#[test]
fn a_timeout_or_a_crash_leaves_the_source_taking_writes() {
    let trial = Trial::started(&format!("{SETUP} create unlogged table cache (n int)"));
    let installed = trial.source.installed();
    trial
        .ferry
        .call("cutover", &[])
        .names("--yes")
        .exits_with(2);

    trial
        .source
        .sql(&format!("begin; {WRITE}; prepare transaction 'slow'"));
    let outcome = trial
        .ferry
        .call("cutover", &["--yes", "--timeout", "3s"])
        .names("timeout")
        .names("source takes writes");
    outcome.exits_with(1);
    trial
        .source
        .sql(&format!("{WRITE}; commit prepared 'slow'"));

    // The unlogged table is written while the source is blocked, so a lock on its row holds a
    // cutover there.
    trial.target.sql("insert into cache values (1)");
    let mut holder = trial.target.session();
    holder.sql("begin; select * from cache for update");
    let stuck = || {
        let cutover = Background::start(&mut trial.ferry.command("cutover", &["--yes"]));
        wait_for("the cutover blocks", || {
            cutover.text().contains("blocking writes")
        });
        wait_for("writes fail", || {
            trial
                .source
                .try_sql(WRITE)
                .is_err_and(|refusal| refusal.contains(BLOCKED))
        });
        cutover
    };
    drop(stuck());
    wait_for("the source takes writes", || {
        trial.source.try_sql(WRITE).is_ok()
    });
    stuck().terminate().exits_with(1);
    trial.source.sql(WRITE);
    assert_eq!(trial.source.installed(), installed);
}

#[test]
#[ignore = "long"]
fn a_transaction_that_stays_open_is_ended_and_one_that_commits_arrives() {
    let trial = Trial::started(SETUP);
    let mut prompt = trial.source.session();
    let mut idle = trial.source.session();
    prompt.sql(&format!("begin; {WRITE}"));
    idle.sql("begin; insert into parts values (1, 1)");
    let cutover = Background::start(&mut trial.ferry.command("cutover", &["--yes"]));
    wait_for("the cutover meets them", || {
        cutover.text().contains("preparing the block")
    });
    prompt.sql("commit");
    cutover.wait().succeeded().names("ended the transaction");
    trial.assert_equal();
    assert_eq!(
        trial
            .target
            .sql("select count(*), (select count(*) from parts) from orders"),
        "501|0"
    );
}

#[test]
fn a_policy_blocks_its_own_schema_changes_and_no_others_while_run_starts() {
    let trial = Trial::new(
        "create schema moves;
         create table moves.t (n int);
         create table named (n int);
         create table stays (n int)",
    );
    let ferry = trial
        .ferry
        .with_flags(&["--policy", "moves.*", "--policy", "public.named"]);
    ferry.catch_up();
    let mut runner = ferry.follow();
    ferry.succeeds("cutover", &["--yes"]);
    for write in [
        "create table moves.late ()",
        "alter table named add column m int",
        "drop table named",
        "truncate moves.t",
    ] {
        assert_blocked(&trial.source, write);
    }
    trial.source.sql(
        "insert into stays values (1);
         alter table stays add column m int;
         drop table stays;
         create table fresh ()",
    );
    assert!(runner.is_running(), "{}", runner.text());
}

#[test]
fn an_owner_blocks_only_the_policy() {
    let trial = Trial::new(
        "create role app login replication;
         grant create on database trial to app;
         create table stays (n int)",
    );
    trial.target.sql("create role app");
    trial.source.as_role("app").sql(
        "create schema moves;
         create table moves.t (id serial primary key);
         insert into moves.t default values",
    );
    let ferry = trial
        .ferry
        .with(|ferry| ferry.from = trial.source.as_role("app").url)
        .with_flags(&["--policy", "moves.*"]);
    ferry.catch_up();
    ferry
        .succeeds("cutover", &["--yes"])
        .names("schema changes on the source are not blocked");
    assert_blocked(&trial.source, "insert into moves.t default values");
    trial.source.sql("insert into stays values (1)");
    assert_eq!(
        trial
            .target
            .sql("insert into moves.t default values returning id"),
        "2"
    );
}
