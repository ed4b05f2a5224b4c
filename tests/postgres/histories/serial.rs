//! Histories of one session, carried as a backlog, live, and through compacted dumps.

use txferry_test_support::{Dice, Trial, Version};

use super::{Deck, SETUP, each_seed};

const ROUNDS: usize = 3;
const STATEMENTS_IN_A_ROUND: usize = 90;

/// A `psql` script of random statements, which echoes each one that it tries.
fn script(dice: &mut Dice) -> String {
    let deck = Deck::of(|_| true);
    let mut script =
        "\\set ON_ERROR_STOP off\n\\set ON_ERROR_ROLLBACK on\n\\set ECHO queries\n".to_owned();
    for _ in 0..STATEMENTS_IN_A_ROUND {
        script += &format!("{} \\gexec\n", deck.draw(dice));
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
                .filter(|line| !line.contains("dice.fill"))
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
    each_seed(0..2, replicate);
}
