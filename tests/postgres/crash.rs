//! Money moves on the source while txferry, the source and the target are killed at random.
//!
//! A reader on the target checks all the while that the books balance and that history never
//! shrinks. txferry has to outlive the servers' crashes by itself. `TEST_FAULTS` and `TEST_SEED`
//! give a longer run, or another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use txferry_test_support::{Background, Cluster, Database, Dice, Trial, Version};

const SETUP: &str = "
    create table accounts (id int primary key, balance bigint not null);
    create table moves (amount int, note text);
    insert into accounts select g, 0 from generate_series(0, 2000) g;
    create procedure move(n int) language plpgsql as $$ declare d int; begin
      for i in 1..n loop
        d := 1 + random() * 100;
        update accounts set balance = balance + d where id = (select 1 + (random() * 1999)::int);
        update accounts set balance = balance - d where id = 0;
        insert into moves values (d);
      end loop; end $$;";
/// Two sums that are 0 in every committed state, and the number of moves.
const BOOKS: &str = "
    select (select sum(balance) from accounts),
      (select balance from accounts where id = 0) + coalesce(sum(amount), 0), count(*) from moves";
/// Rolls back the prepared transactions that a crash has left behind.
const UNSETTLED: &str =
    "select format('rollback prepared %L', gid) from pg_prepared_xacts \\gexec\n";
const WORK: [&str; 8] = [
    "select 'call move(1)' from generate_series(1, 40) \\gexec",
    "begin; call move(600); commit",
    "begin; call move(600); rollback",
    "begin; call move(5); savepoint s; call move(400); rollback to s; commit",
    "begin; call move(9); prepare transaction 'p'; select pg_sleep(0.1); commit prepared 'p'",
    "begin; call move(400); prepare transaction 'p'; select pg_sleep(0.1); rollback prepared 'p'",
    "begin;
     alter table moves add extra int default 1;
     call move(50);
     alter table moves drop extra;
     commit",
    "drop table if exists stage; create table stage as select * from accounts",
];

const PAUSE: Duration = Duration::from_millis(50);

/// Ends the writer and the reader, even if the test fails.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs random work on the source. The server may be down, so a failure means nothing.
fn write_until(finished: &AtomicBool, source: &Database, mut dice: Dice) {
    loop {
        sleep(PAUSE);
        if finished.load(Ordering::Relaxed) {
            return;
        }
        let work = WORK[dice.below(WORK.len())];
        let _ = source.try_sql(&format!("{UNSETTLED}{work}"));
    }
}

/// Reads [`BOOKS`] on the target whenever it is up, and gives the answers.
fn read_until(finished: &AtomicBool, target: &Database) -> Vec<String> {
    let mut readings = Vec::new();
    loop {
        sleep(PAUSE);
        if finished.load(Ordering::Relaxed) {
            return readings;
        }
        if let Ok(reading) = target.try_sql(BOOKS) {
            readings.push(reading);
        }
    }
}

/// Checks that the books balanced in every reading, and that the number of moves only grew.
fn assert_consistent(readings: &[String]) {
    let moves = |reading: &String| match reading.strip_prefix("0|0|") {
        Some(moves) => moves.parse::<u64>().unwrap(),
        None => panic!("the target showed a state that the source never had: {reading}"),
    };
    let history: Vec<u64> = readings.iter().map(moves).collect();
    assert!(
        history.is_sorted(),
        "a commit that a reader had seen was lost"
    );
    assert!(
        history.first() < history.last(),
        "the reader never saw the target move"
    );
}

fn faults_and_seed() -> (u64, u64) {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    (number("TEST_FAULTS", 15), number("TEST_SEED", 1))
}

fn the_books_balance(version: Version) {
    let (faults, seed) = faults_and_seed();
    let seed = seed + u64::from(version == Version::Newest);
    let trial = Trial::on(version, SETUP);
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    trial.stream_early();
    ferry.catch_up();

    let finished = AtomicBool::new(false);
    let (mut runner, readings) = scope(|scope| {
        let finish = Finish(&finished);
        scope.spawn(|| write_until(&finished, source, Dice(seed)));
        let reader = scope.spawn(|| read_until(&finished, target));
        let mut dice = Dice(!seed);
        let mut runner = ferry.follow();
        for _ in 0..faults {
            sleep(Duration::from_millis(50 + dice.below(1500) as u64));
            assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
            match dice.below(5) {
                0 => trial.source_cluster.restart().unwrap(),
                1 => trial.target_cluster.restart().unwrap(),
                _ => {
                    drop(runner);
                    runner = ferry.follow();
                }
            }
        }
        let moves = source.sql("select count(*) from moves");
        trial.arrives(
            &mut runner,
            &format!("select count(*) >= {moves} from moves"),
        );
        drop(finish);
        (runner, reader.join().unwrap())
    });
    source.sql(&format!("{UNSETTLED}call move(1)"));
    trial.settle(&mut runner);
    assert_consistent(&readings);
}

