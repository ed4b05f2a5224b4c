//! The further connections of `--apply-jobs`. [`txferry_stream::lanes`] has the reasoning.

use txferry_core::{Error, ErrorKind, Result};
use txferry_job::workers;
use txferry_stream::lanes::{LaneEnd, Route, Sharing};
use txferry_stream::model::Model;
use txferry_stream::netting::rows::NetRows;
use txferry_stream::row::Format;
use txferry_stream::target::{LoadedTable, Progress, Session};

use super::link::{Expected, Link, Purpose};
use super::rows::{self, Share};
use crate::state::store::{self, Write};

impl Link {
    pub(super) fn sharing_of(&mut self, model: &Model, table: &LoadedTable) -> Result<Sharing> {
        // Lifting a trigger or a domain's check locks more than the rows.
        let (lifted, _) = model.schema.always_triggers(table.id);
        if !lifted.is_empty() || model.schema.routing_root(table.id).is_some() {
            return Ok(Sharing::None);
        }
        let guarded = if table.shape.key.is_empty() {
            Vec::new()
        } else {
            self.statements(model, table)?.guarded_cells()
        };
        Ok(Sharing::Rows { guarded })
    }

    /// Begins a transaction in this link and in each of [`Link::lanes`].
    pub(super) fn begin_lanes(&mut self) -> Result<()> {
        const BRIEF_WAITS: &str = "set local lock_timeout = '2s'";
        for lane in &mut self.lanes {
            lane.begin()?;
            lane.send_plain(BRIEF_WAITS)?;
        }
        self.begin()?;
        self.send_plain(BRIEF_WAITS)
    }

    pub(super) fn write_by_route(
        &mut self,
        model: &Model,
        table: &LoadedTable,
        format: Format,
        rows: &NetRows,
    ) -> Result<()> {
        let write = |link: &mut Link, part| {
            rows::write(link, model, table, format, Share { rows, part })?;
            // Its server works while the other lanes are written.
            link.conn.flush()
        };
        let splitter = match table.route {
            Route::Lane(0) => {
                return rows::write(self, model, table, format, Share { rows, part: None });
            }
            Route::Lane(lane) => {
                let link = self.lanes.get_mut(usize::from(lane) - 1);
                return write(
                    link.ok_or_else(|| Error::failed("a lane is missing"))?,
                    None,
                );
            }
            Route::ByKey(splitter) => splitter,
        };
        // A write waits while its server is behind, so each needs a thread.
        let mut lanes = std::mem::take(&mut self.lanes);
        let outcome = std::thread::scope(|scope| {
            let start = |(lane, link)| scope.spawn(move || write(link, Some((splitter, lane))));
            let threads = Vec::from_iter((1..).zip(&mut lanes).map(start));
            let mut outcomes = vec![write(self, Some((splitter, 0)))];
            outcomes.extend(
                threads
                    .into_iter()
                    .map(|thread| workers::joined(thread.join())),
            );
            workers::first_cause(outcomes)
        });
        self.lanes = lanes;
        outcome
    }

    pub(super) fn commit_lanes(
        &mut self,
        name: &str,
        ends: &[LaneEnd],
        progress: &Progress,
    ) -> Result<()> {
        self.delete_listed()?;
        self.conn.flush()?;
        for lane in &mut self.lanes {
            lane.delete_listed()?;
            lane.conn.flush()?;
        }
        for lane in &mut self.lanes {
            lane.check_answers()?;
        }
        // This answer also shows that no other loader had the target when the lanes began.
        self.send_plain("select")?;
        self.check_answers()?;
        let mut commit_each = || {
            for (lane, end) in self.lanes.iter_mut().zip(ends) {
                let one_row = Expected {
                    rows: Some(1),
                    purpose: Purpose::Progress,
                };
                lane.write(&Write::progress(name, progress, progress), one_row)?;
                lane.write(&store::lanes::write(name, end)?, Expected::default())?;
                lane.commit()?;
            }
            Ok::<(), Error>(())
        };
        commit_each().map_err(|error| match error.kind() {
            ErrorKind::Failed => error.with_kind(ErrorKind::Transient),
            _ => error,
        })
    }
}
