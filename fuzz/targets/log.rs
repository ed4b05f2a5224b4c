//! A harmed log gives an error, or some of its own frames in order, and never anything else.
#![no_main]

use std::sync::LazyLock;

use txferry_core::event::Frame;
use txferry_fuzz::{Patch, patched_sample};
use txferry_log::{Limits, Log};

fn frames(patches: &[Patch]) -> Option<Vec<Frame>> {
    let folder = patched_sample("log-1", patches, |_, _| ());
    let log = Log::open(&folder, Limits::default()).ok()?;
    let mut frames: Vec<Frame> = Vec::new();
    while let Some(frame) = log
        .frame(frames.last().map_or(log.first_id(), Frame::end))
        .ok()?
    {
        frames.push(frame);
    }
    Some(frames)
}

static SOUND: LazyLock<Vec<Frame>> = LazyLock::new(|| frames(&[]).unwrap());

libfuzzer_sys::fuzz_target!(|patches: Vec<Patch>| {
    // The sample's first two frames are synced.
    assert!(frames(&patches).is_none_or(|frames| frames.len() >= 2 && SOUND.starts_with(&frames)));
});
