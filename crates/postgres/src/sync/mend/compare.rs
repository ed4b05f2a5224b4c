//! Finds the rows that only one end has, in memory that does not grow with the table.
//!
//! Each server cuts the hashes of its rows into ranges, and sends a sum for each range. Only for
//! the ranges that differ does it list a digest of each row, and the two lists are merged.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::Path;

use txferry_core::{Error, Result};
use txferry_pgschema::install::PORTABLE_ENCODING;
use txferry_pgwire::{Conn, Row};

use super::places::{Place, PlaceSorter, SortedPlaces};
use crate::apply::sandbox::Access;
use crate::server::array;
use crate::server::both_ends::BothEnds;
use crate::server::hashing::{HashFunction, at_both_ends};

/// There is about one range of hashes for this many bytes of a table.
const RANGE_BYTES: u64 = 16 << 10;
const MIN_RANGES: u64 = 16;
const MAX_RANGES: u64 = 1 << 17;

const FETCH: &str = "fetch 10000 from lines";
/// About how much the server sends for one sum, or for one row's digest and place.
const LINE_BYTES: usize = 64;

/// The rows that are compared.
pub struct Lines<'a> {
    /// Each end's query for its rows' `tableoid`, `ctid` and text.
    pub queries: BothEnds<String>,
    pub access: BothEnds<&'a Access>,
    /// An estimate of the table's size.
    pub bytes: u64,
}

pub struct Difference {
    pub only_on_source: SortedPlaces,
    pub only_on_target: SortedPlaces,
}

impl Lines<'_> {
    /// Returns `None` if the two ends have the same rows. `count_bytes` hears of what they send.
    pub fn compare(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        folder: &Path,
        count_bytes: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Option<Difference>> {
        let hash = HashFunction::choose(source, target)?.of("line");
        let ranges = (self.bytes / RANGE_BYTES).clamp(MIN_RANGES, MAX_RANGES);
        let shift = 64 - ranges.next_power_of_two().ilog2();
        // Each offset keeps the server from computing a value twice.
        let lines = |end| {
            format!(
                "({} offset 0) as lines (rel, place, line)",
                self.queries[end]
            )
        };

        let sums = at_both_ends(source, target, |end, conn| {
            let sql = format!(
                "select hash >> {shift}, pg_catalog.concat(pg_catalog.count(*), ' ', pg_catalog.sum(hash))
                 from (select {hash} as hash from {} offset 0) as hashes group by 1",
                lines(end)
            );
            let sum = |row: &Row| Ok((row.parse::<i64>(0)?, row.text(1)?.to_owned()));
            conn.simple(&self.access[end].query(&sql))?
                .iter()
                .map(sum)
                .collect::<Result<BTreeSet<_>>>()
        })?;
        count_bytes((sums.source.len() + sums.target.len()) * LINE_BYTES)?;
        let unequal = sums.source.symmetric_difference(&sums.target);
        let unequal: BTreeSet<i64> = unequal.map(|(range, _)| *range).collect();
        drop(sums);
        if unequal.is_empty() {
            return Ok(None);
        }

        let unequal = array::of_numbers(&unequal);
        let bytes = format!("pg_catalog.convert_to(line, ({PORTABLE_ENCODING})::pg_catalog.name)");
        let first_rows = at_both_ends(source, target, |end, conn| {
            let query = format!(
                "select pg_catalog.substr(pg_catalog.sha256({bytes}), 1, 16), rel, place
                 from {} where {hash} >> {shift} = any ('{unequal}'::pg_catalog.int8[])
                 order by 1",
                lines(end)
            );
            let declare = self.access[end].declare("lines", &query);
            conn.simple(&format!("{declare}; {FETCH}"))
        })?;
        let on_source = Listing::new(source, first_rows.source);
        let on_target = Listing::new(target, first_rows.target);
        merge(on_source, on_target, folder, count_bytes).map(Some)
    }
}

fn merge(
    mut source: Listing,
    mut target: Listing,
    folder: &Path,
    count_bytes: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<Difference> {
    let mut only_on_source = PlaceSorter::new(folder)?;
    let mut only_on_target = PlaceSorter::new(folder)?;
    let mut ours = source.next(count_bytes)?;
    let mut theirs = target.next(count_bytes)?;
    loop {
        let order = match (ours, theirs) {
            (None, None) => break,
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(ours), Some(theirs)) => ours.digest.cmp(&theirs.digest),
        };
        match (order, ours, theirs) {
            (Ordering::Less, Some(line), _) => only_on_source.push(line.place)?,
            (Ordering::Greater, _, Some(line)) => only_on_target.push(line.place)?,
            _ => {}
        }
        if order != Ordering::Greater {
            ours = source.next(count_bytes)?;
        }
        if order != Ordering::Less {
            theirs = target.next(count_bytes)?;
        }
    }
    Ok(Difference {
        only_on_source: only_on_source.sorted()?,
        only_on_target: only_on_target.sorted()?,
    })
}

#[derive(Clone, Copy)]
struct Line {
    digest: u128,
    place: Place,
}

/// One end's rows, in the order of their digests.
struct Listing<'a> {
    conn: &'a mut Conn,
    fetched: std::vec::IntoIter<Row>,
}

impl<'a> Listing<'a> {
    fn new(conn: &'a mut Conn, first_rows: Vec<Row>) -> Self {
        Self {
            conn,
            fetched: first_rows.into_iter(),
        }
    }

    fn next(&mut self, count_bytes: &mut dyn FnMut(usize) -> Result<()>) -> Result<Option<Line>> {
        if self.fetched.len() == 0 {
            self.fetched = self.conn.simple(FETCH)?.into_iter();
            count_bytes(self.fetched.len() * LINE_BYTES)?;
        }
        let Some(row) = self.fetched.next() else {
            return Ok(None);
        };
        let digits = row.text(0)?.trim_start_matches("\\x");
        let digest = u128::from_str_radix(digits, 16).ok();
        let line = digest.zip(Place::parse(row.parse(1)?, row.text(2)?));
        let (digest, place) = line.ok_or_else(|| Error::failed("the server listed a row badly"))?;
        Ok(Some(Line { digest, place }))
    }
}
