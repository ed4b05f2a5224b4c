//! Backlogs that two sessions decode: one long transaction, whose start the target loads while the
//! source decodes the rest, and many short ones, in halves. Then, what a backlog leaves of the WAL.

use txferry_test_support::{Background, Cluster, Trial, Version, wait_for};

const SETUP: &str = "
    create table ledger (id int primary key, n int, body text);
    create table notes (id int primary key)";
const DEBUG: &[&str] = &["--log-level", "debug"];
const PREVIEWED: &str = "previewing a slice";
const READ_AGAIN: &str = "differs from its preview";

/// About 1.5 MB of WAL for each thousand.
fn fill(thousands: std::ops::Range<u32>) -> String {
    let low = thousands.start * 1000;
    let high = thousands.end * 1000 - 1;
    format!(
        "insert into ledger select g, 0, repeat(md5(g::text), 45) from generate_series({low},
           {high}) g;"
    )
}

/// Other transactions commit before the long one, within the preview and after it, and a savepoint
/// is rolled back across its end.
fn write_backlog(trial: &Trial) {
    trial.source.sql("insert into notes values (0)");
    let mut long = trial.source.session();
    long.sql(&format!("begin; {}", fill(0..20)));
    trial.source.sql("insert into notes values (1)");
    long.sql(&format!("savepoint s; {}", fill(20..60)));
    trial
        .source
        .sql("insert into notes values (2); delete from notes where id = 1");
    long.sql(&format!(
        "rollback to s; {} update ledger set n = 1 where id % 1000 = 0; commit",
        fill(50..80)
    ));
    trial.source.sql("delete from ledger where id % 5000 = 0");
}

#[test]
fn a_long_transaction_is_previewed() {
    let trial = Trial::started(SETUP);
    write_backlog(&trial);
    let log = trial.ferry.succeeds("run", DEBUG).text();
    assert!(log.contains(PREVIEWED), "{log}");
    assert!(!log.contains(READ_AGAIN), "{log}");
    trial.assert_equal();
    let tables = &trial.ferry.status()["tables"];
    let ledger = (tables.as_array().unwrap().iter()).find(|table| table["name"] == "public.ledger");
    let written = ledger.and_then(|table| table["changes_applied"].as_u64());
    assert!(written >= Some(50_000), "{tables}");
}

