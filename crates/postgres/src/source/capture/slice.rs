//! Reads one slice of a backlog, with a [preview](super::preview) if it is long and the target has little to do.

use txferry_core::{Error, Position, Result};
use txferry_pgwire::{Conn, format_lsn, literal};

use super::preview::Skipper;
use super::{Capture, Pace, stream_by};
use crate::session;
use crate::source::slot::Slot;

/// The source decodes this much of a slice, and the target loads it, in about the time that decoding all of it takes.
const PREVIEW_PERCENT: u64 = 38;
const MIN_PREVIEWED_BYTES: u64 = 96 << 20;
/// A preview ends with the last whole block of a streamed transaction, so the blocks must be small beside it.
const STREAMED_MEGABYTES: u32 = 16;

impl Capture<'_> {
    /// Returns false if the slice differs from its preview. The slot has then moved past what was accepted.
    pub(super) fn read_slice(&mut self, conn: &mut Conn, slot: &Slot, end: Position, previews: bool) -> Result<bool> {
        let (from, bytes) = (self.events.position, end.0 - self.events.position.0);
        let is_worth_it = previews && bytes >= MIN_PREVIEWED_BYTES && self.sink.runs_short();
        let previewer = if is_worth_it { self.previewer(conn, slot)? } else { None };
        let mut skipper = Skipper::new();
        self.events.resume();
        self.ask(conn, slot, end)?;
        if let Some((mut conn, slot)) = previewer {
            tracing::debug!("previewing a slice of the backlog");
            self.ask(&mut conn, &slot, Position(from.0 + bytes / 100 * PREVIEW_PERCENT))?;
            each_message(&mut conn, |message| {
                skipper.preview(message);
                self.accept(message, Pace::Backlog)
            })?;
            self.flush(Pace::SliceEnd)?;
        }
        each_message(
            conn,
            |message| if skipper.is_new(message) { self.accept(message, Pace::Backlog) } else { Ok(()) },
        )?;
        if !skipper.agrees() {
            tracing::debug!("a slice of the backlog differs from its preview, and is read again");
            return Ok(false);
        }
        let reached = slot.state(conn)?.ok_or_else(|| Error::transient("a temporary slot is gone"))?.confirmed;
        self.events.progress(reached);
        Ok(true)
    }

    /// A second session that decodes as the first does, with a copy of its slot, if the source can spare both.
    fn previewer(&self, first: &mut Conn, slot: &Slot) -> Result<Option<(Conn, Slot)>> {
        stream_by(first, STREAMED_MEGABYTES)?;
        let previewer = session::source(self.info, &self.job.stop).and_then(|mut conn| {
            session::end_with_client(&mut conn);
            stream_by(&mut conn, STREAMED_MEGABYTES)?;
            Ok(slot.temporary_copy(&mut conn)?.map(|copy| (conn, copy)))
        });
        self.job.stop.check()?;
        Ok(previewer.inspect_err(|error| tracing::debug!("a slice goes without a preview: {error}")).unwrap_or(None))
    }

    /// Asks for a slot's messages up to `end`, which [`each_message`] then takes.
    fn ask(&self, conn: &mut Conn, slot: &Slot, end: Position) -> Result<()> {
        let options = self.plugin_options(conn.version());
        let options: String = options.iter().map(|(name, value)| format!(", '{name}', {}", literal(value))).collect();
        let (name, end) = (literal(&slot.name), format_lsn(end.0));
        let select = format!("select data from pg_logical_slot_get_binary_changes({name}, '{end}', null{options})");
        conn.start_copy_out(&format!("set work_mem = '64MB'; copy ({select}) to stdout (format binary)"))
    }
}

fn each_message(conn: &mut Conn, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    const COPY_HEADER_BYTES: usize = 19;
    let mut header_bytes = COPY_HEADER_BYTES;
    let rows = conn.finish_copy_out(|row| match row.get(std::mem::take(&mut header_bytes)..) {
        Some([0, 1, _, _, _, _, message @ ..]) => each(message),
        Some([] | [0xff, 0xff]) => Ok(()),
        _ => Err(Error::failed("it sent a malformed row of changes")),
    });
    rows.map(drop)
}
