//! Seeded histories of DDL and row changes, drawn from `histories.sql`. A statement that the source
//! refuses is skipped.
//!
//! `TEST_SEEDS=100..200` runs other seeds. A failure prints the statements that were tried.

use std::panic::{AssertUnwindSafe, catch_unwind};

use txferry_test_support::{Dice, Trial, Version};

const SETUP: &str = "
    create domain small as int;
    create function same(n int) returns int language sql immutable return n;
    create function pass() returns trigger language plpgsql as 'begin return new; end';
    create table n0 (id int primary key, a int, b text);
    insert into n0 select g, g, g from generate_series(0, 39) g;
    create table n1 (id serial, a int references n0);
    insert into n1 (a) values (1), (1), (2);
    create table n2 (id int primary key, a int) partition by range (id);
    create table n2_all partition of n2 default;";
const ROUNDS: usize = 3;
const STATEMENTS_IN_A_ROUND: usize = 90;

/// A `psql` script of random statements, which echoes each one that it tries.
fn script(dice: &mut Dice) -> String {
    let (functions, statements) = include_str!("histories.sql")
        .split_once("-- statements\n")
        .unwrap();
    let statements: Vec<&str> = statements.lines().collect();
    let mut script = format!(
        "{functions}\n\\set ON_ERROR_STOP off\n\\set ON_ERROR_ROLLBACK on\n\\set ECHO queries\n"
    );
    for _ in 0..STATEMENTS_IN_A_ROUND {
        // The first nine statements write rows, and are drawn more often.
        let among = if dice.below(4) == 0 {
            9
        } else {
            statements.len()
        };
        let statement = statements[dice.below(among)];
        let number = dice.below(100_000);
        script += &format!("select pg_temp.fill($${statement}$$, {number}) \\gexec\n");
    }
    script + "commit;"
}

/// Replicates one seed's history, and appends its statements to `tried`.
fn replicate(seed: u64, tried: &mut String) {
    let mut dice = Dice(seed);
    let mut trial = Trial::on(Version::of_turn(seed as usize), SETUP);
    if seed % 5 == 4 {
        trial.ferry.flags.push("--no-nullify".into());
    }
    // A third of the seeds go through compacted dumps, and another third are followed in one round.
    let carry = || {
        if seed % 3 == 2 {
            let dumper = trial
                .ferry
                .with(|ferry| ferry.flags = vec!["--compact".into()]);
            dumper.succeeds("dump", &[]);
            trial.ferry.succeeds("load", &[]);
        } else {
            trial.ferry.catch_up();
        }
        trial.assert_equal();
    };
    carry();
    for round in 0..ROUNDS {
        let is_followed = round == 1 && seed.is_multiple_of(3);
        let runner = if is_followed {
            Some(trial.ferry.follow())
        } else {
            None
        };
        let echoed = trial.source.sql(&script(&mut dice));
        tried.extend(
            echoed
                .lines()
                .filter(|line| !line.contains("pg_temp.fill"))
                .map(|line| format!("{line};\n")),
        );
        tried.push_str("-- txferry catches up\n");
        drop(runner);
        carry();
    }
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn every_history_ends_equal() {
    let seeds = std::env::var("TEST_SEEDS").unwrap_or("0..6".to_owned());
    let (first, end) = seeds
        .split_once("..")
        .expect("TEST_SEEDS is a range, such as 100..200");
    let first: u64 = first.parse().unwrap();
    let end: u64 = end.parse().unwrap();
    let mut failed = Vec::new();
    for seed in first..end {
        let mut tried = String::new();
        if catch_unwind(AssertUnwindSafe(|| replicate(seed, &mut tried))).is_err() {
            eprintln!("that was seed {seed}:\n{tried}-- end of seed {seed}");
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
