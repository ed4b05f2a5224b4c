//! The log, through its public interface.

mod crash;
mod local;
mod samples;
mod sim;

use std::fs;
use std::path::{Path, PathBuf};

use txferry_core::event::{Block, Event, Kind};
use txferry_core::{Position, SourceTxnId};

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
