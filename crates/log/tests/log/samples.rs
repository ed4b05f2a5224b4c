//! A log in each released format, which every later release must read. Never write them anew.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use txferry_core::{EventId, Position};
use txferry_log::{Limits, Log};

use crate::{block, files, local};

fn copy_of(sample: &str) -> TempDir {
    let from = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/samples")
        .join(sample);
    let to = TempDir::new().unwrap();
    for file in files(&from) {
        let copy = to.path().join(file.strip_prefix(&from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
    to
}

fn set_byte(path: &Path, place: usize, byte: u8) {
    let mut content = fs::read(path).unwrap();
    content[place] = byte;
    fs::write(path, content).unwrap();
}

#[test]
fn a_log_of_version_1_opens() {
    let folder = copy_of("log-1");
    let log = Log::open(&folder, Limits::default()).unwrap();
    assert_eq!(
        (log.origin().unwrap(), log.floor(), log.position()),
        ("shop".into(), Position(100), Position(103))
    );
    assert_eq!((log.first_id(), log.next_id()), (EventId(10), EventId(16)));
    assert_eq!(
        local::frames(&log).unwrap()[2].bytes,
        block(103, 2, 6).bytes()
    );

    drop(log);
    set_byte(&folder.path().join("control"), 8, 2);
    let refusal = Log::open(&folder, Limits::default()).err().unwrap();
    assert!(
        refusal.to_string().contains("format version 2"),
        "{refusal}"
    );
}
