//! A harmed dump gives an error or its own content. One whose manifests were edited and resealed must only not crash.
#![no_main]

use std::io::Read;
use std::sync::LazyLock;

use txferry_core::EventId;
use txferry_dump::Dump;
use txferry_fuzz::{Patch, patched_sample};

fn content(patches: &[Patch], reseal: bool) -> Option<Vec<u8>> {
    let folder = patched_sample("dump-1", patches, |path, content| {
        if let Some(json) = content
            .splitn(2, |byte| *byte == b'\n')
            .nth(1)
            .filter(|_| reseal && path.extension().is_some())
        {
            *content = [
                format!("txferry-dump 1 {:08x}\n", crc32c::crc32c(json)).as_bytes(),
                json,
            ]
            .concat();
        }
    });
    let (dump, mut all) = (Dump::open(folder.path().to_str()?).ok()?, Vec::new());
    for frame in dump.frames(EventId(0)) {
        all.extend_from_slice(&frame.ok()?.bytes);
    }
    for increment in dump.increments() {
        for (name, _) in increment.blobs() {
            dump.blob(increment, name)
                .ok()?
                .read_to_end(&mut all)
                .ok()?;
        }
    }
    Some(all)
}

static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| content(&[], false).unwrap());

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Patch>)| {
    let (reseal, patches) = input;
    assert!(content(&patches, reseal).is_none_or(|content| reseal || content == *SOUND));
});
