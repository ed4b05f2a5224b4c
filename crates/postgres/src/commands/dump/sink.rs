//! An increment as the place that a capture writes to.

use std::sync::{Mutex, PoisonError};

use txferry_core::event::Block;
use txferry_core::{Position, Result};
use txferry_dump::{IncrementWriter, Manifest};

use crate::capture::table_sync::SyncRequest;
use crate::capture::{Pace, Sink};
use crate::commands::dump::compact::Compactor;

pub struct IncrementSink {
    increment: IncrementWriter,
    compactor: Option<Mutex<Compactor>>,
    published: Position,
    refresh: Mutex<Option<SyncRequest>>,
}

impl IncrementSink {
    pub fn new(increment: IncrementWriter, compact: bool, published: Position) -> Self {
        Self {
            increment,
            compactor: compact.then(Mutex::default),
            published,
            refresh: Mutex::new(None),
        }
    }

    pub fn ask_for(&self, refresh: SyncRequest) {
        *self.refresh.lock().unwrap_or_else(PoisonError::into_inner) = Some(refresh);
    }

    pub fn commit(self, position: Position, meta: serde_json::Value) -> Result<Manifest> {
        if let Some(compactor) = self.compactor {
            let compactor = compactor
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner);
            compactor.finish(&|block| self.increment.append(block).map(drop))?;
        }
        self.increment.commit(position, meta)
    }
}

impl Sink for IncrementSink {
    fn append(&self, block: &Block, _: Pace) -> Result<()> {
        let write = |block: &Block| self.increment.append(block).map(drop);
        match &self.compactor {
            Some(compactor) => compactor
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .accept(block, &write),
            None => write(block),
        }
    }

    fn has_room(&self) -> bool {
        true
    }

    fn safe_position(&self) -> Result<Position> {
        Ok(self.published)
    }

    fn take_refresh(&self) -> Option<SyncRequest> {
        self.refresh
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }

    /// The bookmark remembers it.
    fn remember_text(&self) -> Result<()> {
        Ok(())
    }
}
