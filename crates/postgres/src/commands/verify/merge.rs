//! Finds the rows that differ, by merging the two ends' rows in the order of their hashes.
//!
//! A row that one end has more copies of than the other is a suspect. It only counts as a mismatch
//! if the reference snapshot of its end shows that those copies were not changing.

use txferry_core::Result;
use txferry_pgwire::{Conn, Row};

use super::mismatches::Mismatches;
use super::reference::ReferenceReader;
use super::relation::ComparedRelation;
use crate::apply::sandbox::Access;
use crate::server::both_ends::BothEnds;
use crate::server::session::End;

/// How many rows are fetched, or looked for under a reference snapshot, in one statement.
const ROWS_AT_ONCE: usize = 5000;

/// What a merge has found.
#[derive(Default)]
pub struct Merged {
    pub mismatches: Mismatches,
    /// Some suspect was a row that had changed between the snapshots of its end.
    pub saw_change: bool,
}

/// A row's two hashes. They order the rows, and equal rows have equal ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RowHashes {
    key: i64,
    row: i64,
}

struct HashedRow {
    hashes: RowHashes,
    /// How many rows of its end have these hashes.
    copies: u64,
    place: String,
    key: String,
}

impl HashedRow {
    fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            hashes: RowHashes {
                key: row.parse(0)?,
                row: row.parse(1)?,
            },
            copies: row.parse(2)?,
            place: row.text(3)?.to_owned(),
            key: row.text(4)?.to_owned(),
        })
    }
}

/// Declares the cursor of a [`HashCursor`] in the connection's transaction, and returns its first
/// rows. `rows` is what follows FROM: the relation's hashed rows, with any WHERE clause.
pub fn declare_cursor(conn: &mut Conn, access: &Access, rows: &str) -> Result<Vec<Row>> {
    let query = format!(
        "select key_hash, row_hash, pg_catalog.count(*) over (partition by key_hash, row_hash),
                place, pg_catalog.left(key, 200)
         from {rows} order by 1, 2"
    );
    let declare = access.declare("lines", &query);
    conn.simple(&format!("{declare}; {}", fetch_statement()))
}

fn fetch_statement() -> String {
    format!("fetch {ROWS_AT_ONCE} from lines")
}

/// One end's rows, in the order of their hashes.
pub struct HashCursor<'a> {
    conn: &'a mut Conn,
    fetched: std::vec::IntoIter<Row>,
    /// The next row, or `None` at the end.
    head: Option<HashedRow>,
}

impl<'a> HashCursor<'a> {
    /// `first_rows` is what [`declare_cursor`] has returned.
    pub fn new(conn: &'a mut Conn, first_rows: Vec<Row>) -> Result<Self> {
        let mut cursor = Self {
            conn,
            fetched: first_rows.into_iter(),
            head: None,
        };
        cursor.advance()?;
        Ok(cursor)
    }

    fn advance(&mut self) -> Result<()> {
        if self.fetched.len() == 0 {
            self.fetched = self.conn.simple(&fetch_statement())?.into_iter();
        }
        self.head = match self.fetched.next() {
            Some(row) => Some(HashedRow::parse(&row)?),
            None => None,
        };
        Ok(())
    }

    /// How many of the next rows have these hashes.
    fn copies_of(&self, hashes: RowHashes) -> u64 {
        match &self.head {
            Some(head) if head.hashes == hashes => head.copies,
            _ => 0,
        }
    }

    /// Takes the next row if it has these hashes.
    fn take(&mut self, hashes: RowHashes) -> Result<Option<HashedRow>> {
        let row = self.head.take_if(|head| head.hashes == hashes);
        if row.is_some() {
            self.advance()?;
        }
        Ok(row)
    }
}

