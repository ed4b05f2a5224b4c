//! The nullifier for rows: the net change of each row of one table.
//!
//! An entry follows a row through the batch, from the key that it has on the target (none, if it is
//! new) to its last values (none, if it is deleted). So a value that was never sent is still found
//! after a change of key. A table without a key is a multiset, in which a row's key is the whole
//! row and twins are alike.
//!
//! Rows and keys lie in one arena, and entries are only hashed once something has to be looked up.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use txferry_core::event::Kind;
use txferry_core::nullify::Rule;
use txferry_core::{Error, EventId, Result};

use crate::row::{Row, RowChange};

/// What is left to do to one row. Deletes go first, then updates, then inserts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetChange<'a> {
    /// The cells of the key that the row has on the target. `None` for an insert.
    pub key: Option<Row<'a>>,
    /// `None` for a delete. Only an update of a keyed row may have unchanged cells.
    pub row: Option<Row<'a>>,
    pub key_changed: bool,
}

#[derive(Default)]
pub struct NetRows {
    /// The key's columns, in rising order. Empty for a multiset.
    key: Vec<usize>,
    arena: Vec<u8>,
    entries: Vec<Entry>,
    /// For each key, the newest entry that has it.
    index: HashTable<u32>,
    /// How many entries have been given to the index.
    indexed: usize,
    /// How many entries stand for a row that the target has.
    existing: usize,
    scratch: Vec<u8>,
}

/// Some bytes of the arena.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Slot {
    start: u32,
    len: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    /// The key that the row has on the target. `None` if the row is new.
    origin: Option<Slot>,
    /// `None` if the row is deleted.
    row: Option<Slot>,
    /// The present key, once indexed.
    key: Slot,
    /// The entry that had the same key before: a twin, or a deleted row.
    hidden: Option<u32>,
    /// The event that survives for this entry.
    event: EventId,
}

impl NetRows {
    pub fn new(key: Vec<usize>) -> Self {
        Self {
            key,
            ..Self::default()
        }
    }

