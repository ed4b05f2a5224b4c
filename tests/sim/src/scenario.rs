//! What happens in a seed's run: random faults, one scripted story among them, and a quiet end.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::hazards::{Hazard, Hazards};
use crate::source::Traffic;
use crate::world::{Ending, World};

/// Returns the hazards that were met, or the promise that was broken.
pub fn run(seed: u64) -> Result<Hazards, String> {
    let mut world = World::new(seed);
    let played = catch_unwind(AssertUnwindSafe(|| play(&mut world)));
    match played.unwrap_or_else(|_| Err(Ending::broken("there was a panic"))) {
        Ok(()) => {}
        Err(Ending::Refused) => world.hazards.meet(Hazard::LossRefused),
        Err(Ending::Broken(promise)) => return Err(format!("at {:?}: {promise}", world.clock)),
    }
    Ok(world.hazards_met())
}

fn play(world: &mut World) -> Result<(), Ending> {
    with_faults(world, 1500)?;
    lose_folder_after_outage_with_prepare(world)?;
    with_faults(world, 1500)?;
    if world.makes_requests {
        with_many_requests(world, 1500)?;
    }
    stop_faults(world);
    world.makes_requests = false;
    let promise = "it never caught up and let go of the source's WAL and the target's transactions";
    until(world, Traffic::WindingDown, promise, World::is_settled)
}

fn with_faults(world: &mut World, steps: u32) -> Result<(), Ending> {
    for _ in 0..steps {
        if world.rng.u8(..30) == 0 {
            world.inject_fault();
        }
        world.step(Traffic::Busy)?;
    }
    Ok(())
}

/// Faults are rarer here, so that more syncs come to their end while the source is busy.
fn with_many_requests(world: &mut World, steps: u32) -> Result<(), Ending> {
    for _ in 0..steps {
        match world.rng.u8(..150) {
            0 => world.inject_fault(),
            1..=10 if world.server.borrow().stored.needing_sync().is_empty() => world.end_loader(),
            _ => {}
        }
        world.step(Traffic::Busy)?;
    }
    Ok(())
}

fn stop_faults(world: &mut World) {
    world.platter().fuse = None;
    world.server.borrow_mut().fuse = None;
}

/// A transaction stays prepared through an outage of the target, in which the log takes over. The
/// target catches up, and the state folder is lost. The transaction must still arrive.
fn lose_folder_after_outage_with_prepare(world: &mut World) -> Result<(), Ending> {
    const OUTAGE_STEPS: u32 = 120;
    stop_faults(world);
    until(
        world,
        Traffic::PreparesStay,
        "nothing was prepared",
        |world| world.source.has_prepared(),
    )?;
    world.take_target_down(OUTAGE_STEPS);
    for _ in 0..OUTAGE_STEPS {
        world.step(Traffic::PreparesStay)?;
    }
    until(
        world,
        Traffic::PreparesStay,
        "it never caught up after an outage",
        |world| !world.needs_state_folder(),
    )?;
    world.lose_state_folder();
    Ok(())
}

/// Takes steps without faults until `holds` does. If it never does, `promise` is broken.
fn until(
    world: &mut World,
    traffic: Traffic,
    promise: &str,
    holds: impl Fn(&World) -> bool,
) -> Result<(), Ending> {
    const MAX_STEPS: u32 = 30_000;
    for _ in 0..MAX_STEPS {
        if holds(world) {
            return Ok(());
        }
        world.step(traffic)?;
    }
    Err(Ending::broken(promise))
}
