//! Where rows lie. The places are sorted, on disk if there are many, so that each server reads its
//! pages once and in order.

use std::cmp::Ordering;
use std::io::{self, Read, Write};
use std::iter::Peekable;
use std::path::Path;

use extsort::{ExternalSorter, PushExternalSorter, Sortable, SortedIterator};
use tempfile::TempDir;
use txferry_core::{Error, Result};

/// The folder for the sorts' files, within the state folder.
pub const FOLDER: &str = "sort";
/// A sort keeps this many places in memory, and a file open for each such share.
const PLACES_IN_MEMORY: usize = 2 << 20;
const PLACES_PER_STATEMENT: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The OID of the row's table or partition.
    table: u32,
    page: u32,
    item: u32,
}

impl Place {
    /// `ctid` is as the server prints it: `(page,item)`.
    pub fn parse(table: u32, ctid: &str) -> Option<Self> {
        let (page, item) = ctid.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
        Some(Self {
            table,
            page: page.parse().ok()?,
            item: item.parse().ok()?,
        })
    }
}

impl Sortable for Place {
    fn encode<W: Write>(&self, writer: &mut W) -> io::Result<()> {
        let numbers = [self.table, self.page, self.item].map(u32::to_le_bytes);
        writer.write_all(numbers.as_flattened())
    }

    fn decode<R: Read>(reader: &mut R) -> io::Result<Self> {
        let mut numbers = [[0; 4]; 3];
        reader.read_exact(numbers.as_flattened_mut())?;
        let [table, page, item] = numbers.map(u32::from_le_bytes);
        Ok(Self { table, page, item })
    }
}

type Order = fn(&Place, &Place) -> Ordering;

pub struct PlaceSorter {
    sorter: PushExternalSorter<Place, Order>,
    folder: TempDir,
}

fn cannot_sort(error: io::Error) -> Error {
    Error::failed(format!(
        "cannot sort the differing rows in the state folder: {error}"
    ))
    .with_help("make room there, or give --state another folder")
}

impl PlaceSorter {
    pub fn new(parent: &Path) -> Result<Self> {
        std::fs::create_dir_all(parent).map_err(cannot_sort)?;
        let folder = TempDir::new_in(parent).map_err(cannot_sort)?;
        let sorter = ExternalSorter::new()
            .with_segment_size(PLACES_IN_MEMORY)
            .with_sort_dir(folder.path().to_owned())
            .pushed_by(Place::cmp as Order);
        Ok(Self { sorter, folder })
    }

    pub fn push(&mut self, place: Place) -> Result<()> {
        self.sorter.push(place).map_err(cannot_sort)
    }

    pub fn sorted(self) -> Result<SortedPlaces> {
        Ok(SortedPlaces {
            places: self.sorter.done().map_err(cannot_sort)?.peekable(),
            _folder: self.folder,
        })
    }
}

/// Gives the places in order, as many at a time as one statement takes.
pub struct SortedPlaces {
    places: Peekable<SortedIterator<Place, Order>>,
    _folder: TempDir,
}

impl Iterator for SortedPlaces {
    type Item = Result<Places>;

    fn next(&mut self) -> Option<Self::Item> {
        let first = match self.places.next()? {
            Ok(first) => first,
            Err(error) => return Some(Err(cannot_sort(error))),
        };
        let is_in_table =
            |next: &io::Result<Place>| next.as_ref().is_ok_and(|next| next.table == first.table);
        let rest = std::iter::from_fn(|| self.places.next_if(is_in_table)?.ok());
        let places = std::iter::once(first)
            .chain(rest)
            .take(PLACES_PER_STATEMENT);
        Some(Ok(Places {
            table: first.table,
            places: places.collect(),
        }))
    }
}

/// Some rows of one table or partition.
pub struct Places {
    pub table: u32,
    places: Vec<Place>,
}

impl Places {
    /// An SQL condition for these rows.
    pub fn condition(&self) -> String {
        let ctid = |place: &Place| format!("\"({},{})\"", place.page, place.item);
        let ctids: Vec<String> = self.places.iter().map(ctid).collect();
        format!("ctid = any ('{{{}}}'::pg_catalog.tid[])", ctids.join(","))
    }

    /// Passes on a statement's count of rows, if it has reached each of these.
    pub fn expect_all(&self, count: u64) -> Result<u64> {
        if count == self.places.len() as u64 {
            return Ok(count);
        }
        let message = format!("{count} of {} rows were written", self.places.len());
        Err(Error::failed(message)
            .with_help("remove the trigger or the rule that keeps them from it on the target"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_places_than_memory_holds_come_back_in_order_and_by_table() {
        let folder = TempDir::new().unwrap();
        let mut sorter = PlaceSorter::new(folder.path()).unwrap();
        let count = PLACES_IN_MEMORY as u32 + 5;
        for number in (0..count).rev() {
            let (table, page, item) = (number / 1_500_000, number / 100, number % 100);
            sorter.push(Place { table, page, item }).unwrap();
        }
        let mut next = 0;
        for places in sorter.sorted().unwrap().map(Result::unwrap) {
            assert!(places.places.len() <= PLACES_PER_STATEMENT);
            for place in &places.places {
                assert_eq!(
                    (place.table, place.page * 100 + place.item),
                    (places.table, next)
                );
                next += 1;
            }
        }
        assert_eq!(next, count);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
