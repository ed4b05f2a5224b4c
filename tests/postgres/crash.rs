//! Money moves on the source while txferry, the source and the target are killed at random.
//!
//! A reader on the target checks all the while that the books balance and that history never
//! shrinks. txferry has to outlive the servers' crashes by itself. `TEST_FAULTS` and `TEST_SEED`
//! give a longer run, or another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use txferry_test_support::{Dice, Trial, Version};

const SETUP: &str = "create table accounts (id int primary key, balance bigint not null);
    create table moves (amount int, note text);
    insert into accounts select g, 0 from generate_series(0, 2000) g;
    create procedure move(n int) language plpgsql as $$ declare d int; begin
      for i in 1..n loop
        d := 1 + random() * 100;
        update accounts set balance = balance + d where id = (select 1 + (random() * 1999)::int);
        update accounts set balance = balance - d where id = 0;
        insert into moves values (d);
      end loop; end $$;";
const BOOKS: &str = "select (select sum(balance) from accounts),
    (select balance from accounts where id = 0) + coalesce(sum(amount), 0), count(*) from moves";
const UNSETTLED: &str =
    "select format('rollback prepared %L', gid) from pg_prepared_xacts \\gexec\n";
const WORK: [&str; 8] = [
    "select 'call move(1)' from generate_series(1, 40) \\gexec",
    "begin; call move(600); commit",
    "begin; call move(600); rollback",
    "begin; call move(5); savepoint s; call move(400); rollback to s; commit",
    "begin; call move(9); prepare transaction 'p'; select pg_sleep(0.1); commit prepared 'p'",
    "begin; call move(400); prepare transaction 'p'; select pg_sleep(0.1); rollback prepared 'p'",
    "begin; alter table moves add extra int default 1; call move(50); alter table moves drop extra; commit",
    "drop table if exists stage; create table stage as select * from accounts",
];

/// Ends the writer and the reader, even if the test fails.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn the_books_balance(version: Version) {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (faults, seed) = (
        number("TEST_FAULTS", 15),
        number("TEST_SEED", 1) + u64::from(version == Version::Newest),
    );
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
    let ticks = || {
        std::iter::repeat_with(|| sleep(Duration::from_millis(50)))
            .take_while(|()| !finished.load(Ordering::Relaxed))
    };
    let (mut runner, readings) = scope(|scope| {
        let finish = Finish(&finished);
        // Either server may be down, so a failure here means nothing.
        scope.spawn(|| {
            let mut dice = Dice(seed);
            ticks().for_each(|()| {
                drop(source.try_sql(&format!("{UNSETTLED}{}", WORK[dice.below(WORK.len())])))
            });
        });
        let reader = scope.spawn(|| {
            ticks()
                .filter_map(|()| target.try_sql(BOOKS).ok())
                .collect::<Vec<_>>()
        });
        let (mut dice, mut runner) = (Dice(!seed), ferry.follow());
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

#[test]
fn the_books_balance_on_the_usual_version() {
    the_books_balance(Version::Usual);
}

#[test]
fn the_books_balance_on_the_newest_version() {
    the_books_balance(Version::Newest);
}
