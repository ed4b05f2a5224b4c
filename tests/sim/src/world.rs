//! One seed's run: a random order of small steps and faults, with the promises checked after each.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use txferry_core::event::Block;
use txferry_core::{EventId, Position};
use txferry_log::{Limits, Log};
use txferry_stream::confirmation::{self, Extent, Start};

use crate::Planted;
use crate::data::Broken;
use crate::disk::SimDisk;
use crate::ferry::{Loader, Target, TargetTxn};
use crate::source::{Decoder, Source};

const STEPS: u32 = 3000;
const STEP: Duration = Duration::from_millis(200);
/// How many kinds of thing [`Counts`] counts.
#[cfg(test)]
pub const HAZARDS: usize = 13;

/// How often each hazard was met.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Counts(pub BTreeMap<&'static str, u64>);

impl Counts {
    pub fn count(&mut self, what: &'static str) {
        self.add_to(what, 1);
    }

    pub fn add_to(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }

    pub fn add(&mut self, other: &Counts) {
        other
            .0
            .iter()
            .for_each(|(what, count)| self.add_to(what, *count));
    }
}

struct Process {
    log: Log,
    /// Captured, and not in the log yet.
    block: Block,
    position: Position,
    decoder: Option<Decoder>,
    loader: Option<Loader>,
    /// The target's `resume`, as the loader last knew it.
    durable: Position,
    detached_since: Duration,
}

struct World {
    rng: Rng,
    planted: Option<Planted>,
    clock: Duration,
    source: Source,
    disk: SimDisk,
    target: Target,
    target_back_at: Duration,
    /// The highest position that was ever confirmed.
    ever_confirmed: Position,
    /// The position of the state that a reader of the target last saw.
    seen: Position,
    process: Option<Process>,
    counts: Counts,
}

pub fn run(seed: u64, planted: Option<Planted>) -> Result<Counts, Broken> {
    let (clock, source, target, target_back_at, ever_confirmed, seen, process, counts) =
        Default::default();
    let (rng, disk) = (Rng::with_seed(seed), new_disk(planted));
    let mut world = World {
        rng,
        planted,
        clock,
        source,
        disk,
        target,
        target_back_at,
        ever_confirmed,
        seen,
        process,
        counts,
    };
    for step in 0..STEPS {
        if world.rng.u8(..25) == 0 {
            world.fail();
        }
        world
            .work(false)
            .and_then(|()| world.check())
            .map_err(|broken| format!("step {step}: {broken}"))?;
    }
    world.disk.0.lock().expect("one thread").fuse = None;
    for _ in 0..10 * STEPS {
        world
            .work(true)
            .and_then(|()| world.check())
            .map_err(|broken| format!("winding down: {broken}"))?;
        if world.is_settled() {
            return Ok(world.counts);
        }
    }
    Err(format!(
        "it never caught up and let go of the source's WAL; the map is {:?}",
        world.target.map
    ))
}

fn new_disk(planted: Option<Planted>) -> SimDisk {
    let disk = SimDisk::default();
    disk.0.lock().expect("one thread").never_sync =
        (planted == Some(Planted::MissingFsync)).then_some(".log");
    disk
}

impl World {
    /// Consistent, once and exact: the target shows the source's state at its own position, which
    /// never goes back.
    fn check(&mut self) -> Result<(), Broken> {
        let committed = self
            .target
            .map
            .iter()
            .filter(|(_, txn)| **txn == TargetTxn::Committed);
        let ahead = committed.map(|(txn, _)| {
            self.source
                .commits
                .get(&txn.0)
                .copied()
                .ok_or("an uncommitted write is visible")
        });
        let position = ahead
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .fold(self.target.mark.position, Ord::max);
        if position < std::mem::replace(&mut self.seen, position) {
            return Err("the target went back in time".to_owned());
        }
        if self.target.state != self.source.state_at(position) {
            return Err(format!(
                "at position {position} the target has a state that the source did not"
            ));
        }
        Ok(())
    }

    fn is_settled(&self) -> bool {
        let (head, map) = (self.source.head(), &self.target.map);
        self.source.is_idle()
            && self.target.mark.position == head
            && self.source.confirmed == head
            && map.is_empty()
    }

