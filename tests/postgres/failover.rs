//! Sources that fail over, are restored or are cloned, and sources with standbys.

use txferry_test_support::{Cluster, Trial, Version};

const SETUP: &str = "create table t (id int primary key, note text); insert into t values (0, 'a')";
const FORKED: &str = "history is not the one";

/// Commits one row at a time.
fn commits(keys: std::ops::Range<u32>) -> String {
    keys.map(|key| format!("insert into t values ({key});"))
        .collect()
}

fn on_own_source(version: Version) -> Trial {
    Trial::between(
        Cluster::private(version, &[]),
        Cluster::lease(version),
        SETUP,
    )
}

/// Checks that no command takes the target for a good one, and that a reconcile mends it.
fn assert_refused_until_reconciled(trial: &Trial) {
    let before = trial.target.visible();
    let status = || trial.ferry.call("status", &["--max-lag", "1h"]);
    status().names(FORKED).exits_with(1);
    for verb in ["run", "doctor"] {
        trial.ferry.call(verb, &[]).names(FORKED).exits_with(1);
    }
    // The refusal holds although the slot is moved to just where the target is.
    let position = trial
        .target
        .sql("select position from txferry.target_progress");
    trial.source.sql(&format!(
        "select pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + {position})
         from pg_replication_slots"
    ));
    for (verb, more) in [
        ("run", &[][..]),
        ("resync", &["t"]),
        ("cutover", &["--yes"]),
    ] {
        trial.ferry.call(verb, more).names(FORKED).exits_with(1);
    }
    assert_eq!(trial.target.visible(), before);

    trial.ferry.succeeds("run", &["--reconcile"]);
    trial.source.sql(&commits(9000..9001));
    trial.carry();
    status().succeeded();
}

#[test]
fn a_source_that_was_restored_on_the_same_timeline_is_refused() {
    let mut trial = on_own_source(Version::of_this_test());
    trial.ferry.catch_up();
    let snapshot = trial.source_cluster.disk_snapshot();
    trial.source.sql(&commits(1..20));
    trial.carry();
    snapshot.restart().unwrap();
    trial.replace_source(snapshot);
    trial.source.sql(&commits(1000..1500));
    assert_refused_until_reconciled(&trial);
}

/// Some cluster managers copy a slot's file to the standby, even from past what that has received.
#[test]
fn a_standby_that_was_behind_is_refused_by_its_timeline() {
    let mut trial = on_own_source(Version::of_this_test());
    trial.ferry.catch_up();
    let standby = trial.source_cluster.disk_snapshot();
    trial.source.sql(&commits(1..20));
    trial.carry();
    standby.write_file("standby.signal", b"").unwrap();
    standby.restart().unwrap();
    standby.promote();
    let position = trial
        .target
        .sql("select position from txferry.target_progress");
    trial.replace_source(standby);
    trial.source.sql(&format!(
        "{} select pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + {position})
         from pg_replication_slots",
        commits(1000..1500)
    ));
    trial.ferry.call("run", &[]).names("leaves timeline 1");
    assert_refused_until_reconciled(&trial);
}

#[test]
fn a_clone_is_refused_and_the_true_source_goes_on() {
    let trial = on_own_source(Version::of_this_test());
    trial.ferry.succeeds("dump", &[]);
    let follower = trial.ferry.with(|ferry| ferry.name = "follower".into());
    follower.catch_up();
    let clone = trial.source_cluster.disk_snapshot();
    trial.source.sql(&commits(1..20));
    follower.catch_up();
    trial.ferry.succeeds("dump", &[]);
    clone.restart().unwrap();
    clone.database("trial").sql(&commits(1000..1500));

    for (ferry, verb) in [(&follower, "run"), (&trial.ferry, "dump")] {
        let mistaken = ferry.with(|ferry| ferry.from = clone.url("trial"));
        mistaken.call(verb, &[]).names(FORKED).exits_with(1);
        trial.source.sql("update t set note = note || 'b'");
        ferry.succeeds(verb, &[]);
    }
    follower.catch_up();
    trial.assert_equal();
}

