//! Seeded histories of DDL and row changes. A statement that the source refuses is skipped.
//!
//! `TEST_SEEDS=100..200` runs other seeds. A failure prints the statements that were tried.

mod serial;
mod sessions;
mod stage;
mod tangle;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use txferry_test_support::Dice;

const SETUP: &str = include_str!("setup.sql");

/// The statements of some of the groups in `statements.sql`.
struct Deck {
    rows: Vec<&'static str>,
    all: Vec<&'static str>,
}

impl Deck {
    /// The group `rows` is always taken.
    fn of(mut takes: impl FnMut(&str) -> bool) -> Self {
        let mut deck = Self {
            rows: Vec::new(),
            all: Vec::new(),
        };
        for section in include_str!("statements.sql").split("-- group: ").skip(1) {
            let mut lines = section.trim().lines();
            let group = lines.next().unwrap();
            if group == "rows" {
                deck.rows.extend(lines.clone());
            }
            if group == "rows" || takes(group) {
                deck.all.extend(lines);
            }
        }
        deck
    }

    /// A query that returns a statement with its names filled in. Rows are written more often than
    /// anything else is done.
    fn draw(&self, dice: &mut Dice) -> String {
        let among = if dice.below(3) == 0 {
            &self.rows
        } else {
            &self.all
        };
        let statement = among[dice.below(among.len())];
        let number = dice.below(100_000);
        format!("select dice.fill($${statement}$$, {number})")
    }
}

/// Replicates the history of each seed, which `replicate` also writes down.
fn each_seed(default: Range<u64>, replicate: impl Fn(u64, &mut String)) {
    let seeds = std::env::var("TEST_SEEDS").map_or(default, |seeds| {
        let (first, end) = seeds
            .split_once("..")
            .expect("TEST_SEEDS is a range, such as 100..200");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut failed = Vec::new();
    for seed in seeds {
        let mut tried = String::new();
        if catch_unwind(AssertUnwindSafe(|| replicate(seed, &mut tried))).is_err() {
            eprintln!("that was seed {seed}:\n{tried}-- end of seed {seed}");
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
