//! Histories of several sessions at once, with savepoints, old snapshots and prepared transactions.
//! Meanwhile txferry copies, follows, resyncs, reconciles, is killed, or is left with a backlog.
//!
//! `TEST_REPLAY=FILE` plays the steps that a failure has printed, in place of the seed's own.

use txferry_test_support::{Dice, Trial, Version};

use super::sessions::State;
use super::stage::{Stage, runs_alone};
use super::{Deck, SETUP, each_seed};

const ROUNDS: usize = 3;
const STEPS_IN_A_ROUND: usize = 150;
const MAX_SESSIONS: usize = 5;

/// What a seed does. Each leaves some things out, so that the rest meet one another more often.
struct Improviser {
    dice: Dice,
    deck: Deck,
    sessions: usize,
    prepares: bool,
    old_snapshots: bool,
    savepoints: bool,
    kills: bool,
    /// A repair could hide an earlier fault, so most seeds make none.
    repairs: bool,
    /// The history begins before the first copy.
    copies: bool,
    /// For how many of its turns each session has waited.
    waited: [usize; MAX_SESSIONS],
    has_savepoint: [bool; MAX_SESSIONS],
    prepared: usize,
}

impl Improviser {
    fn new(seed: u64) -> Self {
        let mut dice = Dice(seed);
        let mut in_ten = |times| dice.below(10) < times;
        // The target refreshes a view itself, so one that raced a commit has other rows there.
        let is_fit = |group: &str| !["materialized", "transactions"].contains(&group);
        Self {
            deck: Deck::of(|group| is_fit(group) && in_ten(7)),
            prepares: in_ten(7),
            old_snapshots: in_ten(7),
            savepoints: in_ten(7),
            kills: in_ten(7),
            repairs: seed % 4 == 1,
            copies: seed % 4 == 2,
            sessions: 2 + dice.below(MAX_SESSIONS - 1),
            waited: Default::default(),
            has_savepoint: Default::default(),
            prepared: 0,
            dice,
        }
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.dice.below(among.len())].clone()
    }

    fn play(&mut self, stage: &mut Stage) {
        for round in 0..ROUNDS {
            let is_copying = self.copies && round == 0;
            if is_copying {
                stage.play("! copy");
            } else {
                if round == 0 {
                    stage.play("! catch-up");
                }
                if self.repairs || self.dice.below(3) > 0 {
                    stage.play("! follow");
                }
            }
            stage.play("! pause");
            for _ in 0..STEPS_IN_A_ROUND {
                if let Some(step) = self.step(stage, is_copying) {
                    stage.play(&step);
                }
            }
            if is_copying {
                stage.play("! follow");
            }
            stage.play("! compare");
        }
    }

    fn step(&mut self, stage: &mut Stage, is_copying: bool) -> Option<String> {
        let action = match self.dice.below(1000) {
            0..12 if is_copying => "copy".to_owned(),
            0..12 if self.kills && stage.is_followed() => "follow".to_owned(),
            0..12 if self.kills => "catch-up".to_owned(),
            12..15 if self.repairs => "reconcile".to_owned(),
            15..35 if self.repairs => {
                let table = format!("select dice.relation({}, 'rp')", self.dice.below(1000));
                format!("resync {}", stage.sessions.admin(&table)[0])
            }
            35..50 => "pause".to_owned(),
            50..100 if is_copying || self.repairs => "pause".to_owned(),
            100..190 if !stage.prepared().is_empty() => {
                let verb = self.pick(&["commit", "commit", "rollback"]);
                format!("{verb} {}", self.pick(&stage.prepared()))
            }
            _ => return self.turn(stage),
        };
        Some(format!("! {action}"))
    }

    fn turn(&mut self, stage: &mut Stage) -> Option<String> {
        let who = self.dice.below(self.sessions);
        let roll = self.dice.below(100);
        let state = stage.sessions.state(who);
        if state == State::Waiting {
            self.waited[who] += 1;
            let is_due =
                self.waited[who] > 5 && !stage.sessions.running(who).is_some_and(runs_alone);
            return is_due.then(|| format!("! cancel {who}"));
        }
        self.waited[who] = 0;
        let statement = match state {
            State::Idle if roll < 50 => self.begin(who),
            State::Failed if self.has_savepoint[who] && roll < 90 => "rollback to s".to_owned(),
            State::Failed => "rollback".to_owned(),
            State::InTransaction if roll < 7 && self.prepares => {
                self.prepared += 1;
                format!("prepare transaction 'p{}'", self.prepared)
            }
            State::InTransaction if roll < 19 => "commit".to_owned(),
            State::InTransaction if roll < 22 => "rollback".to_owned(),
            State::InTransaction if roll < 42 && self.has_savepoint[who] => {
                let moves = ["savepoint s", "release s; savepoint s", "rollback to s"];
                self.pick(&moves).to_owned()
            }
            _ => {
                let drawn = self.deck.draw(&mut self.dice);
                let statement = stage.sessions.look(who, &drawn)?;
                Some(statement)
                    .filter(|statement| state == State::Idle || !runs_alone(statement))?
            }
        };
        Some(format!("{who} {statement}"))
    }

    fn begin(&mut self, who: usize) -> String {
        let levels = ["read committed", "repeatable read", "serializable"];
        let level = self.pick(&levels[..if self.old_snapshots { 3 } else { 1 }]);
        self.has_savepoint[who] = self.savepoints && self.dice.below(10) < 6;
        let savepoint = if self.has_savepoint[who] {
            "; savepoint s"
        } else {
            ""
        };
        format!("begin isolation level {level}; select 1{savepoint}")
    }
}

fn replicate(seed: u64, tried: &mut String) {
    let trial = Trial::on(Version::of_turn(seed as usize / 4 + seed as usize), SETUP);
    trial.stream_early();
    let mut stage = Stage::new(&trial, seed % 5 == 3, tried);
    let Some(file) = std::env::var_os("TEST_REPLAY") else {
        return Improviser::new(seed).play(&mut stage);
    };
    let steps = std::fs::read_to_string(file).unwrap();
    for step in steps.lines().filter(|line| !line.starts_with("--")) {
        stage.play(step);
    }
}

#[test]
fn every_tangle_ends_equal() {
    each_seed(0..2, replicate);
}

#[test]
#[ignore = "long"]
fn many_tangles_end_equal() {
    each_seed(3..60, replicate);
}