/// The setting reaches only the second session, which then cuts the transaction into other blocks.
#[test]
#[ignore = "long"]
fn a_slice_that_differs_from_its_preview_is_read_again() {
    let trial = Trial::started(SETUP);
    write_backlog(&trial);
    let mut holder = trial.target.session();
    holder.sql("begin; lock txferry.target_progress");
    let mut runner = Background::start(trial.ferry.command("run", DEBUG).arg("--until-caught-up"));
    trial.target.wait_until(
        "txferry has connected",
        "select exists (select from pg_locks where not granted)",
    );
    trial.stream_early();
    holder.sql("rollback");
    wait_for("txferry has caught up", || !runner.is_running());
    assert!(runner.text().contains(READ_AGAIN), "{}", runner.text());
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_source_with_no_slot_for_a_preview_goes_without() {
    let trial = started_with(&[("max_replication_slots", "2")]);
    write_backlog(&trial);
    let log = trial.ferry.succeeds("run", DEBUG).text();
    assert!(!log.contains(PREVIEWED), "{log}");
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_kill_during_a_preview_loses_nothing_and_leaves_no_slot() {
    let trial = Trial::started(SETUP);
    write_backlog(&trial);
    let runner = Background::start(&mut trial.ferry.command("run", DEBUG));
    wait_for("the preview starts", || runner.text().contains(PREVIEWED));
    drop(runner);
    trial.carry();
    trial.source.wait_until(
        "one slot is left",
        "select count(*) = 1 from pg_replication_slots",
    );
}

/// About 3.5 MB of WAL for each thousand jobs, which come and go. A job that is `counted` leaves a
/// row without a key, so that a transaction that is loaded twice would show.
fn jobs(thousands: u32, counted: bool) -> String {
    format!(
        "set synchronous_commit = off;
         do $$ begin for job in 1..{thousands} * 1000 loop
           insert into ledger values (-job, 0, repeat(md5(job::text), 50));
           update ledger set body = reverse(body) where id = -job;
           delete from ledger where id = -job;
           insert into done select job where {counted};
           commit;
         end loop; end $$"
    )
}

/// An open transaction, and prepared ones that commit and roll back, begin in each part of the
/// backlog and end in the second half.
#[test]
fn short_transactions_that_leave_little_are_decoded_in_halves() {
    let trial = Trial::started(&format!("{SETUP}; create table done (job int)"));
    trial.stream_early();
    let mut open = trial.source.session();
    open.sql("begin");
    let mut ends = Vec::new();
    for (part, (thousands, counted)) in [(20, false), (2, true), (30, true)].into_iter().enumerate()
    {
        open.sql("insert into done select -g from generate_series(1, 2000) g");
        for end in ["commit", "rollback"] {
            trial.source.sql(&format!(
                "begin; insert into done values (0); prepare transaction '{end}{part}'"
            ));
            ends.push(format!("{end} prepared '{end}{part}'"));
        }
        trial.source.sql(&jobs(thousands, counted));
    }
    for end in ends {
        trial.source.sql(&end);
    }
    open.sql("commit");
    let log = trial.ferry.succeeds("run", DEBUG).text();
    assert!(log.contains("in halves"), "{log}");
    trial.assert_equal();
}

/// Writes a backlog with a checkpoint at its end, from which a slot can restart. Returns a position
/// after the rows.
fn write_checkpointed(trial: &Trial, thousands: u32) -> String {
    for low in (0..thousands).step_by(20) {
        trial.source.sql(&fill(low..low + 20));
    }
    let written = trial.source.sql("select pg_current_wal_lsn()");
    trial.source.sql("checkpoint");
    written
}

fn has_slot_passed(trial: &Trial, column: &str, position: &str) -> bool {
    let sql = format!("select bool_and({column} >= '{position}') from pg_replication_slots");
    trial.source.sql(&sql) == "t"
}

#[test]
fn a_backlog_is_confirmed_at_its_end_and_freed_before_the_next_is_read() {
    let trial = Trial::started(SETUP);
    let first = write_checkpointed(&trial, 60);
    trial.ferry.catch_up();
    assert!(has_slot_passed(&trial, "confirmed_flush_lsn", &first));

    trial.source.sql("truncate ledger");
    let second = write_checkpointed(&trial, 40);
    trial.ferry.catch_up();
    assert!(has_slot_passed(&trial, "restart_lsn", &first));
    assert!(has_slot_passed(&trial, "confirmed_flush_lsn", &second));
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_backlog_of_over_a_gigabyte_is_freed_at_its_end() {
    let trial = Trial::started(SETUP);
    trial.source.sql(
        "select count(pg_logical_emit_message(false, 'filler', '') || pg_switch_wal()::text)
         from generate_series(1, 70)",
    );
    trial.source.sql("checkpoint");
    let written = write_checkpointed(&trial, 20);
    trial.ferry.catch_up();
    assert!(has_slot_passed(&trial, "restart_lsn", &written));
    trial.assert_equal();
}

/// A replication from a server of its own, which has these settings.
fn started_with(settings: &[(&str, &str)]) -> Trial {
    let version = Version::of_this_test();
    let source = Cluster::private(version, settings);
    let trial = Trial::between(source, Cluster::lease(version), SETUP);
    trial.ferry.catch_up();
    trial
}

#[test]
#[ignore = "long"]
fn a_backlog_is_freed_at_its_end_where_the_slot_has_a_limit() {
    let trial = started_with(&[("max_slot_wal_keep_size", "1GB")]);
    let written = write_checkpointed(&trial, 60);
    trial.ferry.catch_up();
    assert!(has_slot_passed(&trial, "restart_lsn", &written));
}

#[test]
#[ignore = "long"]
fn a_backlog_is_confirmed_through_sql_where_a_walsender_would_be_a_standby() {
    let trial = started_with(&[
        ("synchronous_standby_names", "*"),
        ("synchronous_commit", "local"),
    ]);
    let written = write_checkpointed(&trial, 60);
    trial.ferry.catch_up();
    assert!(has_slot_passed(&trial, "confirmed_flush_lsn", &written));
    trial.assert_equal();
}

#[test]
#[ignore = "long"]
fn a_backlog_is_confirmed_through_sql_where_no_walsender_is_free() {
    let trial = started_with(&[("max_wal_senders", "1")]);
    let written = write_checkpointed(&trial, 60);
    let mut as_walsender = trial.source.clone();
    as_walsender.url += "?replication=database";
    let _walsender = as_walsender.session();
    trial.source.wait_until(
        "the walsender is taken",
        "select exists (select from pg_stat_replication)",
    );
    let log = trial.ferry.succeeds("run", DEBUG).text();
    assert!(log.contains("moved without a walsender"), "{log}");
    assert!(has_slot_passed(&trial, "confirmed_flush_lsn", &written));
    trial.assert_equal();
}
