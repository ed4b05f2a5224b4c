//! Seeded histories of DDL and row changes, drawn from `histories.sql`. A statement that the source
//! refuses is skipped.
//!
//! `TEST_SEEDS=100..200` runs other seeds. A failure prints the statements that were tried.

use std::panic::{AssertUnwindSafe, catch_unwind};

use txferry_test_support::{Dice, Trial, Version};

const SETUP: &str = "create domain small as int;
    create function same(n int) returns int language sql immutable return n;
    create function pass() returns trigger language plpgsql as 'begin return new; end';
    create table n0 (id int primary key, a int, b text); insert into n0 select g, g, g from generate_series(0, 39) g;
    create table n1 (id serial, a int references n0); insert into n1 (a) values (1), (1), (2);
    create table n2 (id int primary key, a int) partition by range (id); create table n2_all partition of n2 default;";
const ROUNDS: usize = 3;
const STATEMENTS_IN_A_ROUND: usize = 90;

fn script(dice: &mut Dice) -> String {
    let (functions, statements) = include_str!("histories.sql")
        .split_once("-- statements\n")
        .unwrap();
    let statements: Vec<&str> = statements.lines().collect();
    let mut script = format!(
        "{functions}\n\\set ON_ERROR_STOP off\n\\set ON_ERROR_ROLLBACK on\n\\set ECHO queries\n"
    );
    for _ in 0..STATEMENTS_IN_A_ROUND {
        // The first nine write rows.
        let among = if dice.below(4) == 0 {
            9
        } else {
            statements.len()
        };
        let (statement, number) = (statements[dice.below(among)], dice.below(100_000));
        script += &format!("select pg_temp.fill($${statement}$$, {number}) \\gexec\n");
    }
    script + "commit;"
}

fn replicate(seed: u64, tried: &mut String) {
    let mut dice = Dice(seed);
    let mut trial = Trial::on(Version::of_turn(seed as usize), SETUP);
    if seed % 5 == 4 {
        trial.ferry.flags.push("--no-nullify".into());
    }
    let carry = || match seed % 3 {
        2 => {
            trial
                .ferry
                .with(|ferry| ferry.flags = vec!["--compact".into()])
                .succeeds("dump", &[]);
            trial.ferry.succeeds("load", &[]);
            trial.assert_equal();
        }
        _ => drop(trial.carry()),
    };
    carry();
    for round in 0..ROUNDS {
        let runner = (round == 1 && seed.is_multiple_of(3)).then(|| trial.ferry.follow());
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
    let fails = |seed: &u64| {
        let mut tried = String::new();
        let failed = catch_unwind(AssertUnwindSafe(|| replicate(*seed, &mut tried))).is_err();
        if failed {
            eprintln!("that was seed {seed}:\n{tried}-- end of seed {seed}");
        }
        failed
    };
    let failed: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap())
        .filter(fails)
        .collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