#[test]
#[ignore = "long"]
fn the_books_balance_on_the_usual_version() {
    the_books_balance(Version::Usual);
}

#[test]
fn the_books_balance_on_the_newest_version() {
    the_books_balance(Version::Newest);
}

/// Each end has a standby that lacks nothing which was acknowledged. Both ends fail over while money
/// moves, and txferry, which is killed now and then, finds the new primaries by itself.
#[test]
#[ignore = "long"]
fn the_books_balance_through_a_failover_of_each_end() {
    let (_, seed) = faults_and_seed();
    let [source, target] = [(); 2].map(|()| Cluster::private(Version::Newest, &[]));
    let mut trial = Trial::between(source, target, SETUP);
    trial.stream_early();
    let standbys = [&trial.source_cluster, &trial.target_cluster].map(Cluster::standby);
    trial
        .source_cluster
        .set("synchronized_standby_slots", "standby");
    trial
        .target_cluster
        .set("synchronous_standby_names", "standby");
    trial.source.url = trial.source_cluster.url_with(&standbys[0]);
    trial.target.url = trial.target_cluster.url_with(&standbys[1]);
    trial.ferry.from.clone_from(&trial.source.url);
    trial.ferry.to.clone_from(&trial.target.url);
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    ferry.catch_up();

    let finished = AtomicBool::new(false);
    let (mut runner, readings) = scope(|scope| {
        let finish = Finish(&finished);
        scope.spawn(|| write_until(&finished, source, Dice(seed)));
        let reader = scope.spawn(|| read_until(&finished, target));
        let mut dice = Dice(!seed);
        let mut runner = ferry.follow();
        standbys[0].wait_for_slot_of(&trial.source_cluster);
        let primaries = [&trial.source_cluster, &trial.target_cluster];
        for (primary, standby) in primaries.into_iter().zip(&standbys) {
            sleep(Duration::from_millis(dice.below(1500) as u64));
            primary.crash().unwrap();
            standby.promote();
            let moves = source.sql("insert into moves values (0); select count(*) from moves");
            trial.arrives(
                &mut runner,
                &format!("select count(*) >= {moves} from moves"),
            );
            drop(runner);
            runner = ferry.follow();
        }
        drop(finish);
        (runner, reader.join().unwrap())
    });
    source.sql(&format!("{UNSETTLED}call move(1)"));
    trial.settle(&mut runner);
    assert_consistent(&readings);
}

/// The faults fall within a first copy, resyncs, a skip and a reconcile. A table that is being synced
/// lags behind the others, so the books need balance only at the end.
#[test]
#[ignore = "long"]
fn nothing_is_lost_or_doubled_while_tables_change_their_states() {
    let (faults, seed) = faults_and_seed();
    let trial = Trial::new(&format!("{SETUP} call move(3000)"));
    let Trial { source, ferry, .. } = &trial;
    trial.stream_early();
    let finished = AtomicBool::new(false);
    scope(|scope| {
        let _finish = Finish(&finished);
        scope.spawn(|| write_until(&finished, source, Dice(seed)));
        let mut dice = Dice(!seed);
        let mut runner = ferry.follow();
        for fault in 0..2 * faults {
            // Any of these may find a server down, or the first copy unfinished.
            let table = ["moves", "accounts"][dice.below(2)];
            let _asker = match dice.below(6) {
                0 => Background::start(&mut ferry.command("skip", &[table, "--yes"])),
                _ => Background::start(&mut ferry.command("resync", &[table])),
            };
            let longest = if fault < 4 { 300 } else { 1500 };
            sleep(Duration::from_millis(50 + dice.below(longest) as u64));
            drop((runner, _asker));
            match dice.below(6) {
                0 => trial.source_cluster.restart().unwrap(),
                1 => trial.target_cluster.restart().unwrap(),
                _ => {}
            }
            let flags: &[&str] = if dice.below(8) == 0 {
                &["--reconcile"]
            } else {
                &[]
            };
            runner = Background::start(&mut ferry.command("run", flags));
        }
    });
    source.sql(&format!("{UNSETTLED}call move(1)"));
    ferry.catch_up();
    // Only what is skipped is resynced, since a resync would hide a table that had gone wrong.
    for name in ferry.status()["skipped"].as_array().unwrap() {
        ferry.succeeds("resync", &[name.as_str().unwrap()]);
    }
    trial.carry();
}

