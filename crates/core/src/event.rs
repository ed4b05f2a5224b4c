//! Events, and the bytes that they are stored as.
//!
//! An event is its kind (one byte), five LEB128 numbers (transaction, subtransaction, object,
//! position, payload length) and the payload, which only its back end understands. Logs and dumps
//! hold this form, so a kind's number never changes.

// Programs that were written against the first release import it from here.
pub use crate::frame::Frame;
use crate::{Error, ObjectId, Position, Result, SourceTxnId};

/// What an event is. The number is the byte that is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    /// Voids the earlier events of the same transaction, which the source is sending again.
    OpenTxn = 1,
    PrepareTxn = 2,
    CommitTxn = 3,
    AbortTxn = 4,
    /// A savepoint was rolled back. This voids the transaction's events from the first one of
    /// `subtxn` onwards.
    AbortSubtxn = 5,
    Create = 6,
    Alter = 7,
    Drop = 8,
    Truncate = 9,
    Insert = 10,
    Update = 11,
    Delete = 12,
    /// A change to an object that is copied whole.
    Append = 13,
    /// A control event, which a back end's capture sends to its own loader. It changes nothing by
    /// itself.
    Control = 14,
    /// The source has nothing more up to `position`.
    Progress = 15,
    /// The source starts again at `position`, and will send anew each transaction that is open and
    /// not prepared.
    Resume = 16,
}

impl Kind {
    const ALL: [Kind; 16] = [
        Kind::OpenTxn,
        Kind::PrepareTxn,
        Kind::CommitTxn,
        Kind::AbortTxn,
        Kind::AbortSubtxn,
        Kind::Create,
        Kind::Alter,
        Kind::Drop,
        Kind::Truncate,
        Kind::Insert,
        Kind::Update,
        Kind::Delete,
        Kind::Append,
        Kind::Control,
        Kind::Progress,
        Kind::Resume,
    ];

    /// The `type` that `txferry events` prints.
    pub fn name(self) -> &'static str {
        match self {
            Kind::OpenTxn => "OPEN_TXN",
            Kind::PrepareTxn => "PREPARE_TXN",
            Kind::CommitTxn => "COMMIT_TXN",
            Kind::AbortTxn => "ABORT_TXN",
            Kind::AbortSubtxn => "ABORT_SUBTXN",
            Kind::Create => "CREATE",
            Kind::Alter => "ALTER",
            Kind::Drop => "DROP",
            Kind::Truncate => "TRUNCATE",
            Kind::Insert => "INSERT",
            Kind::Update => "UPDATE",
            Kind::Delete => "DELETE",
            Kind::Append => "APPEND",
            Kind::Control => "NOTE",
            Kind::Progress => "PROGRESS",
            Kind::Resume => "RESUME",
        }
    }

    pub fn is_row(self) -> bool {
        matches!(self, Kind::Insert | Kind::Update | Kind::Delete)
    }
}

/// One thing that happened on the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event<'a> {
    pub kind: Kind,
    pub txn: SourceTxnId,
    pub subtxn: SourceTxnId,
    pub object: ObjectId,
    /// Where the source can resume once this event is safe; 0 on an event that is no such place.
    pub position: Position,
    pub payload: &'a [u8],
}

impl<'a> Event<'a> {
    /// An event with nothing else set.
    pub fn new(kind: Kind, txn: SourceTxnId) -> Self {
        Self {
            kind,
            txn,
            subtxn: SourceTxnId(0),
            object: ObjectId(0),
            position: Position(0),
            payload: &[],
        }
    }

    /// Takes one event off the front of `bytes`.
    #[inline]
    pub fn decode(bytes: &mut &'a [u8]) -> Result<Self> {
        Self::try_decode(bytes)
            .ok_or_else(|| Error::failed("an event is damaged, or was written by a newer txferry"))
    }

    #[inline]
    fn try_decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let kind_number = usize::from(*bytes.split_off_first()?);
        let kind = *Kind::ALL.get(kind_number.checked_sub(1)?)?;
        let txn = SourceTxnId(take_number(bytes)?);
        let subtxn = SourceTxnId(take_number(bytes)?);
        let object = ObjectId(take_number(bytes)?);
        let position = Position(take_number(bytes)?);
        let length = usize::try_from(take_number(bytes)?).ok()?;
        Some(Self {
            kind,
            txn,
            subtxn,
            object,
            position,
            payload: bytes.split_off(..length)?,
        })
    }
}

/// Events on their way into a log, which stores a block whole or not at all.
#[derive(Clone, Debug, Default)]
pub struct Block {
    bytes: Vec<u8>,
    count: u32,
    position: Position,
}

impl Block {
    #[inline]
    pub fn push(&mut self, event: Event<'_>) {
        self.bytes.push(event.kind as u8);
        for number in [
            event.txn.0,
            event.subtxn.0,
            event.object.0,
            event.position.0,
            event.payload.len() as u64,
        ] {
            put_number(&mut self.bytes, number);
        }
        self.bytes.extend_from_slice(event.payload);
        self.count += 1;
        self.position = self.position.max(event.position);
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The highest position of any event here.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Empties the block, and gives back the room that one very large event took.
    pub fn clear(&mut self) {
        const KEPT_BYTES: usize = 4 << 20;
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.count = 0;
        self.position = Position(0);
    }
}

/// The events in a block's bytes. Nothing follows an error, because the bytes after a damaged
/// event cannot be interpreted.
pub fn events(mut bytes: &[u8]) -> impl Iterator<Item = Result<Event<'_>>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let event = Event::decode(&mut bytes);
        if event.is_err() {
            bytes = &[];
        }
        Some(event)
    })
}

/// Appends a number in LEB128.
#[inline]
fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Takes a number in LEB128 off the front of `bytes`.
#[inline]
fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    let mut shift = 0;
    while shift < u64::BITS {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn an_event_reads_back(kind in 0..Kind::ALL.len(), numbers: [u64; 4], payload: Vec<u8>) {
            let event = Event {
                kind: Kind::ALL[kind],
                txn: SourceTxnId(numbers[0]),
                subtxn: SourceTxnId(numbers[1]),
                object: ObjectId(numbers[2]),
                position: Position(numbers[3]),
                payload: &payload,
            };
            let mut block = Block::default();
            block.push(event);
            prop_assert_eq!(events(block.bytes()).collect::<Result<Vec<_>>>().unwrap(), [event]);
            let cut = &block.bytes()[..block.bytes().len() - 1];
            prop_assert!(events(cut).last().unwrap().is_err());
        }
    }
}
