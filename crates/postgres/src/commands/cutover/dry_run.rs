//! `txferry cutover --dry-run`: makes a cutover's checks, and times the reads that its block would
//! make. It changes nothing.

use std::time::{Duration, Instant};

use txferry_core::Result;
use txferry_pgschema::Schema;

use super::steps::Cutover;
use super::{Part, Terms, large_objects};
use crate::server::catalog::CatalogVersion;
use crate::server::session::{self, End};
use crate::server::{array, sequences};
use crate::state::fence::{Blockers, GRACE};
use crate::state::{slot, store};
use crate::sync::roles::ToCome;

/// How fast unlogged tables are taken to be copied, with their indexes.
const UNLOGGED_BYTES_PER_SECOND: f64 = 40e6;
/// About how many times a block waits for one of the servers.
const ROUND_TRIPS: u32 = 150;
/// What the two drains take if a `run` follows the source, and if the cutover has to start one.
const DRAINS_WITH_RUN: Duration = Duration::from_millis(50);
const DRAINS_WITHOUT_RUN: Duration = Duration::from_millis(300);

/// What a cutover of one database would come to.
#[derive(Clone, Debug, Default)]
pub struct Forecast {
    pub database: Option<String>,
    pub is_done: bool,
    /// Whether a `run` is at work.
    pub is_followed: bool,
    pub carries_roles: bool,
    pub lag_bytes: u64,
    pub tables: usize,
    pub sequences: usize,
    pub unlogged_tables: usize,
    pub unlogged_bytes: u64,
    pub large_objects: usize,
    /// The age of the oldest open transaction that has written.
    pub oldest_writer: Duration,
    pub block: Duration,
}

/// Fails if the cutover would be refused.
pub fn forecast(part: &Part, terms: &Terms) -> Result<Forecast> {
    part.named(|| {
        let mut cutover = Cutover::connect(part, &part.job.stop, terms)?;
        cutover.read_marks()?;
        let mut forecast = Forecast {
            database: part.database.clone(),
            is_done: cutover.was_done,
            carries_roles: cutover.setup.carries_roles,
            ..Forecast::default()
        };
        if !forecast.is_done {
            cutover.expect_ready_as_it_is()?;
            cutover.warn_of_roles(ToCome {
                roles: forecast.carries_roles,
                privileges: part.database.is_some(),
            })?;
            cutover.estimate(&mut forecast)?;
        }
        Ok(forecast)
    })
}

impl Cutover<'_> {
    fn estimate(&mut self, forecast: &mut Forecast) -> Result<()> {
        let name = self.job.name.clone();
        let applied = self.stored()?.progress.checkpoint.position;
        forecast.lag_bytes = slot::head(&mut self.source)?.0.0.saturating_sub(applied.0);
        forecast.is_followed = session::is_locked(&mut self.target, End::Target, &name)?;
        forecast.oldest_writer = Blockers::oldest_writer(&mut self.source)?;

        let started = Instant::now();
        let schema = store::states(&mut self.target, &name)?.leave_out(&self.applied_schema()?);
        self.expect_fit()?;
        self.expect_published(&schema)?;
        sequences::read(&mut self.source)?;
        // Setting the target's sequences takes about as long as reading them.
        sequences::read(&mut self.target)?;
        if self.is_whole_database() {
            forecast.large_objects = large_objects::read_versions(&mut self.source)?.len();
        }
        if self.terms.reverse {
            // The way back's records are written, and not read.
            CatalogVersion::read(&mut self.target, &name)?;
            self.applied_schema()?;
        }
        let reads = started.elapsed();

        forecast.tables = schema.tables().count();
        forecast.sequences = schema.sequences().count();
        (forecast.unlogged_tables, forecast.unlogged_bytes) = self.unlogged(&schema)?;
        let drains = if forecast.is_followed {
            DRAINS_WITH_RUN
        } else {
            // A `run` makes the same reads when it starts.
            DRAINS_WITHOUT_RUN + reads
        };
        let copy = forecast.unlogged_bytes as f64 / UNLOGGED_BYTES_PER_SECOND;
        forecast.block = reads
            + drains
            + self.round_trip()? * ROUND_TRIPS
            + Duration::from_secs_f64(copy)
            + forecast.oldest_writer.min(GRACE);
        Ok(())
    }

    /// How many unlogged tables there are, and their size.
    fn unlogged(&mut self, schema: &Schema) -> Result<(usize, u64)> {
        let tables = schema.tables().filter_map(|id| schema.table(id));
        let oids = Vec::from_iter(tables.filter(|table| !table.logged).map(|table| table.oid));
        let sql = "select coalesce(sum(pg_total_relation_size(oid)), 0) from unnest($1::oid[]) oid";
        let size = self.source.query_one(sql, &[&array::of_numbers(&oids)])?;
        Ok((oids.len(), size.parse(0)?))
    }

    /// The mean of the two servers', each the shortest of a few.
    fn round_trip(&mut self) -> Result<Duration> {
        let mut shortest = Duration::MAX;
        for _ in 0..5 {
            let started = Instant::now();
            self.source.execute("select")?;
            self.target.execute("select")?;
            shortest = shortest.min(started.elapsed());
        }
        Ok(shortest / 2)
    }
}
