//! The log on a simulated disk, against a list of its frames: killed or cut off from power in the
//! middle of any step.

use proptest::prelude::*;
use proptest::test_runner::{Config, TestCaseResult, TestRunner};
use txferry_core::event::Frame;
use txferry_core::{ErrorKind, EventId, Position};
use txferry_log::{Limits, Log};

use crate::block;
use crate::sim::SimDisk;

#[derive(Clone, Debug)]
enum Step {
    Append {
        count: u32,
        size: usize,
    },
    AppendToFullDisk,
    Sync,
    Prune {
        keep: u64,
    },
    Reset,
    /// The process dies after so many more changes to the disk.
    Doom(usize),
    Restart {
        power_cut: Option<u64>,
    },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        10 => (1..4u32, 0..400usize).prop_map(|(count, size)| Step::Append { count, size }),
        1 => Just(Step::AppendToFullDisk),
        3 => Just(Step::Sync),
        2 => (0..12u64).prop_map(|keep| Step::Prune { keep }),
        1 => Just(Step::Reset),
        2 => (0..8usize).prop_map(Step::Doom),
        3 => any::<Option<u64>>().prop_map(|power_cut| Step::Restart { power_cut }),
    ];
    prop::collection::vec(step, 1..80)
}

/// One life of a log, from a reset to the next.
#[derive(Clone, Default)]
struct Life {
    origin: Option<String>,
    start: (u64, u64),
    frames: Vec<(Frame, Position)>,
    /// Events from `kept` up to `synced` must survive anything.
    kept: u64,
    synced: u64,
}

struct World {
    disk: SimDisk,
    log: Option<Log>,
    life: Life,
    /// The lives that may come back, because the reset that ended them, or began them, was cut
    /// short.
    ghosts: Vec<Life>,
    clock: u64,
}

impl World {
    fn step(&mut self, step: &Step) -> TestCaseResult {
        self.clock += 1;
        let log = match (step, &self.log) {
            (Step::Restart { power_cut }, _) => return self.restart(*power_cut),
            (_, None) => {
                let luck = self.clock.wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let power_cut = (!luck.is_multiple_of(3)).then_some(luck);
                return self.restart(power_cut);
            }
            (_, Some(log)) => log.clone(),
        };
        let outcome = match *step {
            Step::Doom(changes) => {
                self.disk.0.lock().unwrap().fuse = Some(changes);
                Ok(())
            }
            _ if log.origin().is_none() => self.reset(&log),
            Step::Append { count, size } => self.append(&log, count, size),
            Step::AppendToFullDisk => {
                self.disk.0.lock().unwrap().free_bytes = Some(50);
                let error = self.append(&log, 1, 300).unwrap_err();
                self.disk.0.lock().unwrap().free_bytes = None;
                if error.kind() == ErrorKind::Transient
                    && error.to_string().contains("disk is full")
                {
                    Ok(())
                } else {
                    Err(error)
                }
            }
            Step::Sync => self.sync(&log),
            Step::Prune { keep } => {
                self.life.kept = self.life.kept.max(log.next_id().0.saturating_sub(keep));
                log.prune(EventId(self.life.kept), log.position())
            }
            Step::Reset | Step::Restart { .. } => self.reset(&log),
        };
        match outcome {
            Ok(()) => self.check(&log),
            Err(error) => {
                prop_assert!(error.to_string().contains("the disk is gone"), "{error}");
                self.log = None;
                Ok(())
            }
        }
    }

    fn append(&mut self, log: &Log, count: u32, size: usize) -> txferry_core::Result<()> {
        let block = block(self.clock, count, size);
        let frame = Frame {
            first: log.append(&block)?,
            count,
            bytes: block.bytes().to_vec().into(),
        };
        self.life.frames.push((frame, block.position()));
        Ok(())
    }

    fn sync(&mut self, log: &Log) -> txferry_core::Result<()> {
        assert_eq!(log.sync()?, log.position());
        self.life.synced = log.next_id().0;
        Ok(())
    }

    fn reset(&mut self, log: &Log) -> txferry_core::Result<()> {
        let origin = format!("life {}", self.clock);
        let id = self.clock % 5 + 1;
        let life = Life {
            origin: Some(origin.clone()),
            start: (id, self.clock),
            frames: Vec::new(),
            kept: id,
            synced: id,
        };
        self.ghosts.push(std::mem::replace(&mut self.life, life));
        log.reset(&origin, EventId(id), Position(self.clock))?;
        self.ghosts.clear();
        Ok(())
    }

    fn restart(&mut self, power_cut: Option<u64>) -> TestCaseResult {
        let mut platter = self.disk.0.lock().unwrap();
        platter.fuse = None;
        if let Some(luck) = power_cut {
            platter.cut_power(luck);
        }
        drop(platter);
        let limits = Limits {
            segment_bytes: 1500,
            cache_bytes: 1000,
            ..Limits::default()
        };
        let log = Log::open_on(Box::new(self.disk.clone()), "memory".into(), limits)?;
        if let Some(ghost) = self
            .ghosts
            .iter_mut()
            .find(|ghost| ghost.origin == log.origin())
        {
            std::mem::swap(&mut self.life, ghost);
        }
        if power_cut.is_some() {
            self.life
                .frames
                .retain(|(frame, _)| frame.first < log.next_id());
            self.life.kept = self.life.kept.min(log.next_id().0);
        }
        self.log = Some(log.clone());
        self.check(&log)
    }

    fn check(&self, log: &Log) -> TestCaseResult {
        let life = &self.life;
        prop_assert_eq!(&log.origin(), &life.origin);
        if life.origin.is_some() {
            let end = life
                .frames
                .last()
                .map_or(life.start, |(frame, position)| (frame.end().0, position.0));
            prop_assert_eq!((log.next_id().0, log.position().0), end);
            prop_assert!(
                log.first_id().0 <= life.kept && log.next_id().0 >= life.synced,
                "a promised event is lost"
            );
        }
        for (frame, _) in life
            .frames
            .iter()
            .filter(|(frame, _)| frame.first >= log.first_id())
        {
            prop_assert_eq!(&log.frame(EventId(frame.end().0 - 1))?.unwrap(), frame);
        }
        Ok(())
    }
}

/// `PROPTEST_CASES` runs more histories, and `PROPTEST_RNG_SEED` other ones.
fn simulate(never_sync: Option<&'static str>) -> Result<(), String> {
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if never_sync.is_some() {
        config.max_shrink_iters = 0;
    }
    if std::env::var_os("PROPTEST_RNG_SEED").is_none() {
        config.rng_seed = prop::test_runner::RngSeed::Fixed(1);
    }
    let outcome = TestRunner::new(config).run(&steps(), |steps| {
        let mut world = World {
            disk: SimDisk::default(),
            log: None,
            life: Life::default(),
            ghosts: Vec::new(),
            clock: 0,
        };
        world.disk.0.lock().unwrap().never_sync = never_sync;
        steps.iter().try_for_each(|step| world.step(step))
    });
    outcome.map_err(|failure| failure.to_string())
}

#[test]
fn a_crash_keeps_every_synced_frame_and_invents_none() {
    simulate(None).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn the_simulation_notices_a_missing_fsync() {
    for files in [".log", "control", "control.new"] {
        assert!(
            simulate(Some(files)).is_err(),
            "no harm came of never syncing {files}"
        );
    }
}