    fn work(&mut self, winding_down: bool) -> Result<(), Broken> {
        self.clock += STEP;
        let choice = self.rng.u8(..22);
        if choice < 4 {
            self.source.step(&mut self.rng, winding_down);
            return Ok(());
        }
        let Self {
            rng,
            source,
            target,
            counts,
            process: Some(process),
            ..
        } = self
        else {
            return self.start();
        };
        match (choice, &mut process.decoder, &mut process.loader) {
            (4..=9, Some(decoder), _) => {
                decoder.step(source, rng, &mut process.block);
                process.position = process.position.max(process.block.position());
            }
            (4..=9, None, _) if source.confirmed > process.position => {
                return Err("the slot has passed the log".to_owned());
            }
            (4..=9, None, _) => {
                process.decoder = Some(Decoder::new(process.position, &mut process.block))
            }
            (10 | 11, ..) if process.block.is_empty() => {}
            (10 | 11, ..) => match process.log.append(&process.block) {
                Ok(_) => process.block.clear(),
                Err(_) => self.kill(),
            },
            (12, ..) => self.confirm(),
            (_, _, None) if self.clock < self.target_back_at => {}
            (_, _, None) if target.mark.position < process.log.floor() => {
                return Err("the log has passed the target".to_owned());
            }
            (_, _, None) => {
                process.loader = Some(Loader::attach(&process.log, target, self.planted))
            }
            (13..=16, _, Some(loader)) => loader.read_frame(target)?,
            (17, _, Some(loader)) => loader.offer(target, rng, counts),
            (18, _, Some(loader)) => loader.take_offer(source, target, counts)?,
            (_, _, Some(loader)) => {
                loader.load(target, rng, counts)?;
                if !winding_down && rng.u8(..40) == 0 {
                    counts.count("answers to a commit lost");
                    self.lose_target();
                } else {
                    process.durable = target.mark.resume;
                }
            }
        }
        Ok(())
    }

    fn start(&mut self) -> Result<(), Broken> {
        if self.clock < self.target_back_at {
            return Ok(());
        }
        let limits = Limits {
            segment_bytes: 600,
            cache_bytes: 300,
            ..Limits::default()
        };
        let is_doomed = self.disk.0.lock().expect("one thread").fuse.is_some();
        let log = match Log::open_on(Box::new(self.disk.clone()), "the disk".to_owned(), limits) {
            Err(_) if is_doomed => {
                self.kill();
                return Ok(());
            }
            log => log.map_err(|error| error.to_string())?,
        };
        let (mark, extent) = (
            self.target.mark,
            log.origin().map(|_| Extent {
                floor: log.floor(),
                position: log.position(),
            }),
        );
        let position = match confirmation::start(mark, self.source.confirmed, extent) {
            Start::Gap => {
                return Err("changes were lost: neither the source nor the log has them".to_owned());
            }
            Start::ResetLog(position)
                if log
                    .reset("source", EventId(mark.last_event.0 + 1), position)
                    .is_ok() =>
            {
                position
            }
            Start::ResetLog(_) => {
                self.kill();
                return Ok(());
            }
            Start::KeepLog(position) => {
                self.counts.count("starts from the log");
                position
            }
        };
        let (block, durable, detached_since) = (Block::default(), mark.resume, self.clock);
        self.process = Some(Process {
            log,
            block,
            position,
            decoder: None,
            loader: None,
            durable,
            detached_since,
        });
        Ok(())
    }

    fn confirm(&mut self) {
        let Some(process) = &self.process else { return };
        let down_for = process
            .loader
            .is_none()
            .then(|| self.clock - process.detached_since);
        let safe = match confirmation::log_takes_over(down_for, process.log.bytes()) {
            _ if self.planted == Some(Planted::ConfirmedTooEarly) => Ok(process.log.position()),
            true => process.log.sync().map(|synced| synced.max(process.durable)),
            false => Ok(process.durable),
        };
        let Ok(safe) = safe else { return self.kill() };
        self.source.confirmed = self.source.confirmed.max(safe.min(process.position));
        self.ever_confirmed = self.ever_confirmed.max(self.source.confirmed);
    }

    fn kill(&mut self) {
        self.process = None;
        self.target.disconnect();
        self.disk.0.lock().expect("one thread").fuse = None;
    }

    fn lose_target(&mut self) {
        self.target.disconnect();
        if let Some(process) = self
            .process
            .as_mut()
            .filter(|process| process.loader.is_some())
        {
            (process.loader, process.detached_since) = (None, self.clock);
        }
    }

    fn fail(&mut self) {
        let fault = match self.rng.u8(..9) {
            0 => {
                self.kill();
                "kills"
            }
            1 => {
                self.kill();
                self.disk
                    .0
                    .lock()
                    .expect("one thread")
                    .cut_power(self.rng.u64(..));
                "power cuts"
            }
            2 => {
                self.disk.0.lock().expect("one thread").fuse = Some(self.rng.usize(..6));
                "deaths within a write"
            }
            3 | 4 => {
                self.lose_target();
                self.target_back_at = self.clock + STEP * self.rng.u32(..70);
                "target outages"
            }
            5 => {
                // A crash of the source takes its slot back, so that it delivers again what was
                // confirmed.
                self.source.confirmed = Position(self.rng.u64(..=self.source.confirmed.0));
                self.process
                    .iter_mut()
                    .for_each(|process| process.decoder = None);
                "source crashes"
            }
            6 if self.ever_confirmed <= self.target.mark.resume => {
                self.kill();
                self.disk = new_disk(self.planted);
                "state folders deleted"
            }
            _ => {
                let prepared = self
                    .target
                    .map
                    .values_mut()
                    .find(|txn| matches!(txn, TargetTxn::Prepared(_)));
                let Some(prepared) = prepared else { return };
                *prepared = TargetTxn::Aborted;
                "prepared transactions lost"
            }
        };
        self.counts.count(fault);
    }
}
