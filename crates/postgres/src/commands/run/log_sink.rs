//! The local log as the place that a capture writes to.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use txferry_core::{Error, Position, Result};
use txferry_log::Limits;
use txferry_stream::feed::{Delivery, FeedWriter};
use txferry_stream::screen::Passed;

use super::cache::Cache;
use crate::capture::Sink;

/// A file that exists while values are captured as text. The target's schema cannot say so, since
/// the schema change that called for text may still wait in the log.
pub struct TextMarker(PathBuf);

impl TextMarker {
    pub fn in_folder(state: &Path) -> Self {
        Self(state.join("text-values"))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn create(&self) -> Result<()> {
        self.create_durably()
            .map_err(|error| Error::failed(format!("cannot write {}: {error}", self.0.display())))
    }

    fn create_durably(&self) -> io::Result<()> {
        File::create(&self.0)?.sync_all()?;
        File::open(self.0.with_file_name("."))?.sync_all()
    }

    /// A marker that stays only makes the capture slower.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub struct LogSink {
    pub feed: FeedWriter,
    pub text_marker: TextMarker,
    pub cache: Cache,
}

impl Sink for LogSink {
    fn deliver(&mut self, delivery: Delivery) -> Result<()> {
        self.feed.deliver(delivery)
    }

    fn confirmable(&mut self) -> Result<Position> {
        self.feed.confirmable(Instant::now())
    }

    fn has_room(&self) -> bool {
        self.feed.has_room()
    }

    fn runs_short(&self) -> bool {
        self.feed.log().bytes() < 2 * Limits::default().segment_bytes
    }

    fn disconnect(&mut self) {
        self.feed.disconnect();
    }

    fn remember_text(&mut self) -> Result<()> {
        self.text_marker.create()
    }

    fn remember_passed(&mut self, passed: &Passed) {
        self.cache.keep_passed(passed);
    }

    fn rest(&mut self) -> Result<()> {
        self.feed.relog_prepared()
    }
}
