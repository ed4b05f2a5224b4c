//! `txferry load`: the loader's half of `run`, fed from a dump. The target alone says where in the
//! dump it stands.

use std::io::BufRead;
use std::time::{Duration, Instant};

use txferry_core::event::Frame;
use txferry_core::{Error, ErrorKind, EventId, Result, Stop};
use txferry_dump::{Dump, Manifest};
use txferry_job::workers::{self, stop_on_error};
use txferry_job::{Job, retry_transient};
use txferry_log::{Limits, Log};
use txferry_pgschema::{Roles, Schema};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_store::failure;
use txferry_stream::feed::{self, FeedWriter};
use txferry_stream::model::Model;
use txferry_stream::payload::Time;
use txferry_stream::setup::{check_source, gone};

use crate::apply::target::Attached;
use crate::commands::cutover::handover;
use crate::commands::dump::{self, Copy};
use crate::commands::skip;
use crate::server::session::{self, End};
use crate::state::copiers;
use crate::state::store::{self, Stored, Write};
use crate::sync::copy_range::CopyRange;
use crate::sync::fill::{Holdings, RowPlan, Rows};
use crate::sync::first_copy::{self, FirstCopyLoad, Remains};
use crate::sync::meter::Meter;
use crate::sync::preflight::{self, Held};

pub fn load(job: &Job, place: &str, info: &ConnInfo, roles: &Roles) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let (first, mut copy) = dump::first_copy(&dump)?;
    copy.setup.dump = Some(first.token.clone());
    copy.setup.set_roles(roles);
    let rows = DumpedRows {
        dump: &dump,
        first,
        copy,
    };
    retry_transient(job, || attempt(job, info, roles, &rows))
        .inspect_err(|error| skip::note_refusal(job, info, error))
}

fn attempt(job: &Job, info: &ConnInfo, roles: &Roles, rows: &DumpedRows) -> Result<()> {
    let mut conn = session::target(info, &job.stop)?;
    session::lock(&mut conn, End::Target, &job.name, &job.stop)?;
    let stored = store::read(&mut conn, &job.name)?;
    if let Some(stored) = &stored {
        check_source(&job.name, &stored.setup, &rows.copy.setup.source)?;
        handover::expect_none(stored)?;
    }
    let mut stored = match stored {
        Some(stored) if stored.copied => stored,
        unfinished => first_copy(job, info, &mut conn, rows, unfinished)?,
    };
    if stored.setup.dump != rows.copy.setup.dump {
        return Err(Error::failed(format!(
            "the target's replication {:?} belongs to another dump, or to `run`",
            job.name
        ))
        .with_note("nothing was changed")
        .with_help(
            "load the dump that this target was started from, or load this one into an empty \
             database",
        ));
    }
    store::upgrade(&mut conn)?;
    if stored.setup.set_roles(roles) {
        Write::setup(&job.name, &stored.setup)?.run(&mut conn)?;
    }
    let target = Attached::new(conn, &job.name, stored)?;
    if target.progress.checkpoint.last_event.0 + 1 >= rows.dump.next_id().0 {
        tracing::info!("the target already has all of this dump");
        return expect_whole(&target.model);
    }
    load_events(job, info, rows.dump, target)
}

/// Deletes the increments before the oldest event that the target may have to read again.
pub fn prune(job: &Job, place: &str, info: &ConnInfo) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let token = dump::first_copy(&dump)?.0.token.clone();
    let stored = store::read(&mut session::target(info, &job.stop)?, &job.name)?;
    let stored = stored.filter(|stored| stored.copied && stored.setup.dump == Some(token));
    let needed = stored
        .ok_or_else(|| gone(&job.name))?
        .progress
        .checkpoint
        .replay_from
        .max(EventId(1));
    let is_done = |increment: &Manifest| increment.next_id <= needed;
    let newest = dump.back_to(is_done)?;
    let last_done = newest.first().filter(|increment| is_done(increment));
    dump.prune(last_done.map_or(0, |increment| increment.number))
}

