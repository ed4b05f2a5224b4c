//! Reads one slice of a backlog, with a [preview](super::preview) if it is long and the target has
//! little to do.

use txferry_core::{Error, Position, Result};
use txferry_pgwire::Conn;
use txferry_stream::feed::Pace;

use super::plugin::Early;
use super::preview::Skipper;
use super::{Capture, stream_by};
use crate::server::session;
use crate::state::slot::Slot;

/// The source decodes this much of a slice, and the target loads it, in about the time that
/// decoding all of it takes.
const PREVIEW_PERCENT: u64 = 38;
const MIN_PREVIEWED_BYTES: u64 = 96 << 20;

impl Capture<'_> {
    /// Returns where the slot has come to, or `None` if the slice differs from its preview and must
    /// be read again.
    ///
    /// `begun` asks for a preview: it is how much WAL a long transaction may have written before
    /// the slice.
    pub(super) fn read_slice(
        &mut self,
        conn: &mut Conn,
        slot: &Slot,
        end: Position,
        begun: Option<u64>,
    ) -> Result<Option<Position>> {
        let from = self.position();
        let bytes = end.0 - from.0;
        let mut previewer = None;
        let begun = begun.filter(|_| bytes >= MIN_PREVIEWED_BYTES && self.out.sink.runs_short());
        if let Some(begun) = begun {
            previewer = self.previewer(conn, slot, begun)?;
        }
        let mut skipper = Skipper::new();
        self.out.events.resume();
        self.ask(conn, slot, end)?;
        if let Some((mut conn, slot)) = previewer {
            tracing::debug!("previewing a slice of the backlog");
            self.ask(
                &mut conn,
                &slot,
                Position(from.0 + bytes / 100 * PREVIEW_PERCENT),
            )?;
            each_message(&mut conn, |message| {
                skipper.preview(message);
                self.accept(message, Pace::Backlog)
            })?;
            self.out.flush(Pace::SliceEnd)?;
        }
        each_message(conn, |message| {
            if skipper.is_new(message) {
                self.accept(message, Pace::Backlog)?;
            }
            Ok(())
        })?;
        if begun.is_some() {
            // With small blocks, later slices would spill more to the source's disk.
            conn.execute("reset logical_decoding_work_mem")?;
        }
        if !skipper.agrees() {
            tracing::debug!("a slice of the backlog differs from its preview, and is read again");
            return Ok(None);
        }
        let state = slot
            .state(conn)?
            .ok_or_else(|| Error::transient("a temporary slot is gone"))?;
        Ok(Some(state.confirmed))
    }

    /// A second session that decodes as the first does, with a copy of its slot, if the source can
    /// spare both.
    fn previewer(&self, first: &mut Conn, slot: &Slot, begun: u64) -> Result<Option<(Conn, Slot)>> {
        // A preview ends with a streamed transaction's last whole block, so small blocks waste
        // least. But what came before the slice is spilled to the source's disk unless it
        // fits in one.
        let block_megabytes = (begun >> 20) * 3 / 2;
        stream_by(first, block_megabytes)?;
        let previewer = session::source(self.info, &self.job.stop).and_then(|mut conn| {
            session::end_with_client(&mut conn);
            stream_by(&mut conn, block_megabytes)?;
            Ok(slot.temporary_copy(&mut conn)?.map(|copy| (conn, copy)))
        });
        self.job.stop.check()?;
        match previewer {
            Ok(previewer) => Ok(previewer),
            Err(error) => {
                tracing::debug!("a slice goes without a preview: {error}");
                Ok(None)
            }
        }
    }

    /// Asks for a slot's messages up to `end`, which [`each_message`] then takes.
    fn ask(&self, conn: &mut Conn, slot: &Slot, end: Position) -> Result<()> {
        let select = self
            .plugin(conn.version(), Early::LargeAndPrepared)
            .get_changes(slot, end);
        conn.start_copy_out(&format!(
            "set work_mem = '64MB'; copy ({select}) to stdout (format binary)"
        ))
    }
}

/// Hands over the one value of each row of a binary COPY. A row is the count of its values (1), a
/// length and the bytes.
fn each_message(conn: &mut Conn, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    const COPY_HEADER_BYTES: usize = 19;
    let mut header_bytes = COPY_HEADER_BYTES;
    // The header comes with the first row, and the trailer is a count of -1.
    conn.finish_copy_out(|row| match row.get(std::mem::take(&mut header_bytes)..) {
        Some([0, 1, _, _, _, _, message @ ..]) => each(message),
        Some([] | [0xff, 0xff]) => Ok(()),
        _ => Err(Error::failed("it sent a malformed row of changes")),
    })?;
    Ok(())
}
