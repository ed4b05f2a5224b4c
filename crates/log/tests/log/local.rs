//! The log on a real disk.

use std::fs;
use std::path::Path;
use std::time::Duration;

use txferry_core::error::DAMAGED;
use txferry_core::event::Frame;
use txferry_core::{EventId, Position, Result};
use txferry_log::{Limits, Log};

use crate::{block, files};

fn limits(segment_bytes: u64) -> Limits {
    Limits {
        segment_bytes,
        cache_bytes: 0,
        lock_wait: Duration::ZERO,
        ..Limits::default()
    }
}

fn started(folder: &Path, limits: Limits) -> Log {
    let log = Log::open(folder, limits).unwrap();
    log.reset("shop", EventId(1), Position(0)).unwrap();
    log
}

pub fn frames(log: &Log) -> Result<Vec<Frame>> {
    let mut frames: Vec<Frame> = Vec::new();
    while let Some(frame) = log.frame(frames.last().map_or(log.first_id(), Frame::end))? {
        frames.push(frame);
    }
    Ok(frames)
}

#[test]
fn tiny_and_giant_frames_read_back_after_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(folder.path(), limits(1 << 20));
    let blocks: Vec<_> = (1..=20_000)
        .map(|n| block(n, 2, if n == 15_000 { 3 << 20 } else { 5 }))
        .collect();
    for block in &blocks {
        log.append(block).unwrap();
    }
    drop(log);
    let log = Log::open(folder.path(), limits(1 << 20)).unwrap();
    assert_eq!(
        (log.next_id(), log.position()),
        (EventId(40_001), Position(20_000))
    );
    assert!(
        frames(&log)
            .unwrap()
            .iter()
            .map(|frame| &frame.bytes[..])
            .eq(blocks.iter().map(|block| block.bytes()))
    );
}

#[test]
fn any_harm_to_what_was_synced_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(folder.path(), limits(100));
    for position in 1..=5 {
        log.append(&block(position, 1, 9)).unwrap();
    }
    log.sync().unwrap();
    drop(log);
    let read = || Log::open(folder.path(), limits(100)).and_then(|log| frames(&log));
    let sound = read().unwrap();
    for path in files(folder.path())
        .iter()
        .filter(|path| !path.ends_with("lock"))
    {
        let content = fs::read(path).unwrap();
        for place in 0..content.len() {
            let mut flipped = content.clone();
            flipped[place] ^= 0x10;
            for harmed in [&flipped[..], &content[..place]] {
                fs::write(path, harmed).unwrap();
                let error = read().unwrap_err();
                assert!(
                    error.code() == Some(DAMAGED) || error.to_string().contains("format version"),
                    "{error}"
                );
            }
        }
        fs::remove_file(path).unwrap();
        assert_eq!(read().unwrap_err().code(), Some(DAMAGED));
        fs::write(path, content).unwrap();
        assert_eq!(read().unwrap(), sound, "a refusal changed the log");
    }
}

#[test]
fn a_full_log_has_room_again_once_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(
        folder.path(),
        Limits {
            max_bytes: 1000,
            ..Limits::default()
        },
    );
    log.append(&block(9, 1, 5000)).unwrap();
    assert!(log.is_full());
    log.prune(EventId(1), Position(8)).unwrap();
    assert_eq!((log.is_full(), log.floor()), (true, Position(0)));
    log.prune(EventId(2), Position(9)).unwrap();
    assert_eq!(
        (log.bytes(), log.floor(), log.first_id()),
        (0, Position(9), EventId(2))
    );
    assert!(log.frame(EventId(1)).is_err());
}

#[test]
fn a_reader_keeps_up_with_a_writer_while_it_syncs_and_prunes() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(
        folder.path(),
        Limits {
            cache_bytes: 2000,
            ..limits(20_000)
        },
    );
    assert!(!log.wait(EventId(1), Duration::from_millis(1)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in 1..=3000 {
                assert_eq!(log.append(&block(id, 1, 50)).unwrap().0, id);
            }
        });
        scope.spawn(|| {
            for _ in 0..10 {
                assert!(log.sync().unwrap() <= log.position());
            }
        });
        for id in 1..=3000 {
            assert!(log.wait(EventId(id), Duration::from_secs(60)));
            assert_eq!(
                log.frame(EventId(id)).unwrap().unwrap().bytes,
                block(id, 1, 50).bytes()
            );
            log.prune(EventId(id), Position(id - 1)).unwrap();
        }
    });
    assert!(log.bytes() < 21_000);
}

#[test]
fn one_process_has_the_log_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(folder.path(), limits(100));
    let refusal = Log::open(folder.path(), limits(100)).err().unwrap();
    assert!(refusal.to_string().contains("already running"), "{refusal}");
    drop(log);
    assert_eq!(
        Log::open(folder.path(), limits(100))
            .unwrap()
            .origin()
            .unwrap(),
        "shop"
    );
}

#[test]
fn a_copied_frame_keeps_its_ids_and_leaves_no_gap() {
    let folder = tempfile::tempdir().unwrap();
    let log = started(folder.path(), limits(100));
    let frame = |first| Frame {
        first: EventId(first),
        count: 2,
        bytes: block(40, 2, 1).bytes().to_vec().into(),
    };
    assert!(log.append_frame(&frame(2)).is_err());
    log.append_frame(&frame(1)).unwrap();
    assert_eq!(
        (frames(&log).unwrap(), log.position()),
        (vec![frame(1)], Position(40))
    );
}