fn first_copy(
    job: &Job,
    info: &ConnInfo,
    conn: &mut Conn,
    rows: &DumpedRows,
    unfinished: Option<Stored>,
) -> Result<Stored> {
    let Copy {
        setup,
        position,
        taken_at_micros,
        ..
    } = &rows.copy;
    let meter = Meter::start(job);
    let mut made = Vec::new();
    if let Some(stored) = &unfinished {
        if stored.adopted {
            return Err(
                Error::failed("`txferry run` has not finished its copy into this target")
                    .with_help("run that again, or load the dump into an empty database"),
            );
        }
        copiers::evict(conn, &job.name, &job.stop)?;
        store::upgrade(conn)?;
        // The stored ranges are right only for the dump that they were copied from.
        if stored.setup.dump == setup.dump && store::has_copied_rows(conn, &job.name)? {
            tracing::info!("the first copy did not finish, and goes on from what the target has");
            made = store::records(conn, &job.name)?;
        } else {
            first_copy::undo(conn, &job.name, stored)?;
        }
    }
    if session::identity(conn)? == setup.source
        && !txferry_pgschema::install::replications(conn)?.is_empty()
    {
        return Err(
            Error::failed("--to is the same database that the dump was made of")
                .with_help("give --to another"),
        );
    }
    let schema = &Schema::new(
        dump::records(rows.dump, rows.first)?,
        setup.settings(conn.version()),
    );
    let loaded = store::states(conn, &job.name)?.leave_out(schema);
    preflight::refuse(&preflight::target(
        conn,
        &loaded,
        Held::Only(&made),
        &job.stop,
    )?)?;
    store::begin(conn, &job.name, setup, false)?;
    let copy = FirstCopyLoad {
        job,
        info,
        setup,
        schema,
        position: *position,
        taken_at: Time(*taken_at_micros),
        meter: &meter,
    };
    if let Err(error) = copy.run(conn, rows) {
        if error.kind() != ErrorKind::Transient
            && first_copy::abandon(info, &job.name, &error) == Remains::Unfinished
        {
            let note = "what is copied stays on the target, and the next load goes on from it";
            return Err(error.with_note(note));
        }
        return Err(error);
    }
    store::read(conn, &job.name)?.ok_or_else(|| gone(&job.name))
}

/// The events pass through a local log, since the loader reads them out of order and more than
/// once.
fn load_events(job: &Job, info: &ConnInfo, dump: &Dump, target: Attached) -> Result<()> {
    let job = &Job {
        stop: job.stop.child(),
        ..job.clone()
    };
    let checkpoint = target.progress.checkpoint;
    let folder = job.state.join("load");
    let log = Log::open(folder.join("log"), Limits::default())?;
    let mut frames = dump.frames(EventId(checkpoint.replay_from.0.saturating_sub(1)));
    let Some(first) = frames.next().transpose()? else {
        return Ok(());
    };
    log.reset(
        &target.model.setup.origin(&job.name),
        first.first,
        checkpoint.resume,
    )?;
    let frames = std::iter::once(Ok(first)).chain(frames);

    let (mut writer, reader) = feed::open(log, Instant::now());
    writer.announce_dump(dump.next_id());
    let catalog = target.catalog();
    let mut loader = target.into_loader(job, info, reader, catalog, 1)?;
    let loaded = std::thread::scope(|scope| {
        let feeding =
            scope.spawn(|| stop_on_error(&job.stop, feed_frames(writer, frames, &job.stop)));
        let loading = loader.run().and_then(|()| expect_whole(loader.model()));
        let loading = stop_on_error(&job.stop, loading);
        workers::first_cause([loading, workers::joined(feeding.join())])
    });
    drop(loader);
    // The next load empties a log that is left.
    let _ = std::fs::remove_dir_all(folder);
    loaded
}

fn feed_frames(
    mut feed: FeedWriter,
    frames: impl Iterator<Item = Result<Frame>>,
    stop: &Stop,
) -> Result<()> {
    for frame in frames {
        stop.check()?;
        while !feed.has_room() {
            stop.sleep(Duration::from_millis(50))?;
        }
        feed.deliver_frame(&frame?)?;
    }
    Ok(())
}

/// Fails if a table still needs a sync, which only a later dump can bring.
fn expect_whole(model: &Model) -> Result<()> {
    let Some(table) = model.first_needing_sync() else {
        return Ok(());
    };
    let table = model.name(table);
    let message = format!("the dump is loaded, but it does not hold all the rows of {table}");
    Err(Error::failed(message).with_help(
        "dump and load again; if that does not bring them, make a new dump and load it into an \
         empty database",
    ))
}

/// The rows of a dump's first copy.
struct DumpedRows<'a> {
    dump: &'a Dump,
    first: &'a Manifest,
    copy: Copy,
}

impl Rows for DumpedRows<'_> {
    type Reader = ();
    const ROWS_PER_PIECE: u64 = 0;

    fn plan(&self, schema: &Schema, holdings: &Holdings) -> RowPlan {
        RowPlan::trusting(schema, &self.copy.ranges, holdings)
    }

    fn open(&self, _: &Stop) -> Result<()> {
        Ok(())
    }

    fn read(
        &self,
        (): &mut (),
        range: &CopyRange,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let index = self.copy.ranges.iter().position(|dumped| dumped == range);
        let Some(index) = index.filter(|_| !self.copy.needs_sync.contains(&range.table)) else {
            return Ok(false);
        };
        let mut blob = self.dump.blob(self.first, &dump::rows_blob(index))?;
        loop {
            let data = blob.fill_buf().map_err(failure)?;
            let length = data.len();
            if length == 0 {
                return Ok(true);
            }
            each(data)?;
            blob.consume(length);
        }
    }
}
