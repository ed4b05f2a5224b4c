//! Sources that were kept from sending everything, and what `drop` takes on trust.

use txferry_test_support::{Trial, Version};

const SETUP: &str = "create table t (id int primary key, n int); insert into t values (0, 0)";

/// SQL that runs `work` while the event triggers are disabled.
fn without_triggers(work: &str) -> String {
    let switch = |how: &str| {
        format!(
            "select format('alter event trigger %I {how}', evtname) from pg_event_trigger \\gexec\n"
        )
    };
    format!("{}{work};\n{}", switch("disable"), switch("enable always"))
}

fn assert_refused_until_reconciled(trial: &Trial, cause: &str) {
    for (verb, more) in [
        ("run", &[][..]),
        ("run", &[]),
        ("status", &["--max-lag", "1h"]),
        ("resync", &["t"]),
        ("cutover", &["--yes"]),
    ] {
        trial.ferry.call(verb, more).names(cause).exits_with(1);
    }
    trial.ferry.succeeds("run", &["--reconcile"]);
    trial.source.sql("update t set n = n + 1");
    trial.carry();
    trial.ferry.succeeds("status", &["--max-lag", "1h"]);
}

#[test]
fn triggers_that_were_off_for_a_while() {
    let trial = Trial::started(SETUP);
    let unseen = without_triggers("alter table t alter n type int using n + 7");
    trial.source.sql(&unseen);
    assert_refused_until_reconciled(&trial, "event triggers have been altered");

    let mut runner = trial.ferry.follow();
    trial.source.sql("update t set n = 1");
    trial.settle(&mut runner);
    trial.source.sql(&unseen);
    runner.wait().names("event trigger").exits_with(1);
    assert_refused_until_reconciled(&trial, "event trigger");
}

#[test]
fn a_publication_that_was_narrowed_for_a_while() {
    let trial = Trial::started(SETUP);
    trial.source.sql(
        "alter publication txferry_trial set (publish = 'insert'); update t set n = 5;
         alter publication txferry_trial set (publish = 'insert, update, delete, truncate')",
    );
    assert_refused_until_reconciled(&trial, "publication");
}

#[test]
fn a_dump_notices_too() {
    let trial = Trial::new(SETUP);
    trial.ferry.succeeds("dump", &[]);
    trial
        .source
        .sql(&without_triggers("create table unseen ()"));
    trial.refuses(&trial.ferry, "dump", "event triggers have been altered");
}

/// A superuser can turn the triggers off for one session, which alters nothing. Both types have
/// four bytes, so the rows would load.
#[test]
fn a_type_that_changed_unseen_is_told_by_the_stream() {
    let trial = Trial::on(Version::Newest, SETUP);
    trial.ferry.catch_up();
    trial.source.sql(
        "set event_triggers = off; alter table t alter n type float4; insert into t values (1, 9)",
    );
    trial.carry().names("read again");
}

#[test]
fn status_fails_after_a_load_has_stopped_until_one_gets_further() {
    let trial = Trial::started(SETUP);
    trial.target.sql("delete from t");
    trial.source.sql("update t set n = 1");
    trial.ferry.call("run", &[]).exits_with(1);
    let elsewhere = trial.ferry.with(|ferry| ferry.state.push("elsewhere"));
    let status = || elsewhere.call("status", &["--max-lag", "1h"]);
    status().names("drifted").exits_with(1);
    trial.ferry.succeeds("resync", &["t"]);
    status().succeeded();
}

#[test]
fn drop_refuses_ends_that_do_not_belong_together() {
    let trial = Trial::started(SETUP);
    let other_source = trial.source_cluster.create("other", "");
    let other_target = trial.target_cluster.create("other", "");
    let other = trial.ferry.with(|ferry| {
        ferry.from.clone_from(&other_source.url);
        ferry.to.clone_from(&other_target.url);
        ferry.state.push("other");
    });
    other.catch_up();
    let crossed = other.with(|ferry| ferry.to.clone_from(&trial.target.url));
    crossed
        .call("drop", &["--yes"])
        .names("another source")
        .exits_with(1);
    let swapped = other.with(|ferry| std::mem::swap(&mut ferry.from, &mut ferry.to));
    swapped
        .call("drop", &["--yes"])
        .names("swapped")
        .exits_with(1);
    trial.carry();
    other.catch_up();
}
