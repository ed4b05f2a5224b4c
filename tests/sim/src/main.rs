//! Runs the product's translator, feed, log, scheduler, loader and txn map between a simulated
//! source, disk, clock and target. A seed always replays exactly. `docs/internals/simulation.md`
//! has the details.

mod capture;
mod database;
#[allow(dead_code, reason = "the log's own tests use the rest")]
#[path = "../../../crates/log/tests/log/sim.rs"]
mod disk;
mod faults;
mod hazards;
mod promises;
mod replica;
mod requests;
mod scenario;
mod source;
mod syncs;
mod world;

use std::process::ExitCode;

use hazards::Hazards;

/// Ends at the first seed that fails.
fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count]) = numbers.as_deref() else {
        eprintln!("usage: txferry-sim FIRST_SEED COUNT");
        return ExitCode::from(2);
    };
    let mut total = Hazards::default();
    for seed in first..first.saturating_add(count) {
        match scenario::run(seed) {
            Ok(hazards) => total.merge(&hazards),
            Err(broken) => {
                println!("seed {seed} failed {broken}");
                return ExitCode::FAILURE;
            }
        }
    }
    println!("{:?}\n{count} seeds passed", total.0);
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;

    use super::*;

    #[test]
    fn every_promise_holds_and_every_hazard_is_met() {
        const MIN_SEEDS: u64 = 100;
        /// The rarest hazard, a lock conflict, comes in about one seed of a hundred.
        const MAX_SEEDS: u64 = 1000;
        let mut total = Hazards::default();
        for seed in 0..MAX_SEEDS {
            if seed >= MIN_SEEDS && total.0.len() == hazards::ALL.len() {
                break;
            }
            match scenario::run(seed) {
                Ok(hazards) => total.merge(&hazards),
                Err(broken) => panic!("seed {seed} failed {broken}"),
            }
        }
        assert_eq!(total.0.into_keys().collect::<Vec<_>>(), hazards::ALL);
    }

    #[test]
    fn a_seed_replays_exactly() {
        for seed in 0..10 {
            assert_eq!(scenario::run(seed), scenario::run(seed));
        }
    }

    /// `scripts/test-simulation` plants them, which takes a build for each.
    #[test]
    fn each_fault_can_still_be_planted() {
        let here = Path::new(env!("CARGO_MANIFEST_DIR"));
        let patches: Vec<_> = std::fs::read_dir(here.join("faults")).unwrap().collect();
        assert!(!patches.is_empty());
        for patch in patches {
            let patch = patch.unwrap().path();
            let mut git = Command::new("git");
            git.current_dir(here.join("../.."))
                .args(["apply", "--check"])
                .arg(&patch);
            assert!(
                git.status().unwrap().success(),
                "{} no longer applies",
                patch.display()
            );
        }
    }
}
