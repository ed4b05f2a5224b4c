//! `cutover --reverse`, and going back.

use std::time::{Duration, Instant};

use txferry_test_support::{
    Background, Cluster, Dice, Trial, Version, assert_equal, run, txferry, wait_for,
};

use super::{ORDERS, WRITE, backwards, takes_writes};

const SLOTS: &str = "select count(*) from pg_replication_slots where not temporary";
const LARGE_OBJECTS: &str = "select oid, lo_get(oid) from pg_largeobject_metadata order by 1";

#[test]
fn changes_go_back_with_no_copy_and_the_direction_can_be_turned_again() {
    let trial = Trial::new(&format!(
        "{ORDERS} create table notes (note text); insert into notes values ('a');
         create table lent (n int); alter table lent replica identity nothing;
         create unlogged table cache (n int); insert into cache values (1);
         select lo_from_bytea(7001, 'kept'), lo_from_bytea(7002, 'changed')"
    ));
    let (old, new) = (&trial.source, &trial.target);
    let (forth, back) = (&trial.ferry, &backwards(&trial.ferry));
    let untouched = "select (select xmin from orders where id = 50), xmin from pg_largeobject where loid = 7001";
    let versions = old.sql(untouched);
    let mut runs_forth = forth.follow();
    trial.settle(&mut runs_forth);
    new.sql("create table own (id serial primary key); insert into own default values");

    forth.succeeds("cutover", &["--yes", "--reverse"]);
    assert_eq!([old.sql(SLOTS), new.sql(SLOTS)], ["0", "1"]);
    new.sql(&format!(
        "{WRITE}; alter table orders add n int; update notes set note = 'b';
         insert into lent values (1); update lent set n = 2; insert into own default values;
         create table later (id int) partition by list (id);
         create table rest partition of later default; insert into later values (1);
         update cache set n = 2; select lo_put(7002, 0, 'CH'), lo_from_bytea(7003, 'new')"
    ));
    back.catch_up();
    assert_equal(new, old);
    for write in [
        WRITE,
        "truncate later",
        "delete from rest",
        "delete from own",
        "create table t ()",
    ] {
        assert!(
            old.try_sql(write).unwrap_err().contains("blocked"),
            "{write}"
        );
    }
    forth.call("run", &[]).names("reversed").exits_with(1);
    forth
        .call("cutover", &["--undo"])
        .names("both servers")
        .exits_with(1);

    let mut runs_back = back.follow();
    new.sql(WRITE);
    old.wait_until("the write is back", "select count(*) = 102 from orders");
    wait_for("it follows", || back.status()["state"] == "following");
    back.succeeds("cutover", &["--yes", "--reverse"]);
    assert!(takes_writes(old) && !takes_writes(new));
    assert_eq!(old.sql(untouched), versions);
    assert_eq!(old.sql(LARGE_OBJECTS), new.sql(LARGE_OBJECTS));
    assert_eq!(old.sql("table cache"), "2");

    // The first `run` has waited all the while, and goes on by itself.
    old.sql(WRITE);
    trial.settle(&mut runs_forth);
    assert_eq!(new.sql("select count(*), max(id) from orders"), "103|103");
    assert!(runs_back.is_running(), "{}", runs_back.text());
    forth.succeeds("cutover", &["--yes"]);
    assert!(takes_writes(new) && !takes_writes(old));
    runs_forth.terminate().succeeded();
    forth.succeeds("drop", &["--yes"]);
    runs_back.wait().succeeded();
    forth.succeeds("cutover", &["--undo"]);
    assert_eq!([old.installed(), new.installed()], ["", ""]);
    trial.assert_equal();
    assert_eq!(
        new.sql("select relreplident from pg_class where relname = 'lent'"),
        "n"
    );
}