/// The lost WAL holds a prepare, and no commit of this database. The prepared transaction's id and
/// the lost positions are then used again.
#[test]
fn a_restore_that_loses_no_commit_is_followed() {
    let mut trial = on_own_source(Version::of_this_test());
    trial.ferry.catch_up();
    trial.source.sql(&commits(1..3));
    let snapshot = trial.source_cluster.disk_snapshot();
    trial
        .source_cluster
        .admin()
        .sql("create table noise as select generate_series(1, 20000)");
    trial
        .source
        .sql("begin; insert into t values (-1); prepare transaction 'lost'");
    trial.ferry.catch_up();
    assert_eq!(trial.ferry.txn_map().len(), 1);

    snapshot.restart().unwrap();
    trial.replace_source(snapshot);
    trial.source.sql(&commits(1000..1020));
    trial.carry();
    assert!(
        trial
            .target
            .holds("select count(*) = 0 from pg_prepared_xacts")
    );
}

/// The log has taken over, and holds commits that the source has lost and the target never got.
#[test]
#[ignore = "long"]
fn a_log_that_is_ahead_of_a_restored_source_is_refused() {
    let version = Version::of_this_test();
    let clusters = [(); 2].map(|()| Cluster::private(version, &[]));
    let [source, target] = clusters;
    let mut trial = Trial::between(source, target, SETUP);
    let mut runner = trial.ferry.follow();
    trial.settle(&mut runner);
    trial.target_cluster.crash().unwrap();
    let take_over = |trial: &Trial, keys| {
        trial.source.sql(&commits(keys));
        let head = trial.source.sql("select pg_current_wal_lsn()");
        let is_confirmed =
            format!("select confirmed_flush_lsn >= '{head}' from pg_replication_slots");
        trial
            .source
            .wait_until("the log has taken over", &is_confirmed);
    };
    take_over(&trial, 1..20);
    // A start without the target outlives this restart of the source.
    let snapshot = trial.source_cluster.disk_snapshot();
    take_over(&trial, 20..40);
    drop(runner);

    trial.target_cluster.restart().unwrap();
    snapshot.restart().unwrap();
    trial.replace_source(snapshot);
    trial.source.sql(&commits(1000..1500));
    let outcome = trial.ferry.call("run", &[]);
    if outcome.code != Some(0) {
        outcome.names(FORKED);
        trial.ferry.succeeds("run", &["--reconcile"]);
    }
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn an_older_slot_becomes_a_failover_slot_and_no_backlog_passes_the_standby() {
    let trial = on_own_source(Version::Newest);
    trial.ferry.catch_up();
    let slot = trial
        .source
        .sql("select slot_name from pg_replication_slots");
    let mut walsender = trial.source.clone();
    walsender.url += "?replication=database";
    walsender.sql(&format!("ALTER_REPLICATION_SLOT {slot} (FAILOVER false)"));
    let standby = trial.source_cluster.standby();
    trial
        .ferry
        .succeeds("doctor", &[])
        .names("synchronized_standby_slots is empty");
    trial
        .source_cluster
        .set("synchronized_standby_slots", "standby");
    trial
        .source_cluster
        .set("idle_replication_slot_timeout", "1d");
    trial.carry();
    assert!(
        trial
            .source
            .holds("select bool_or(failover) from pg_replication_slots")
    );

    standby.crash().unwrap();
    trial
        .source
        .sql("insert into t select generate_series(1, 20000)");
    let findings = trial.ferry.succeeds("doctor", &[]);
    findings
        .names("which no standby is using")
        .names("idle_replication_slot_timeout");
    let mut runner = trial.ferry.follow();
    txferry_test_support::wait_for("run says what it waits for", || {
        runner.text().contains("until its standby has them")
    });
    assert_eq!(trial.target.sql("select count(*) from t"), "1");
    standby.restart().unwrap();
    trial.settle(&mut runner);
}

#[test]
#[ignore = "long"]
fn commits_never_wait_for_txferry_and_its_slot_moves_all_the_same() {
    let trial = on_own_source(Version::of_this_test());
    let mut runner = trial.ferry.follow();
    trial.settle(&mut runner);
    let _standby = trial.source_cluster.standby();
    trial.source_cluster.set("synchronous_standby_names", "*");
    trial
        .ferry
        .succeeds("doctor", &[])
        .names("never acts as a synchronous standby");
    let mut reader = trial.target.session();
    reader.sql("begin; lock table t");
    trial.source.sql(&commits(1..20));
    reader.sql("commit");

    let head = trial.source.sql("select pg_current_wal_lsn()");
    let is_confirmed =
        format!("select bool_or(confirmed_flush_lsn >= '{head}') from pg_replication_slots");
    trial.source.wait_until("the slot has moved", &is_confirmed);
    let synchronous = "select application_name from pg_stat_replication where sync_state = 'sync'";
    assert_eq!(trial.source.sql(synchronous), "standby");
    trial.settle(&mut runner);
}
