//! Dumps in a folder.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use txferry_core::error::DAMAGED;
use txferry_core::event::{Block, Event, Kind};
use txferry_core::{EventId, Position, Result, SourceTxnId};
use txferry_dump::{Dump, IncrementWriter, backend_of};
use txferry_store::failure;

fn open(folder: &Path) -> Result<Dump> {
    Dump::open(folder.to_str().unwrap())
}

/// The next increment, not yet committed: two frames of two events, and a blob.
fn draft(folder: &Path, content: &[u8]) -> IncrementWriter {
    let writer = open(folder).unwrap().begin("test", "shop").unwrap();
    for position in [0, 1] {
        writer
            .append(&block(writer.number() * 2 + position, 2, 6))
            .unwrap();
    }
    let mut blob = writer.blob("../any name").unwrap();
    blob.write_all(content).unwrap();
    assert_eq!(blob.finish().unwrap(), content.len() as u64);
    writer
}

pub fn add(folder: &Path, content: &[u8]) {
    draft(folder, content)
        .commit(Position(9), serde_json::json!({"tables": 1}))
        .unwrap();
}

/// The bytes of each frame, then of each blob.
pub fn read(folder: &Path) -> Result<Vec<Vec<u8>>> {
    let dump = open(folder)?;
    let mut all = dump
        .frames(EventId(0))
        .map(|frame| Ok(frame?.bytes.to_vec()))
        .collect::<Result<Vec<_>>>()?;
    for increment in dump.back_to(|_| false)? {
        let mut content = Vec::new();
        dump.blob(increment, "../any name")?
            .read_to_end(&mut content)
            .map_err(failure)?;
        all.push(content);
    }
    Ok(all)
}

#[test]
fn ids_go_on_from_increment_to_increment() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = [
        Vec::new(),
        vec![7; 256 << 10],
        block(1, 1, 700_000).bytes().to_vec(),
    ];
    for blob in &blobs {
        add(folder.path(), blob);
    }
    assert!(read(folder.path()).unwrap()[6..] == blobs);
    assert_eq!(backend_of(folder.path().to_str().unwrap()).unwrap(), "test");
    let dump = open(folder.path()).unwrap();
    let firsts = |after| {
        dump.frames(EventId(after))
            .map(|frame| frame.unwrap().first.0)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [firsts(0), firsts(7), firsts(8), firsts(12)],
        [vec![1, 3, 5, 7, 9, 11], vec![7, 9, 11], vec![9, 11], vec![]]
    );
}

#[test]
fn old_manifests_are_read_only_by_one_who_needs_their_increments() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..6 {
        add(folder.path(), b"rows");
    }
    for number in 2..=3 {
        fs::write(
            folder.path().join(format!("{number:08}.manifest")),
            "harmed",
        )
        .unwrap();
    }
    add(folder.path(), b"rows");
    let dump = open(folder.path()).unwrap();
    assert_eq!(dump.increment(1).unwrap().number, 1);
    assert_eq!(dump.frames(EventId(16)).map(Result::unwrap).count(), 6);
    let error = dump.frames(EventId(0)).next().unwrap().unwrap_err();
    assert_eq!(error.code(), Some(DAMAGED));
}

#[test]
fn any_harm_to_any_byte_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    add(folder.path(), b"short");
    add(folder.path(), &[1; 100]);
    let assert_noticed = || {
        let checked = open(folder.path()).and_then(|dump| {
            dump.back_to(|_| false)?
                .iter()
                .try_for_each(|it| dump.check(it))
        });
        for error in [read(folder.path()).unwrap_err(), checked.unwrap_err()] {
            assert!(
                error.code() == Some(DAMAGED) || error.to_string().contains("format version"),
                "{error}"
            );
        }
    };
    let paths = files(folder.path());
    for path in &paths {
        let content = fs::read(path).unwrap();
        let flips = (0..content.len()).map(|place| {
            [
                &content[..place],
                &[content[place] ^ 1],
                &content[place + 1..],
            ]
            .concat()
        });
        let cuts = (0..content.len()).map(|place| content[..place].to_vec());
        let strangers = paths
            .iter()
            .filter(|other| *other != path)
            .map(|other| fs::read(other).unwrap());
        for harmed in flips.chain(cuts).chain(strangers) {
            fs::write(path, harmed).unwrap();
            assert_noticed();
        }
        // Without its last manifest, a dump is an older copy of itself.
        if !path.ends_with("00000002.manifest") {
            fs::remove_file(path).unwrap();
            assert_noticed();
        }
        fs::write(path, content).unwrap();
    }
}

