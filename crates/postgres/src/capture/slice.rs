//! Reads one slice of a backlog. If the target has little to load, a second session decodes at the
//! same time: a [preview](super::preview) of a long transaction, or one half of many short
//! ones.

use txferry_core::{Error, Position, Result};
use txferry_pgwire::{Conn, format_lsn, literal};
use txferry_stream::feed::Pace;

use super::plugin::Early;
use super::preview::Skipper;
use super::slice_plan::Help;
use super::{Capture, stream_by};
use crate::server::session;
use crate::state::slot::Slot;

/// The source decodes this much of a slice, and the target loads it, in about the time that
/// decoding all of it takes.
const PREVIEW_PERCENT: u64 = 38;
/// A shorter slice is not worth a second session.
const MIN_HELPED_BYTES: u64 = 96 << 20;
/// The first half is a little shorter, so that it is sent while the second is still decoded.
const FIRST_HALF_PERCENT: u64 = 48;
/// A multiple of every size that a page of WAL can have.
const PAGE_BYTES: u64 = 64 << 10;

#[derive(PartialEq, Eq)]
pub(super) enum Sliced {
    Read,
    /// The slice must be read again.
    DiffersFromPreview,
}

/// A second session, with its own copy of the first one's slot.
struct Helper {
    conn: Conn,
    slot: Slot,
}

impl Capture<'_> {
    /// Moves `slot` past what it has read.
    pub(super) fn read_slice(
        &mut self,
        conn: &mut Conn,
        slot: &Slot,
        end: Position,
        help: Option<Help>,
    ) -> Result<Sliced> {
        if let Some(help) = help
            && end.0 - self.position().0 >= MIN_HELPED_BYTES
            && self.out.sink.runs_short()
            && let Some(helper) = self.helper(slot)?
        {
            return match help {
                Help::Preview { begun } => self.read_previewed(conn, slot, end, helper, begun),
                Help::Halves => self.read_halves(conn, slot, end, helper),
            };
        }
        conn.start_copy_out(&self.copy_changes(conn, slot, end))?;
        self.accept_all(conn)?;
        Ok(Sliced::Read)
    }

    /// The position at this part of the way to `end`.
    fn partway(&self, end: Position, percent: u64) -> Position {
        let from = self.position();
        Position(from.0 + (end.0 - from.0) / 100 * percent)
    }

    /// A call ends with the first record that reaches its end, and a slot that was moved there
    /// starts with the first record that starts there or later. Only at the start of a page are
    /// those always two neighbors: a little further on, one record could be both.
    fn read_halves(
        &mut self,
        conn: &mut Conn,
        slot: &Slot,
        end: Position,
        mut helper: Helper,
    ) -> Result<Sliced> {
        tracing::debug!("decoding a slice of the backlog in halves");
        let seam = Position(self.partway(end, FIRST_HALF_PERCENT).0 / PAGE_BYTES * PAGE_BYTES);
        let first = self.copy_changes(conn, &helper.slot, seam);
        helper.conn.start_copy_out(&first)?;
        conn.start_copy_out(&format!(
            "select pg_replication_slot_advance({}, '{}'); {}",
            literal(&slot.name),
            format_lsn(seam.0),
            self.copy_changes(conn, slot, end)
        ))?;

        self.accept_all(&mut helper.conn)?;
        let reached = helper.slot.confirmed(&mut helper.conn)?;
        self.out.events.progress(reached);
        self.out.flush(Pace::SliceEnd)?;
        drop(helper);
        self.accept_all(conn)?;
        Ok(Sliced::Read)
    }

    fn read_previewed(
        &mut self,
        conn: &mut Conn,
        slot: &Slot,
        end: Position,
        mut helper: Helper,
        begun: u64,
    ) -> Result<Sliced> {
        tracing::debug!("previewing a slice of the backlog");
        // A preview ends with a streamed transaction's last whole block, so small blocks waste
        // least. But what came before the slice is spilled to the source's disk unless it
        // fits in one.
        let block_megabytes = (begun >> 20) * 3 / 2;
        stream_by(conn, block_megabytes)?;
        stream_by(&mut helper.conn, block_megabytes)?;
        let preview_end = self.partway(end, PREVIEW_PERCENT);
        let preview = self.copy_changes(conn, &helper.slot, preview_end);
        conn.start_copy_out(&self.copy_changes(conn, slot, end))?;
        helper.conn.start_copy_out(&preview)?;

        let mut skipper = Skipper::new();
        self.out.events.resume();
        each_message(&mut helper.conn, |message| {
            skipper.preview(message);
            self.accept(message, Pace::Backlog)
        })?;
        self.out.flush(Pace::SliceEnd)?;
        drop(helper);
        each_message(conn, |message| {
            if skipper.is_new(message) {
                self.accept(message, Pace::Backlog)?;
            }
            Ok(())
        })?;
        // With small blocks, later slices would spill more to the source's disk.
        conn.execute("reset logical_decoding_work_mem")?;
        if !skipper.agrees() {
            tracing::debug!("a slice of the backlog differs from its preview, and is read again");
            return Ok(Sliced::DiffersFromPreview);
        }
        Ok(Sliced::Read)
    }

    /// `None` unless the source can spare a session and a slot.
    fn helper(&self, slot: &Slot) -> Result<Option<Helper>> {
        let helper = session::source(self.info, &self.job.stop).and_then(|mut conn| {
            session::end_with_client(&mut conn);
            let copy = slot.temporary_copy(&mut conn)?;
            Ok(copy.map(|slot| Helper { conn, slot }))
        });
        self.job.stop.check()?;
        helper.or_else(|error| {
            tracing::debug!("a slice goes without a second session: {error}");
            Ok(None)
        })
    }

    /// The SQL for a slot's messages up to `end`, which [`each_message`] then takes.
    fn copy_changes(&self, conn: &Conn, slot: &Slot, end: Position) -> String {
        let select = self
            .plugin(conn.version(), Early::LargeAndPrepared)
            .get_changes(slot, end);
        format!("set work_mem = '64MB'; copy ({select}) to stdout (format binary)")
    }

    /// Takes the answer of one call, which sends each open transaction from its start.
    fn accept_all(&mut self, conn: &mut Conn) -> Result<()> {
        self.out.events.resume();
        each_message(conn, |message| self.accept(message, Pace::Backlog))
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
