//! Which connection loads which rows, when a batch is loaded over several. Each is a **lane**.
//!
//! Lane 0 is the loader's own, and commits last, with the checkpoint. Each other lane commits a
//! [`LaneEnd`] with its rows. If the loader dies between those commits, the next one loads the same
//! transactions again, without the rows that a stored lane end covers. So no lane needs to prepare.
//!
//! Rows of different lanes can be in one another's way on a second unique index. No lane commits
//! until all have written, so the server has then shown that their values go together. But it has
//! not seen a value that was nullified, which the next loader may write. So a table in which netting
//! would hide such a value is not shared.
//!
//! Lane ends outlast a release, and so must the way in which a key chooses its lane.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::{ObjectId, Position};

use crate::netting::rows::NetChange;
use crate::row::{Cell, Row, RowChange};
use crate::shape::Shape;

/// How far the target lets a table's changes be spread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Writing it touches other tables, so it stays in lane 0.
    None,
    /// `guarded` is the cells by which a row can be in another's way, if more than the key is unique.
    Rows { guarded: Vec<usize> },
}

/// Where a table's changes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Lane(u16),
    ByKey(Splitter),
}

impl Route {
    pub const OWN: Self = Self::Lane(0);

    /// All of a table's changes go to one lane.
    pub(crate) fn whole(table: ObjectId, lanes: u16) -> Self {
        Self::Lane(spread(table.0, lanes))
    }
}

/// The types whose equal values can be recognised in either format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum KeyType {
    Integer,
    Uuid,
    Text,
}

/// Gives each row a lane, by the first column of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splitter {
    cell: usize,
    key_type: KeyType,
    lanes: u16,
    run_bits: u8,
}

impl Splitter {
    /// Integers that differ only in their last `run_bits` bits have the same lane.
    pub(crate) fn of(shape: &Shape, lanes: u16, run_bits: u8) -> Option<Self> {
        const INTEGERS: [u32; 3] = [20, 21, 23];
        const TEXTS: [u32; 2] = [25, 1043];
        const UUID: u32 = 2950;
        let cell = *shape.key.first()?;
        let key_type = match shape.types().nth(cell)?.0 {
            oid if INTEGERS.contains(&oid) => KeyType::Integer,
            oid if TEXTS.contains(&oid) => KeyType::Text,
            UUID => KeyType::Uuid,
            _ => return None,
        };
        Some(Self {
            cell,
            key_type,
            lanes,
            run_bits: if key_type == KeyType::Integer {
                run_bits
            } else {
                0
            },
        })
    }

    pub fn lane_of(&self, change: &NetChange) -> u16 {
        let of_key = change.key.and_then(|key| self.lane_by(key, 0));
        let lane = of_key.or_else(|| self.lane_by(change.row?, self.cell));
        lane.unwrap_or(0)
    }

    /// `None` for an update that moves its row to another lane.
    #[inline]
    pub(crate) fn lane_of_event(&self, change: &RowChange) -> Option<u16> {
        match [change.old, change.new].map(|row| self.lane_by(row?, self.cell)) {
            [Some(old), Some(new)] if old != new => None,
            [old, new] => old.or(new),
        }
    }

    #[inline]
    fn lane_by(&self, row: Row, cell: usize) -> Option<u16> {
        let number = self.number(row.cells().nth(cell)?)?;
        Some(spread(
            number.unbounded_shr(self.run_bits.into()),
            self.lanes,
        ))
    }

    #[inline]
    fn number(&self, cell: Cell) -> Option<u64> {
        let value = cell.value()?;
        let digits = |last: usize| str::from_utf8(&value[value.len().saturating_sub(last)..]).ok();
        let fold = |start: u64, bytes: &[u8]| {
            let bytes = bytes.iter();
            bytes.fold(start, |number, byte| number << 8 | u64::from(*byte))
        };
        Some(match (self.key_type, cell.is_binary()) {
            (KeyType::Integer, true) => {
                fold(if *value.first()? < 0x80 { 0 } else { u64::MAX }, value)
            }
            (KeyType::Integer, false) => digits(usize::MAX)?.parse::<i64>().ok()? as u64,
            (KeyType::Uuid, true) => fold(0, value.last_chunk::<4>()?),
            (KeyType::Uuid, false) => u64::from_str_radix(digits(8)?, 16).ok()?,
            (KeyType::Text, _) => crc32c::crc32c(value).into(),
        })
    }
}

/// Multiplying by the golden ratio scatters numbers of any stride evenly.
#[inline]
fn spread(number: u64, lanes: u16) -> u16 {
    let scattered = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((scattered * u64::from(lanes)) >> 32) as u16
}

/// What one lane has committed of a batch. It counts until the checkpoint has reached `until`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneEnd {
    pub lane: u16,
    /// How many lanes the batch had.
    pub lanes: u16,
    /// How many of an integer key's last bits had no say in its lane.
    #[serde(default)]
    pub run_bits: u8,
    /// The batch's last commit.
    pub until: Position,
    /// The tables of which it has all changes, and those of which it has its keys' changes.
    pub whole: BTreeSet<ObjectId>,
    pub split: BTreeSet<ObjectId>,
}

impl LaneEnd {
    /// Whether it has a change, which must be of a transaction that has committed by `until`.
    pub(crate) fn covers(&self, table: ObjectId, shape: &Shape, change: &RowChange) -> bool {
        let lane = || Splitter::of(shape, self.lanes, self.run_bits)?.lane_of_event(change);
        self.whole.contains(&table) || (self.split.contains(&table) && lane() == Some(self.lane))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(key_type: KeyType, tag: u8, value: &[u8]) -> Option<u16> {
        let cell = [&[tag][..], &(value.len() as u32).to_be_bytes(), value].concat();
        let splitter = Splitter {
            cell: 0,
            key_type,
            lanes: 64,
            run_bits: 0,
        };
        splitter.lane_by(Row(&cell), 0)
    }

    #[test]
    fn a_key_has_the_same_lane_in_either_format_and_in_every_release() {
        let uuid = 0x0123_4567_89ab_cdef_0123_4567_89ab_cdefu128.to_be_bytes();
        for (key_type, text, binary, expected) in [
            (KeyType::Integer, "1", &1i64.to_be_bytes()[..], 39),
            (KeyType::Integer, "-2", &(-2i16).to_be_bytes(), 48),
            (KeyType::Integer, "70000", &70000i32.to_be_bytes(), 24),
            (
                KeyType::Uuid,
                "01234567-89ab-cdef-0123-456789abcdef",
                &uuid,
                45,
            ),
            (KeyType::Text, "key", b"key", 4),
        ] {
            assert_eq!(
                lane(key_type, b't', text.as_bytes()),
                Some(expected),
                "{text}"
            );
            assert_eq!(lane(key_type, b'b', binary), Some(expected), "{text}");
        }
    }
}
