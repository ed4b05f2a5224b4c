//! An increment as the place that a capture writes to.

use txferry_core::event::Block;
use txferry_core::{Position, Result};
use txferry_dump::{IncrementWriter, Manifest};
use txferry_stream::compact::Compactor;
use txferry_stream::feed::Delivery;

use crate::capture::Sink;

pub struct IncrementSink {
    pub increment: IncrementWriter,
    /// Set if the increment is compacted.
    pub compactor: Option<Compactor>,
    /// Where the last published increment ends.
    pub published: Position,
}

impl IncrementSink {
    /// Publishes the increment.
    pub fn commit(self, position: Position, meta: serde_json::Value) -> Result<Manifest> {
        if let Some(compactor) = self.compactor {
            compactor.finish(&|block| append(&self.increment, block))?;
        }
        self.increment.commit(position, meta)
    }
}

fn append(increment: &IncrementWriter, block: &Block) -> Result<()> {
    if !block.is_empty() {
        increment.append(block)?;
    }
    Ok(())
}

impl Sink for IncrementSink {
    fn deliver(&mut self, delivery: Delivery) -> Result<()> {
        let write = |block: &Block| append(&self.increment, block);
        match &mut self.compactor {
            Some(compactor) => compactor.accept(delivery.block, &write),
            None => write(delivery.block),
        }
    }

    fn confirmable(&mut self) -> Result<Position> {
        Ok(self.published)
    }
}