#[test]
fn another_source_or_another_dump_of_this_one_is_refused() {
    let ours = tempfile::tempdir().unwrap();
    let theirs = tempfile::tempdir().unwrap();
    for folder in [&ours, &theirs, &theirs] {
        add(folder.path(), b"rows");
    }
    let refusal = open(ours.path())
        .unwrap()
        .begin("test", "crm")
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("another source"), "{refusal}");
    fs::copy(
        theirs.path().join("00000002.manifest"),
        ours.path().join("00000002.manifest"),
    )
    .unwrap();
    assert!(
        open(ours.path())
            .unwrap_err()
            .to_string()
            .contains("belongs to another dump")
    );
}

#[test]
fn unfinished_and_beaten_writers_leave_nothing() {
    let folder = tempfile::tempdir().unwrap();
    drop(draft(folder.path(), b"dropped"));
    assert_eq!(files(folder.path()), [""; 0].map(Path::new));
    assert!(
        backend_of(folder.path().to_str().unwrap())
            .unwrap_err()
            .to_string()
            .contains("no dump")
    );

    std::mem::forget(draft(folder.path(), b"killed"));
    let beaten = draft(folder.path(), b"beaten");
    add(folder.path(), b"winner");
    let refusal = beaten.commit(Position(1), ().into()).unwrap_err();
    assert!(refusal.to_string().contains("another txferry"), "{refusal}");
    assert_eq!(
        (
            read(folder.path()).unwrap().pop().unwrap(),
            files(folder.path()).len()
        ),
        (b"winner".to_vec(), 3)
    );
}

#[test]
fn pruning_frees_the_files_and_keeps_the_chain() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..3 {
        add(folder.path(), b"rows");
    }
    for _ in 0..2 {
        open(folder.path()).unwrap().prune(2).unwrap();
    }
    add(folder.path(), b"later");
    let dump = open(folder.path()).unwrap();
    assert_eq!(dump.frames(EventId(8)).map(Result::unwrap).count(), 4);
    assert!(
        read(folder.path())
            .unwrap_err()
            .to_string()
            .contains("pruned")
    );
    assert_eq!(
        files(folder.path()).len(),
        4 + 1 + 2 * 2,
        "four manifests, a record of the pruning, and the files of two increments"
    );
    assert!(dump.prune(5).is_err());
}

/// `count` events that end at `position`, each with `size` bytes that depend on it.
fn block(position: u64, count: u32, size: usize) -> Block {
    let payload: Vec<u8> = (0..size as u64)
        .map(|place| (place * place / 7 + position) as u8)
        .collect();
    let mut block = Block::default();
    for _ in 0..count {
        block.push(Event {
            position: Position(position),
            payload: &payload,
            ..Event::new(Kind::Insert, SourceTxnId(7))
        });
    }
    block
}

/// Every file below a folder, by name.
fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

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
fn a_dump_of_version_1_opens() {
    let folder = copy_of("dump-1");
    let frames = (2..6).map(|position| block(position, 2, 6).bytes().to_vec());
    assert_eq!(
        read(folder.path()).unwrap(),
        frames
            .chain([b"short".to_vec(), vec![1; 300_000]])
            .collect::<Vec<_>>()
    );

    set_byte(
        &folder.path().join("00000002.manifest"),
        "txferry-dump ".len(),
        b'2',
    );
    let refusal = read(folder.path()).unwrap_err();
    assert!(
        refusal.to_string().contains("format version 2"),
        "{refusal}"
    );
}