#[test]
fn it_goes_from_a_newer_version_to_an_older_and_keeps_to_the_policy() {
    let [old, new] = [Version::Usual, Version::Newest].map(Cluster::lease);
    let trial = Trial::between(old, new, &format!("{ORDERS} create table stays (n int)"));
    let (old, new) = (&trial.source, &trial.target);
    let back = backwards(&trial.ferry);
    trial
        .ferry
        .with_flags(&["--exclude", "public.stays"])
        .catch_up();
    trial
        .ferry
        .succeeds("doctor", &["--reverse"])
        .names("lacks");
    trial.ferry.succeeds("cutover", &["--yes", "--reverse"]);
    new.sql(&format!(
        "{WRITE}; alter table orders add n int not null default 1 check (n > 0);
         create table stays (other text); insert into stays values ('new')"
    ));
    // The replication that was cut over can go, and the way back stays.
    trial
        .ferry
        .succeeds("drop", &["--yes"])
        .names("other direction stays");
    back.catch_up();
    back.succeeds("verify", &[]);
    old.sql("insert into stays values (1)");
    back.succeeds("cutover", &["--yes"]);
    assert_eq!(old.sql(&format!("{WRITE} returning id, n")), "102|1");
    assert_eq!(old.sql("table stays"), "1");
}

#[test]
fn a_failure_leaves_no_way_back_and_a_lost_new_server_can_be_given_up() {
    let trial = Trial::started(&format!(
        "{ORDERS} create table lent (n int); alter table lent replica identity nothing"
    ));
    let (old, new, ferry) = (&trial.source, &trial.target, &trial.ferry);
    let installed = [old.installed(), new.installed()];
    ferry
        .call(
            "cutover",
            &["--yes", "--reverse", "--before-block", "false"],
        )
        .exits_with(1);
    assert_eq!([old.installed(), new.installed()], installed);
    backwards(ferry)
        .call("run", &[])
        .names("swapped")
        .exits_with(1);
    old.sql(WRITE);
    trial.carry();

    ferry.succeeds("cutover", &["--yes", "--reverse"]);
    let mut drop = txferry();
    drop.args(["drop", "--yes", "--name", "trial", "--to", &old.url]);
    run(drop.arg("--state").arg(&ferry.state), "").succeeded();
    assert!(!takes_writes(old));
    ferry.succeeds("cutover", &["--undo"]);
    assert!(takes_writes(old));
}

#[test]
#[ignore = "long"]
fn what_would_stop_the_way_back_is_named_before_anything_is_blocked() {
    let version = Version::of_this_test();
    let new = Cluster::private(version, &[("wal_level", "replica")]);
    let trial = Trial::between(Cluster::lease(version), new, ORDERS);
    let ferry = &trial.ferry;
    let cause = "the new server's wal_level is replica";
    ferry.succeeds("doctor", &[]).names(cause);
    ferry
        .call("doctor", &["--reverse"])
        .names(cause)
        .exits_with(1);
    ferry.catch_up();
    let installed = trial.source.installed();
    for last in ["--yes", "--dry-run"] {
        ferry
            .call("cutover", &["--reverse", last])
            .names(cause)
            .exits_with(1);
    }
    assert_eq!(trial.source.installed(), installed);
}

#[test]
#[ignore = "long"]
fn a_kill_at_any_moment_never_lets_both_take_writes_and_the_same_command_finishes() {
    const TURNS: usize = 24;
    let trial = Trial::started(ORDERS);
    let mut ferry = trial.ferry.clone();
    let mut ends = [&trial.source, &trial.target];
    let mut dice = Dice(21);
    let mut duration = Duration::ZERO;
    let flags = ["--yes", "--reverse"];
    for turn in 0..TURNS {
        let [from, to] = ends;
        from.sql(WRITE);
        let mut runner = (turn % 2 == 1).then(|| ferry.follow());
        if turn > 0 {
            let killed = Background::start(&mut ferry.command("cutover", &flags));
            std::thread::sleep(duration * (30 + dice.below(80) as u32) / 100);
            drop(killed);
            let claims = "select count(*) = 0 from pg_locks where classid = x'74786663'::int";
            ends.iter()
                .for_each(|end| end.wait_until("its sessions end", claims));
            assert!(!(takes_writes(from) && takes_writes(to)), "in turn {turn}");
        }
        let started = Instant::now();
        let outcome = ferry.succeeds("cutover", &flags);
        if !outcome.stdout.contains("already") {
            duration = started.elapsed();
        }
        assert!(takes_writes(to) && !takes_writes(from), "in turn {turn}");
        assert_eq!(
            to.sql("select count(*) from orders"),
            (101 + turn).to_string()
        );
        wait_for("one slot is left", || {
            [from.sql(SLOTS), to.sql(SLOTS)] == ["0", "1"]
        });
        if let Some(runner) = &mut runner {
            assert!(runner.is_running(), "{}", runner.text());
        }
        ferry = backwards(&ferry);
        ends.reverse();
    }
    trial.assert_equal();
}