    /// The memory in use. The caller takes the changes and clears them long before this reaches 2
    /// GiB.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.arena.len() + self.entries.len() * size_of::<Entry>()
    }

    /// How many of the target's rows are updated or deleted.
    pub fn existing_rows(&self) -> usize {
        self.existing
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn clear(&mut self) {
        const KEPT_BYTES: usize = 4096;
        if self.bytes() > KEPT_BYTES {
            *self = Self::new(std::mem::take(&mut self.key));
        }
        self.clear_for_more();
    }

    /// Keeps the memory, which is slow to get anew, for about as many changes again.
    pub fn clear_for_more(&mut self) {
        self.arena.clear();
        self.entries.clear();
        self.index.clear();
        self.indexed = 0;
        self.existing = 0;
    }

    /// Adds the next change. `removed` hears of each event that it makes pointless: the rule, the
    /// event, its cause.
    #[inline]
    pub fn add(
        &mut self,
        id: EventId,
        change: &RowChange,
        removed: impl FnMut(Rule, EventId, EventId),
    ) -> Result<()> {
        match (change.kind, change.old, change.new) {
            (Kind::Insert, _, Some(new)) => self.insert(id, new, removed),
            (Kind::Update, None, _) if self.key.is_empty() => {
                return Err(Error::failed(
                    "an update names neither a key nor the old row",
                ));
            }
            (Kind::Update, old, Some(new)) => self.update(id, old, new, change.partial, removed),
            (Kind::Delete, Some(old), _) => self.delete(id, old, removed),
            _ => return Err(Error::failed("a row is malformed")),
        }
        Ok(())
    }

    /// The values that are held for the row with this one's key, unless that is deleted.
    #[inline]
    pub(super) fn held(&mut self, row: Row) -> Option<Row<'_>> {
        let at = self.find(row)?;
        Some(Row(slice(&self.arena, self.entries[at].row?)))
    }

    pub fn changes(&self) -> impl Iterator<Item = NetChange<'_>> {
        let live = self
            .entries
            .iter()
            .filter(|entry| entry.origin.is_some() || entry.row.is_some());
        live.map(|entry| NetChange {
            key: entry.origin.map(|slot| Row(slice(&self.arena, slot))),
            row: entry.row.map(|slot| Row(slice(&self.arena, slot))),
            key_changed: entry
                .origin
                .is_some_and(|origin| slice(&self.arena, origin) != slice(&self.arena, entry.key)),
        })
    }

    #[inline]
    fn insert(&mut self, id: EventId, new: Row, mut removed: impl FnMut(Rule, EventId, EventId)) {
        let row = Some(store(&mut self.arena, new.0));
        if self.existing > 0
            && !self.key.is_empty()
            && let Some(at) = self.find(new)
            && self.entries[at].row.is_none()
        {
            let entry = &mut self.entries[at];
            removed(Rule::DeleteInsert, entry.event, id);
            entry.row = row;
            entry.event = id;
            return;
        }
        self.entries.push(Entry {
            origin: None,
            row,
            key: Slot::default(),
            hidden: None,
            event: id,
        });
    }

    fn update(
        &mut self,
        id: EventId,
        old: Option<Row>,
        new: Row,
        partial: bool,
        mut removed: impl FnMut(Rule, EventId, EventId),
    ) {
        let at = self.entry_for(id, old.unwrap_or(new));
        let entry = self.entries[at];
        match (entry.row, entry.origin) {
            (None, _) => {}
            (Some(_), None) => removed(Rule::InsertUpdate, id, entry.event),
            (Some(_), Some(_)) => {
                removed(Rule::UpdateUpdate, entry.event, id);
                self.entries[at].event = id;
            }
        }
        // A value that was not sent is taken from the row's last version. The old row of a keyless
        // table is whole.
        let known = match entry.row {
            Some(slot) => Some(Row(slice(&self.arena, slot))),
            None if self.key.is_empty() => old,
            None => None,
        };
        let bytes = match known {
            Some(known) if partial => {
                self.scratch.clear();
                for cell in filled(new, known) {
                    self.scratch.extend_from_slice(cell);
                }
                &self.scratch
            }
            _ => new.0,
        };
        // The new values take the place of the old ones, if they fit there.
        self.entries[at].row = Some(match entry.row {
            Some(Slot { start, len }) if bytes.len() <= len as usize => {
                self.arena[start as usize..][..bytes.len()].copy_from_slice(bytes);
                Slot {
                    start,
                    len: bytes.len() as u32,
                }
            }
            _ => store(&mut self.arena, bytes),
        });
        if let Some(old) = old {
            put_key(&self.key, filled(new, old), &mut self.scratch);
            if self.scratch != slice(&self.arena, entry.key) {
                self.unlink(at);
                self.link(at);
            }
        }
    }

    fn delete(&mut self, id: EventId, old: Row, mut removed: impl FnMut(Rule, EventId, EventId)) {
        let at = self.entry_for(id, old);
        let entry = self.entries[at];
        match (entry.row, entry.origin) {
            (None, _) => {}
            (Some(_), None) => {
                removed(Rule::InsertDelete, entry.event, id);
                removed(Rule::InsertDelete, id, entry.event);
            }
            (Some(_), Some(_)) => removed(Rule::UpdateDelete, entry.event, id),
        }
        self.entries[at].row = None;
        self.entries[at].event = id;
        // A row deleted under its own key stays indexed, for an insert to revive.
        if self.key.is_empty() || entry.origin != Some(entry.key) {
            self.unlink(at);
        }
    }

    /// The live entry of the row with this key, or a new one, still without values, for the
    /// target's row.
    fn entry_for(&mut self, id: EventId, row: Row) -> usize {
        if let Some(at) = self.find(row).filter(|at| self.entries[*at].row.is_some()) {
            return at;
        }
        let at = self.entries.len();
        self.entries.push(Entry {
            origin: None,
            row: None,
            key: Slot::default(),
            hidden: None,
            event: id,
        });
        self.link(at);
        self.entries[at].origin = Some(self.entries[at].key);
        self.indexed += 1;
        self.existing += 1;
        at
    }

    /// Makes the rows that were inserted since the last lookup ready for one.
    #[inline]
    pub(super) fn index_all(&mut self) {
        while let Some(entry) = self.entries.get(self.indexed) {
            let inserted = Row(slice(&self.arena, entry.row.unwrap_or_default()));
            put_key(
                &self.key,
                inserted.cells().map(|cell| cell.bytes()),
                &mut self.scratch,
            );
            self.link(self.indexed);
            self.indexed += 1;
        }
    }

    /// The newest entry with this row's key, which is left in `scratch`.
    fn find(&mut self, row: Row) -> Option<usize> {
        self.index_all();
        put_key(
            &self.key,
            row.cells().map(|cell| cell.bytes()),
            &mut self.scratch,
        );
        let same = |at: &u32| slice(&self.arena, self.entries[*at as usize].key) == self.scratch;
        self.index
            .find(hash(&self.scratch), same)
            .map(|at| *at as usize)
    }

    /// Gives an entry the key in `scratch`.
    fn link(&mut self, at: usize) {
        self.entries[at].key = store(&mut self.arena, &self.scratch);
        let key_of = |at: &u32| slice(&self.arena, self.entries[*at as usize].key);
        let place = self.index.entry(
            hash(&self.scratch),
            |at| key_of(at) == self.scratch,
            |at| hash(key_of(at)),
        );
        let newest = place.or_insert(at as u32).into_mut();
        let previous = *newest;
        *newest = at as u32;
        self.entries[at].hidden = (previous != at as u32).then_some(previous);
    }

    /// Takes an entry out of the index, which uncovers the one that it hid.
    fn unlink(&mut self, at: usize) {
        let entry = &self.entries[at];
        let key_hash = hash(slice(&self.arena, entry.key));
        let Ok(mut place) = self
            .index
            .find_entry(key_hash, |newest| *newest == at as u32)
        else {
            return;
        };
        match entry.hidden {
            Some(hidden) => *place.get_mut() = hidden,
            None => {
                place.remove();
            }
        }
    }
}

/// The cells of `new`, with those of `known` where it has none.
fn filled<'a>(new: Row<'a>, known: Row<'a>) -> impl Iterator<Item = &'a [u8]> {
    new.cells().zip(known.cells()).map(|(new, known)| {
        if new.is_unchanged() {
            known.bytes()
        } else {
            new.bytes()
        }
    })
}

/// Makes `out` the cells of the key, or without one, all cells.
#[inline]
fn put_key<'a>(key: &[usize], mut cells: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    out.clear();
    if key.is_empty() {
        for cell in cells {
            out.extend_from_slice(cell);
        }
        return;
    }
    let mut next = 0;
    for column in key {
        out.extend_from_slice(cells.nth(column - next).unwrap_or_default());
        next = column + 1;
    }
}

#[inline]
fn hash(key: &[u8]) -> u64 {
    FixedState::default().hash_one(key)
}

#[inline]
fn slice(arena: &[u8], slot: Slot) -> &[u8] {
    &arena[slot.start as usize..][..slot.len as usize]
}

#[inline]
fn store(arena: &mut Vec<u8>, bytes: &[u8]) -> Slot {
    let slot = Slot {
        start: arena.len() as u32,
        len: bytes.len() as u32,
    };
    arena.extend_from_slice(bytes);
    slot
}
