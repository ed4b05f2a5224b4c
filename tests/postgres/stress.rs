//! Large jobs, busy sources and outages, at sizes that a debug build handles in seconds.
//! `TEST_SCALE` multiplies them.

use std::time::Duration;

use txferry_test_support::{Background, Trial, wait_for};

const MAX_MEGABYTES: u64 = 512;
const SETUP: &str = "
    create table ledger (id int primary key, note text);
    insert into ledger values (0, 'first');
    create table notes (note text);
    create table packed (id int primary key, n int, body text);
    create table loose (id int primary key, n int, body text);
    alter table loose alter body set storage external;";

fn sized(size: usize) -> usize {
    size * std::env::var("TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

fn fill(table: &str, low: usize, count: usize) -> String {
    format!(
        "insert into {table} select g, repeat(md5(g::text), 4) from generate_series({low}, {}) g;",
        low + count - 1
    )
}

/// Waits for all that the source has committed, and checks how much memory that took.
#[track_caller]
fn assert_arrives_in_bounded_memory(trial: &Trial, runner: &mut Background) {
    trial.source.sql("insert into notes values ('end')");
    trial.arrives(runner, "select count(*) = 1 from notes where note = 'end'");
    let peak = runner.peak_megabytes();
    assert!(peak <= MAX_MEGABYTES, "txferry held {peak} MB");
}

/// The values take 1 kB each in WAL and on disk, and 600 MB in all once they are sent.
#[test]
#[ignore = "long"]
fn a_transaction_larger_than_memory() {
    let trial = Trial::started(SETUP);
    trial.source.sql(&format!(
        "insert into packed select g, 0, repeat(md5(g::text), 3125) from generate_series(1, {}) g",
        sized(6000)
    ));
    assert_arrives_in_bounded_memory(&trial, &mut trial.ferry.follow());
    let sample =
        "select count(*), sum(id), sum(hashtext(body)) filter (where id % 50 = 0) from packed";
    assert_eq!(trial.source.sql(sample), trial.target.sql(sample));
}

#[test]
#[ignore = "long"]
fn the_log_shrinks_behind_a_forgotten_prepared_transaction() {
    let trial = Trial::started(SETUP);
    let mut runner = trial.ferry.follow();
    trial
        .source
        .sql("begin; insert into ledger values (1, 'late'); prepare transaction 'forgotten'");
    trial.source.sql(
        "insert into packed select g, 0, repeat(md5(g::text), 3125) from generate_series(1, 5600) g",
    );
    trial.arrives(&mut runner, "select count(*) = 5600 from packed");
    wait_for("the log has shrunk", || {
        let files = std::fs::read_dir(trial.ferry.state.join("trial/log")).unwrap();
        let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
        sizes.sum::<u64>() < 128 << 20
    });

    drop(runner);
    trial.source.sql("commit prepared 'forgotten'");
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("select count(*) from ledger"), "2");
}

#[test]
fn a_long_transaction_while_following() {
    let trial = Trial::started(SETUP);
    trial.stream_early();
    let mut runner = trial.ferry.follow();
    let churn =
        "update ledger set note = 'again' where id % 50 = 1; delete from ledger where id % 100 = 2";
    trial.source.sql(&format!(
        "begin; {} {churn}; commit",
        fill("ledger", 1, sized(100_000))
    ));
    assert_arrives_in_bounded_memory(&trial, &mut runner);
    trial.assert_equal();
}

#[test]
fn a_giant_value_is_copied_changed_and_left_unchanged() {
    let value = |seed| format!("repeat(md5('{seed}'), {})", sized(10_000_000) / 32);
    let trial = Trial::started(&format!(
        "{SETUP} insert into loose values (1, 0, {})",
        value("a")
    ));
    trial.source.sql(&format!(
        "insert into loose values (2, 0, {}); update loose set n = 1",
        value("b")
    ));
    trial.carry();
    trial.source.sql(&format!(
        "update loose set body = {} where id = 1; update loose set id = 3 where id = 2",
        value("c")
    ));
    trial.carry();
}

#[test]
fn many_tables() {
    let each = |statement: &str, step| -> String {
        (0..sized(100))
            .step_by(step)
            .map(|number| statement.replace('#', &number.to_string()))
            .collect()
    };
    let trial = Trial::started(&each(
        "create table t# (id int primary key, n int); insert into t# values (1, #);",
        1,
    ));
    trial.source.sql(&format!(
        "begin; {} commit",
        each("update t# set n = n + 1; insert into t# values (2, 0);", 1)
    ));
    trial.source.sql(&each(
        "alter table t# add extra int default 7; delete from t# where id = 1;",
        10,
    ));
    trial.source.sql(&each(
        "drop table t#; create table u# (id int primary key); insert into u# values (#);",
        25,
    ));
    trial.carry();
    trial.ferry.succeeds("verify", &[]);
    trial.ferry.succeeds("drop", &["--yes"]);
}

/// A third of the savepoints are rolled back, and one in twenty is never released. The work is
/// carried first as a backlog, and then streamed.
#[test]
fn many_savepoints() {
    let work = |low: usize| {
        let step = |n: usize| {
            let rows = fill("ledger", low + 20 * n, 20);
            let earlier = low + 20 * n - 1;
            let rollback = if n.is_multiple_of(3) {
                "rollback to s;"
            } else {
                ""
            };
            let release = if n.is_multiple_of(20) {
                ""
            } else {
                "release s;"
            };
            format!(
                "savepoint s;
                 {rows} update ledger set note = '{n}' where id = {earlier};
                 {rollback} {release}\n"
            )
        };
        format!(
            "begin; {} commit",
            (0..sized(1500)).map(step).collect::<String>()
        )
    };
    let trial = Trial::started(SETUP);
    trial.source.sql(&work(1));
    trial.carry();
    trial.stream_early();
    let mut runner = trial.ferry.follow();
    trial.source.sql(&work(100_000_000));
    trial.settle(&mut runner);
}

#[test]
fn twenty_open_transactions() {
    let trial = Trial::started(SETUP);
    let rows = sized(1000);
    trial.stream_early();
    let mut runner = trial.ferry.follow();
    let mut sessions: Vec<_> = (0..20).map(|_| trial.source.session()).collect();
    for turn in 0..80 {
        let begin = if turn < 20 { "begin;" } else { "" };
        sessions[turn % 20].sql(&format!(
            "{begin} {}",
            fill("ledger", 1 + turn * rows, rows)
        ));
    }
    trial.source.sql("insert into notes values ('small')");
    trial.arrives(&mut runner, "select count(*) = 1 from notes");
    assert_eq!(
        trial.target.sql("select count(*) from ledger"),
        "1",
        "uncommitted rows are visible"
    );
    for (turn, session) in sessions.iter_mut().rev().enumerate() {
        session.sql(if turn % 4 == 0 { "rollback" } else { "commit" });
    }
    assert_arrives_in_bounded_memory(&trial, &mut runner);
    trial.assert_equal();
    wait_for("the map is empty", || trial.ferry.txn_map().is_empty());
}

#[test]
fn writers_during_the_first_copy() {
    const BOOKS: &str = "
        select count(distinct total) = 1 from (select sum(abalance) total from pgbench_accounts
        union all select sum(tbalance) from pgbench_tellers union all select sum(bbalance)
          from pgbench_branches
        union all select sum(delta) from pgbench_history) sums";
    let trial = Trial::new(SETUP);
    let pgbench =
        |arguments: &[&str]| Background::start(&mut trial.source.program("pgbench", arguments));
    pgbench(&["-iq", "-s", &sized(1).to_string()])
        .wait()
        .succeeded();
    let mut writers = pgbench(&["-n", "-c", "4", "-R", "300", "-T", "300"]);
    trial.source.wait_until(
        "pgbench starts",
        "select count(*) > 20 from pgbench_history",
    );
    for _ in 0..2 {
        trial.ferry.catch_up();
        assert!(
            trial.target.holds(BOOKS),
            "the target shows a state that the source never had"
        );
    }
    assert!(
        writers.is_running(),
        "the application failed: {}",
        writers.text()
    );
    assert!(
        writers.text().lines().count() <= 1,
        "the application failed: {}",
        writers.text()
    );
    drop(writers);
    trial.source.wait_until(
        "the writers are gone",
        "select count(*) = 0 from pg_stat_activity where application_name = 'pgbench'",
    );
    trial.carry();
}

/// Makes the changes in overlapping transactions, each on its own table, so that one of them is
/// open whenever the copy takes its snapshot. `#` stands for the table.
fn during_the_first_copy(changes: &[&str]) {
    let tables: Vec<String> = (0..9).map(|number| format!("t{number}")).collect();
    let create = |table: &String| {
        format!(
            "create table {table} (id int primary key, note text); {}",
            fill(table, 1, sized(5000))
        )
    };
    let trial = Trial::new(&tables.iter().map(create).collect::<String>());
    let start = |(place, table): (usize, &String)| {
        let pause = format!("select pg_sleep({place} * 0.25)");
        let change = changes[place % changes.len()].replace('#', table) + "; select pg_sleep(0.45)";
        Background::start(&mut trial.source.psql(&["-c", &pause, "-c", &change]))
    };
    let applications: Vec<Background> = tables.iter().enumerate().map(start).collect();
    trial.ferry.catch_up();
    for application in applications {
        application.wait().succeeded();
    }
    trial.carry();
}

#[test]
fn schema_changes_during_the_first_copy() {
    during_the_first_copy(&[
        "alter table # add extra int default 7; update # set extra = 8 where id < 9",
        "alter table # rename to #_new; alter table #_new drop note; insert into #_new values (0)",
        "create table #_new as select * from # where id < 500; drop table #",
    ]);
}

#[test]
fn rewrites_during_the_first_copy() {
    during_the_first_copy(&[
        "alter table # alter note type int using length(note) + id",
        "alter table # add luck float8 default random()",
        "cluster # using #_pkey",
        "truncate #; insert into # values (1, 'after')",
    ]);
}

/// txferry is killed later each time, with the source moving on in between, until one run gets to
/// the end.
/// The kill comes during ANALYZE, when every object has been made.
#[test]
fn a_kill_at_the_end_of_the_first_copy() {
    let trial = Trial::new(
        "create function gate(int) returns int language plpgsql immutable
           as 'begin perform pg_advisory_xact_lock_shared(1); return $1; end';
         create table private as select 1 as id;
         create statistics gated on (gate(id)) from private;
         alter default privileges grant select on tables to public;
         alter default privileges in schema public grant insert on tables to public;
         create function notice() returns event_trigger language plpgsql as 'begin end';
         create event trigger notice on ddl_command_end execute function notice();
         alter event trigger notice enable always",
    );
    let mut gate = trial.target.session();
    gate.sql("select pg_advisory_lock(1)");
    let runner = trial.ferry.follow();
    trial.target.wait_until(
        "ANALYZE waits",
        "select count(*) > 0 from pg_stat_activity where wait_event = 'advisory'",
    );
    drop(runner);
    gate.sql("select pg_advisory_unlock(1)");
    trial.carry().names("goes on from what the target has");
}

#[test]
#[ignore = "long"]
fn kills_during_the_first_copy() {
    let trial = Trial::new(&format!(
        "{SETUP} {} insert into notes select note from ledger",
        fill("ledger", 1, sized(50_000))
    ));
    for kills in 0.. {
        assert!(kills < 24, "no run got to the end");
        let mut run = Background::start(&mut trial.ferry.command("run", &["--until-caught-up"]));
        std::thread::sleep(Duration::from_secs_f64(0.02 * 1.5f64.powi(kills)));
        if !run.is_running() {
            run.wait().succeeded();
            break;
        }
        drop(run);
        trial.source.sql(&format!(
            "insert into notes values ('{kills}'); delete from ledger where id = {kills}"
        ));
    }
    trial.assert_equal();
    trial.ferry.succeeds("drop", &["--yes"]);
    trial.source.wait_until(
        "no killed run leaves a slot",
        "select count(*) = 0 from pg_replication_slots",
    );
}

/// Waits until the slot needs none of the WAL that has been written so far. Slots move at
/// checkpoints.
pub fn assert_wal_released(trial: &Trial, runner: &mut Background) {
    let admin = trial.source_cluster.admin();
    let written = admin.sql("select pg_current_wal_insert_lsn()");
    wait_for("the source's WAL is released", || {
        assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
        admin.sql("select pg_current_xact_id(); checkpoint");
        admin.holds(&format!(
            "select restart_lsn >= '{written}' from pg_replication_slots"
        ))
    });
}

#[test]
fn an_idle_database_pins_no_wal_and_needs_no_state_folder() {
    let trial = Trial::started(SETUP);
    let copied_by = || trial.target.sql("select xmin from ledger where id = 0");
    let first_copy = copied_by();
    for turn in 0..2 {
        if turn == 1 {
            let mut runner = trial.ferry.follow();
            let rows = fill("busy", 1, sized(20_000));
            trial.source_cluster.admin().sql(&format!(
                "create table busy (id int, note text); {rows} drop table busy"
            ));
            assert_wal_released(&trial, &mut runner);
            runner.terminate().succeeded();
        }
        std::fs::remove_dir_all(&trial.ferry.state).unwrap();
        trial.source.sql(&format!(
            "{} alter table notes add x{turn} int",
            fill("ledger", 1 + 100 * turn, 100)
        ));
        trial.carry();
    }
    assert_eq!(copied_by(), first_copy, "the first copy was made again");
}

/// txferry outlives the first outage, and is killed in the second, when only its own log has the
/// changes.
#[test]
#[ignore = "long"]
fn a_target_that_is_down_pins_no_wal() {
    let trial = Trial::started(SETUP);
    let rows = sized(10_000);
    let mut runner = trial.ferry.follow();
    for turn in 0..2 {
        if turn == 1 {
            trial.target_cluster.restart().unwrap();
        }
        trial
            .source
            .sql(&format!("insert into notes values ('before {turn}')"));
        trial.settle(&mut runner);
        trial.target_cluster.crash().unwrap();
        trial.source.sql(&format!(
            "{} alter table notes add x{turn} int default 1;
             delete from ledger where id % 10 = {turn}",
            fill("ledger", 1 + turn * rows, rows)
        ));
        assert_wal_released(&trial, &mut runner);
    }
    drop(runner);
    trial.target_cluster.restart().unwrap();
    trial.carry();
}
