//! After a cutover the target is the application's.

use txferry_test_support::{Outcome, Trial, run, txferry};

const SETUP: &str = "
    create table orders (id serial primary key, state text);
    insert into orders (state) values ('old'), ('old')";

/// `cutover --undo`, with no `--to`.
fn undo_on_source(trial: &Trial) -> Outcome {
    let mut command = txferry();
    command.args([
        "cutover",
        "--undo",
        "--name",
        "trial",
        "--from",
        &trial.source.url,
    ]);
    run(command.arg("--state").arg(&trial.ferry.state), "").succeeded()
}

#[test]
fn nothing_overwrites_the_applications_writes_unless_the_user_names_the_database() {
    let trial = Trial::new(SETUP);
    let ferry = &trial.ferry;
    let mut runner = ferry.follow();
    trial.settle(&mut runner);
    ferry.succeeds("cutover", &["--yes"]);
    trial
        .target
        .sql("insert into orders (state) values ('new'); update orders set state = 'paid'");
    let written = trial.target.visible();
    assert_eq!(ferry.status()["state"], "cut_over");
    ferry
        .call("resync", &["orders"])
        .names("cut over")
        .exits_with(1);

    ferry
        .succeeds("cutover", &["--undo"])
        .names("has changed")
        .names("public.orders");
    trial
        .source
        .sql("update orders set state = 'stale'; select setval('orders_id_seq', 1)");
    // The source is told to discard that once the log has it, so `run` has read it by then.
    let head = trial.source.sql("select pg_current_wal_lsn()");
    let is_read = format!("select confirmed_flush_lsn >= '{head}' from pg_replication_slots");
    trial.source.wait_until("the log has taken over", &is_read);
    runner.terminate().succeeded();
    for (verb, more) in [
        ("run", &[][..]),
        ("run", &["--reconcile"]),
        ("resync", &["orders"]),
        ("cutover", &["--yes"]),
        ("status", &["--max-lag", "1h"]),
    ] {
        ferry.call(verb, more).names("cut over").exits_with(1);
    }
    let overwrite = |database| ferry.call("run", &["--reconcile", "--overwrite-target", database]);
    overwrite("other").names("\"trial\"").exits_with(1);
    assert_eq!(trial.target.visible(), written);

    overwrite("trial").succeeded();
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn any_change_of_the_target_is_found_and_an_unchanged_one_follows_again() {
    let trial = Trial::started(SETUP);
    let ferry = &trial.ferry;
    ferry.succeeds("cutover", &["--yes"]);
    undo_on_source(&trial);
    trial
        .source
        .sql("insert into orders (state) values ('back')");
    trial.carry().names("unchanged");

    for (change, cause) in [
        (
            "delete from orders where id = 1",
            "the rows of public.orders",
        ),
        ("select nextval('orders_id_seq')", "its sequences"),
        ("create index on orders (state)", "its schema"),
    ] {
        ferry.succeeds("cutover", &["--yes"]);
        trial.target.sql(change);
        undo_on_source(&trial);
        ferry.call("run", &[]).names(cause).exits_with(1);
        ferry.succeeds("run", &["--reconcile", "--overwrite-target", "trial"]);
    }
}

#[test]
fn a_reconcile_after_the_drop_is_refused_while_the_source_is_blocked() {
    let trial = Trial::started(SETUP);
    trial.ferry.succeeds("cutover", &["--yes"]);
    trial.ferry.succeeds("drop", &["--yes"]);
    trial
        .target
        .sql("insert into orders (state) values ('new')");
    trial.refuses(&trial.ferry.with_flags(&["--reconcile"]), "run", "cut over");
}
