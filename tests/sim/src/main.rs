//! Runs seeds of the simulation: `cargo run --release -p txferry-sim -- FIRST COUNT`. A seed always
//! replays exactly.

mod data;
#[allow(dead_code, reason = "the log's own tests use the rest")]
#[path = "../../../crates/log/tests/log/sim.rs"]
mod disk;
mod ferry;
mod load;
mod source;
mod world;

use std::process::ExitCode;

/// A fault that is planted in txferry's part, to show that the simulation notices it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    MissingFsync,
    ConfirmedTooEarly,
    BarrierIgnored,
    CommitAppliedTwice,
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count]) = numbers.as_deref() else {
        eprintln!("usage: txferry-sim FIRST_SEED COUNT");
        return ExitCode::from(2);
    };
    let (mut total, mut failed) = (world::Counts::default(), 0);
    for seed in first..first.saturating_add(count) {
        match world::run(seed, None) {
            Ok(counts) => total.add(&counts),
            Err(broken) => {
                println!("seed {seed}: {broken}");
                failed += 1;
            }
        }
    }
    println!("{total:?}\n{} passed, {failed} failed", count - failed);
    ExitCode::from(u8::from(failed > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEEDS: u64 = 200;

    #[test]
    fn every_promise_holds_and_every_hazard_is_met() {
        let mut total = world::Counts::default();
        for seed in 0..SEEDS {
            total.add(
                &world::run(seed, None).unwrap_or_else(|broken| panic!("seed {seed}: {broken}")),
            );
        }
        assert!(
            total.0.len() == world::HAZARDS && total.0.values().all(|count| *count > 0),
            "{total:?}"
        );
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..20).for_each(|seed| assert_eq!(world::run(seed, None), world::run(seed, None)));
    }

    #[test]
    fn planted_faults_are_caught() {
        use Planted::*;
        for fault in [
            MissingFsync,
            ConfirmedTooEarly,
            BarrierIgnored,
            CommitAppliedTwice,
        ] {
            assert!(
                (0..SEEDS).any(|seed| world::run(seed, Some(fault)).is_err()),
                "{fault:?} goes unnoticed"
            );
        }
    }
}