/// Reads both cursors to their ends.
pub fn merge(
    relation: &ComparedRelation,
    mut cursors: BothEnds<HashCursor>,
    references: &mut BothEnds<ReferenceReader>,
) -> Result<Merged> {
    let mut suspects = Suspects {
        relation,
        references,
        waiting: Vec::new(),
        places: Vec::new(),
        merged: Merged::default(),
    };
    while let Some(hashes) = lowest_hashes(&cursors) {
        let copies = BothEnds {
            source: cursors.source.copies_of(hashes),
            target: cursors.target.copies_of(hashes),
        };
        for end in End::BOTH {
            let copies_at_other_end = copies[end.other()];
            let is_suspect = copies[end] > copies_at_other_end;
            let mut is_first_copy = true;
            while let Some(row) = cursors[end].take(hashes)? {
                if !is_suspect {
                    continue;
                }
                if is_first_copy {
                    suspects.add(end, hashes.key, row.key, copies_at_other_end);
                    is_first_copy = false;
                }
                suspects.add_copy(row.place)?;
            }
        }
    }
    suspects.finish()
}

fn lowest_hashes(cursors: &BothEnds<HashCursor>) -> Option<RowHashes> {
    match (&cursors.source.head, &cursors.target.head) {
        (Some(source), Some(target)) => Some(source.hashes.min(target.hashes)),
        (Some(only), None) | (None, Some(only)) => Some(only.hashes),
        (None, None) => None,
    }
}

/// A row that one end has more copies of than the other.
struct Suspect {
    end: End,
    key_hash: i64,
    key: String,
    copies_at_other_end: u64,
    /// The copies at its own end that have been found under the reference snapshot too.
    unchanged_copies: u64,
}

/// Gathers suspects, so that many are looked for under a reference snapshot at once.
struct Suspects<'a, 'snapshot> {
    relation: &'a ComparedRelation,
    references: &'a mut BothEnds<ReferenceReader<'snapshot>>,
    waiting: Vec<Suspect>,
    /// The copies that have not been looked for: the suspect's index in `waiting`, and the place.
    places: Vec<(usize, String)>,
    merged: Merged,
}

impl Suspects<'_, '_> {
    fn add(&mut self, end: End, key_hash: i64, key: String, copies_at_other_end: u64) {
        self.waiting.push(Suspect {
            end,
            key_hash,
            key,
            copies_at_other_end,
            unchanged_copies: 0,
        });
    }

    /// Records where one copy of the newest suspect lies.
    fn add_copy(&mut self, place: String) -> Result<()> {
        let newest = self.waiting.len() - 1;
        self.places.push((newest, place));
        if self.places.len() >= ROWS_AT_ONCE {
            self.look_for_copies()?;
            // The newest suspect may have more copies to come.
            self.judge_first(newest);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Merged> {
        self.look_for_copies()?;
        self.judge_first(self.waiting.len());
        Ok(self.merged)
    }

    /// Looks for each of the `places` under the reference snapshot of its end.
    fn look_for_copies(&mut self) -> Result<()> {
        for end in End::BOTH {
            let copies: Vec<&(usize, String)> = self
                .places
                .iter()
                .filter(|(suspect, _)| self.waiting[*suspect].end == end)
                .collect();
            let places: Vec<&str> = copies.iter().map(|(_, place)| place.as_str()).collect();
            let unchanged = self.references[end].unchanged_places(self.relation, &places)?;
            for (suspect, place) in copies {
                if unchanged.as_ref().is_none_or(|found| found.contains(place)) {
                    self.waiting[*suspect].unchanged_copies += 1;
                } else {
                    self.merged.saw_change = true;
                }
            }
        }
        self.places.clear();
        Ok(())
    }

    /// Decides about the first `count` suspects, all of whose copies have been looked for.
    fn judge_first(&mut self, count: usize) {
        for suspect in self.waiting.drain(..count) {
            if suspect.unchanged_copies > suspect.copies_at_other_end {
                let surplus = suspect.unchanged_copies - suspect.copies_at_other_end;
                let mismatches = &mut self.merged.mismatches;
                mismatches.add(suspect.end, suspect.key_hash, suspect.key, surplus);
            }
        }
    }
}