/// Each resync is checked before the next could hide what it has done wrong.
#[test]
#[ignore = "long"]
fn each_resync_under_writes_and_kills_ends_exact() {
    let (faults, seed) = faults_and_seed();
    let trial = Trial::started(SETUP);
    trial.stream_early();
    let mut dice = Dice(!seed);
    for round in 0..faults / 3 {
        let finished = AtomicBool::new(false);
        scope(|scope| {
            let _finish = Finish(&finished);
            scope.spawn(|| write_until(&finished, &trial.source, Dice(seed + round)));
            let table = ["moves", "accounts"][dice.below(2)];
            let runner = trial.ferry.follow();
            sleep(Duration::from_millis(500));
            let resync = Background::start(&mut trial.ferry.command("resync", &[table]));
            sleep(Duration::from_millis(dice.below(2000) as u64));
            drop(runner);
            resync.wait().succeeded();
        });
        trial.carry();
    }
}

/// Readers may see parts of batches here, so only the end is compared.
#[test]
fn a_backlog_over_several_connections_arrives_once_through_kills() {
    let version = Version::of_this_test();
    let target = Cluster::private(version, &[("max_prepared_transactions", "0")]);
    let trial = Trial::between(Cluster::lease(version), target, SETUP);
    let Trial { source, target, .. } = &trial;
    source.sql(
        "create table notes (id text primary key, n int); create table seats (id int primary key, place int unique);
         create table guests (id int primary key, email text unique, visits int)",
    );
    let ferry = trial.ferry.with_flags(&["--apply-jobs", "3"]);
    ferry.catch_up();
    let write_backlog = |round: u64| {
        source.sql(&format!(
            "call move(700); insert into notes select md5('{round} ' || g), 0 from generate_series(1, 700) g;
             update notes set n = n + 1; delete from notes where id < '1';
             insert into seats select {round} * 100 + g, {round} * 100 + g from generate_series(1, 50) g;
             insert into guests select {round} * 2000 + g, md5('{round} ' || g), 0 from generate_series(1, 2000) g;
             update guests set visits = visits + 1"
        ))
    };

    // A lane commits its end and then the next, so a lock on one's row stops the batch half way.
    for (round, lane) in [(0, 2), (1, 1)] {
        write_backlog(round);
        let mut holder = target.session();
        holder.sql(&format!(
            "begin; insert into txferry.target_lanes values ('trial', {lane}, '')
             on conflict (name, lane) do update set lane_end = ''"
        ));
        let killed = Background::start(&mut ferry.command("run", &["--until-caught-up"]));
        target.wait_until(
            "a lane waits",
            "select exists (select from pg_locks where not granted)",
        );
        drop((killed, holder));
        assert_eq!(ferry.status()["mixed_commits"], lane == 2);
        if round == 0 {
            let guests: u32 = target.sql("select count(*) from guests").parse().unwrap();
            assert!((1..2000).contains(&guests), "one lane has {guests} guests");
        }
        // The rest of the batch needs no lanes, and keeps its place before what follows.
        source.sql("update notes set n = -n; alter table notes add if not exists more int");
        trial.carry();
        assert_eq!(ferry.status()["mixed_commits"], false);
    }

    let (faults, seed) = faults_and_seed();
    let mut dice = Dice(seed);
    for round in 2..2 + faults / 3 {
        write_backlog(round);
        let killed = Background::start(&mut ferry.command("run", &["--until-caught-up"]));
        sleep(Duration::from_millis(100 + dice.below(600) as u64));
        if dice.below(4) == 0 {
            trial.target_cluster.restart().unwrap();
        }
        drop(killed);
    }
    source.sql("update accounts set id = -id where id between 1 and 2000");
    ferry.catch_up();
    trial.assert_equal();
}
