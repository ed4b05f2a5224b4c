//! The events in an increment. They are there only to be listed, since a load needs just the image.

use txferry_core::event::{Block, Event};
use txferry_core::{Error, EventId, Position, Result, SourceTxnId};
use txferry_dump::IncrementWriter;

use crate::capture::{Change, History, changed_objects};
use crate::image::Image;

const BLOCK_BYTES: usize = 1 << 20;

/// Writes a batch's events, each with its change as JSON.
pub fn append(writer: &IncrementWriter, history: &History, image: &Image) -> Result<()> {
    let mut changed = changed_objects(history, Some(image));
    let mut block = Block::default();
    for event in &history.events {
        let mut change = event.record.change.clone();
        if let Change::Commit { txn, objects } = &mut change {
            *objects = changed.remove(txn).unwrap_or_default();
        }
        let payload = serde_json::json!(change).to_string();
        block.push(Event {
            position: Position(event.record.position),
            payload: payload.as_bytes(),
            ..Event::new(change.kind(), SourceTxnId(event.txn.unwrap_or(0)))
        });
        if block.bytes().len() >= BLOCK_BYTES {
            writer.append(&block)?;
            block = Block::default();
        }
    }
    writer.append(&block)?;
    Ok(())
}

/// Reads the payload of a dump's event.
pub fn decode_change(id: EventId, payload: &[u8]) -> Result<Change> {
    serde_json::from_slice(payload).map_err(|error| {
        Error::failed(format!(
            "the dump is damaged: event {id} is corrupt: {error}"
        ))
    })
}
