//! A damaged dump gives an error or its original content. If a manifest was edited and its checksum
//! corrected, the content may differ, but reading it must not crash.
#![no_main]

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use tempfile::TempDir;
use txferry_core::EventId;
use txferry_dump::Dump;
use txferry_fuzz::{Patch, patched_sample};

const SAMPLE: &str = "dump/tests/samples/dump-1";

/// Gives a manifest the checksum of what it now holds.
fn correct_checksum(path: &Path, content: &mut Vec<u8>) {
    let is_manifest = path.extension().is_some();
    if is_manifest && let Some(line_end) = content.iter().position(|byte| *byte == b'\n') {
        let json = &content[line_end + 1..];
        let header = format!("txferry-dump 1 {:08x}\n", crc32c::crc32c(json));
        *content = [header.as_bytes(), json].concat();
    }
}

/// All the events and blobs of a dump, or `None` on any error.
fn content(folder: &TempDir) -> Option<Vec<u8>> {
    let dump = Dump::open(folder.path().to_str()?).ok()?;
    let mut all = Vec::new();
    for frame in dump.frames(EventId(0)) {
        all.extend_from_slice(&frame.ok()?.bytes);
    }
    for increment in dump.back_to(|_| false).ok()? {
        for (name, _) in increment.blobs() {
            dump.blob(increment, name)
                .ok()?
                .read_to_end(&mut all)
                .ok()?;
        }
    }
    Some(all)
}

static ORIGINAL: LazyLock<Vec<u8>> =
    LazyLock::new(|| content(&patched_sample(SAMPLE, &[], |_, _| ())).unwrap());

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Patch>)| {
    let (corrects_checksums, patches) = input;
    if corrects_checksums {
        content(&patched_sample(SAMPLE, &patches, correct_checksum));
    } else if let Some(content) = content(&patched_sample(SAMPLE, &patches, |_, _| ())) {
        assert!(content == *ORIGINAL);
    }
});
