//! Rows, as the payloads of `INSERT`, `UPDATE` and `DELETE` hold them.
//!
//! A row is a big-endian `u16` count and that many cells: `n` (null), `u` (unchanged and not sent),
//! or `t` (text) or `b` (binary) with a `u32` length and the bytes. A payload is `K` or `O` and the
//! old row (its key, or all of it), `N` and the new row, or both. This is what `pgoutput` sends, so
//! that no value is converted on its way.

use txferry_core::event::Kind;
use txferry_core::{Error, Result};

/// The form of a value: as the type's output function prints it, or as its send function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Binary,
}

/// One value, with its tag and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell<'a>(&'a [u8]);

impl<'a> Cell<'a> {
    const HEADER_BYTES: usize = 5;

    #[inline]
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let length = match **bytes {
            [b'n' | b'u', ..] => 1,
            [b't' | b'b', a, b, c, d, ..] => {
                Self::HEADER_BYTES + u32::from_be_bytes([a, b, c, d]) as usize
            }
            _ => return None,
        };
        bytes.split_off(..length).map(Cell)
    }

    /// `None` for a null, and for a value that was not sent.
    #[inline]
    pub fn value(self) -> Option<&'a [u8]> {
        self.0.get(Self::HEADER_BYTES..)
    }

    #[inline]
    pub fn is_binary(self) -> bool {
        self.0.first() == Some(&b'b')
    }

    #[inline]
    pub fn is_unchanged(self) -> bool {
        self.0 == b"u"
    }

    #[inline]
    pub(crate) fn bytes(self) -> &'a [u8] {
        self.0
    }
}

/// Cells that are known to be well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row<'a>(pub(crate) &'a [u8]);

impl<'a> Row<'a> {
    #[inline]
    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> {
        let mut rest = self.0;
        std::iter::from_fn(move || Cell::take(&mut rest))
    }

    pub fn byte_len(self) -> usize {
        self.0.len()
    }

    /// Makes `out` the payload that inserts this row.
    pub fn encode_insert(self, width: usize, out: &mut Vec<u8>) {
        start_payload(b'N', width, out);
        out.extend_from_slice(self.0);
    }

    /// Makes `out` the payload that deletes the row with these cells in the columns `key`, or
    /// without a key, in all.
    pub fn encode_delete(self, key: &[usize], width: usize, out: &mut Vec<u8>) {
        start_payload(if key.is_empty() { b'O' } else { b'K' }, width, out);
        let mut cells = self.cells();
        for column in 0..width {
            let is_sent = key.is_empty() || key.contains(&column);
            let cell = if is_sent { cells.next() } else { None };
            out.extend_from_slice(cell.map_or(b"n", Cell::bytes));
        }
    }
}

fn start_payload(tag: u8, width: usize, out: &mut Vec<u8>) {
    out.clear();
    out.push(tag);
    out.extend_from_slice(&(width as u16).to_be_bytes());
}

/// A decoded payload. An insert has no old row and a delete no new one; an update may lack the old
/// one, if the key stayed.
#[derive(Clone, Copy, Debug)]
pub struct RowChange<'a> {
    pub kind: Kind,
    pub old: Option<Row<'a>>,
    pub new: Option<Row<'a>>,
    /// The number of cells in each row.
    pub width: usize,
    /// `None` if there is no value to tell by.
    pub format: Option<Format>,
    /// Whether the new row has a value that was not sent.
    pub partial: bool,
}

impl<'a> RowChange<'a> {
    #[inline]
    pub fn decode(kind: Kind, payload: &'a [u8]) -> Result<Self> {
        Self::try_decode(kind, payload).ok_or_else(|| Error::failed("a row is malformed"))
    }

    /// The payload with other values, or `None` if `replacement` has none. That takes a cell's place
    /// and its value. An old row is always marked as whole, which no reader heeds.
    pub(crate) fn with_values<'v>(
        &self,
        replacement: impl Fn(usize, &[u8]) -> Option<&'v [u8]>,
    ) -> Option<Vec<u8>> {
        let other = |(place, cell): (usize, Cell)| replacement(place, cell.value()?);
        let rows = [(b'O', self.old), (b'N', self.new)];
        let rows = rows.into_iter().filter_map(|(tag, row)| Some((tag, row?)));
        rows.clone()
            .flat_map(|(_, row)| row.cells().enumerate())
            .find_map(other)?;
        let mut payload = Vec::new();
        for (tag, row) in rows {
            payload.push(tag);
            payload.extend((self.width as u16).to_be_bytes());
            for (place, cell) in row.cells().enumerate() {
                let Some(value) = other((place, cell)) else {
                    payload.extend(cell.0);
                    continue;
                };
                payload.push(cell.0[0]);
                payload.extend((value.len() as u32).to_be_bytes());
                payload.extend(value);
            }
        }
        Some(payload)
    }

    /// The payload of an update in which the long values that have stayed are not sent, or `None`
    /// if it has none. Only `REPLICA IDENTITY FULL` gives the old values to tell by.
    ///
    /// Short values cost little to write, and would part the updates into many kinds.
    #[inline]
    pub(crate) fn without_unchanged(&self, key: &[usize]) -> Option<Vec<u8>> {
        const LONG_BYTES: usize = 128;
        let (old, new) = self.old.zip(self.new).filter(|_| !key.is_empty())?;
        let has_stayed = |(place, (old, new)): (usize, (Cell, Cell))| {
            new.0.len() >= LONG_BYTES && old == new && !key.contains(&place)
        };
        let pairs = || old.cells().zip(new.cells()).enumerate();
        pairs().find(|pair| has_stayed(*pair))?;
        let mut payload = Vec::new();
        start_payload(b'O', self.width, &mut payload);
        payload.extend(old.0);
        payload.push(b'N');
        payload.extend((self.width as u16).to_be_bytes());
        for pair @ (_, (_, new)) in pairs() {
            payload.extend(if has_stayed(pair) { b"u" } else { new.0 });
        }
        Some(payload)
    }

    #[inline]
    fn try_decode(kind: Kind, mut payload: &'a [u8]) -> Option<Self> {
        let mut change = Self {
            kind,
            old: None,
            new: None,
            width: 0,
            format: None,
            partial: false,
        };
        if let [b'K' | b'O', rest @ ..] = payload {
            payload = rest;
            change.old = Some(change.take_row(&mut payload)?);
        }
        if let [b'N', rest @ ..] = payload {
            payload = rest;
            change.new = Some(change.take_row(&mut payload)?);
        }
        let whole = match kind {
            Kind::Insert => change.old.is_none() && change.new.is_some() && !change.partial,
            Kind::Update => change.new.is_some(),
            _ => kind == Kind::Delete && change.old.is_some() && change.new.is_none(),
        };
        (whole && payload.is_empty()).then_some(change)
    }

    #[inline]
    fn take_row(&mut self, bytes: &mut &'a [u8]) -> Option<Row<'a>> {
        let (width, cells) = bytes.split_first_chunk()?;
        let width = usize::from(u16::from_be_bytes(*width));
        if self.old.is_some() && width != self.width {
            return None;
        }
        self.width = width;
        *bytes = cells;
        for _ in 0..width {
            let format = match Cell::take(bytes)?.0[0] {
                b't' => Format::Text,
                b'b' => Format::Binary,
                tag => {
                    self.partial |= tag == b'u';
                    continue;
                }
            };
            if self.format.is_some_and(|other| other != format) {
                return None;
            }
            self.format = Some(format);
        }
        Some(Row(&cells[..cells.len() - bytes.len()]))
    }
}
