//! A damaged log gives an error, or some of its own frames in order, and never anything else.
#![no_main]

use std::sync::LazyLock;

use txferry_core::event::Frame;
use txferry_fuzz::{Patch, patched_sample};
use txferry_log::{Limits, Log};

/// The frames of the patched sample, or `None` on any error.
fn frames(patches: &[Patch]) -> Option<Vec<Frame>> {
    let folder = patched_sample("log/tests/samples/log-1", patches, |_, _| ());
    let log = Log::open(&folder, Limits::default()).ok()?;
    let mut frames: Vec<Frame> = Vec::new();
    let mut next = log.first_id();
    while let Some(frame) = log.frame(next).ok()? {
        next = frame.end();
        frames.push(frame);
    }
    Some(frames)
}

static ORIGINAL: LazyLock<Vec<Frame>> = LazyLock::new(|| frames(&[]).unwrap());

libfuzzer_sys::fuzz_target!(|patches: Vec<Patch>| {
    // The sample's first two frames are synced, so losing either must be an error.
    if let Some(frames) = frames(&patches) {
        assert!(frames.len() >= 2);
        assert!(ORIGINAL.starts_with(&frames));
    }
});
