//! What this back end puts in events, other than rows. A payload starts with a tag; logs and dumps
//! hold this form.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use txferry_core::event::{Event, Kind};
use txferry_core::{Error, ObjectId, ObjectPath, Result, Scope, SourceTxnId};
use txferry_pgschema::Change;

use crate::setup::{from_json, to_json};

/// The transaction of what txferry itself adds to the log, such as the values of sequences.
pub const OWN_TXN: SourceTxnId = SourceTxnId(0);

#[derive(Debug)]
pub enum Payload<'a> {
    /// One object's part in a DDL command. A command's events follow one another in one block.
    Change {
        starts_command: bool,
        change: Box<Change>,
    },
    /// Starts a table sync, with a command that holds every record of the source. Those in this
    /// scope that the target lacks are made.
    SyncSchema(Scope),
    /// A table is emptied, to be filled by the `SyncRows` up to the `SyncEnd`.
    SyncBegin,
    /// Whole rows in COPY's text format.
    SyncRows(&'a [u8]),
    SyncEnd,
    Sequence(SequenceValue),
    /// How the source lays out the rows that follow.
    Describe(Description),
    Unsupported(Unsupported),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceValue {
    pub last_value: i64,
    pub is_called: bool,
}

/// A table as `pgoutput` describes it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub path: ObjectPath,
    pub columns: Vec<String>,
    /// The columns that name an old row, unless it is sent whole.
    #[serde(default)]
    pub key: Vec<usize>,
    /// The OID and the modifier of each column's type. Older logs and dumps have none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub types: Vec<(u32, i32)>,
}

/// Something that the source did and txferry cannot carry.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unsupported {
    pub message: String,
    pub stops_load: bool,
    /// The objects that the trouble is confined to, if that is known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<ObjectId>,
    /// Set if the only trouble is that rows may come with these enums' former labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub relabeled: Vec<ObjectId>,
}

impl<'a> Payload<'a> {
    pub fn kind(&self) -> Kind {
        match self {
            Payload::Change { change, .. } if matches!(**change, Change::Drop { .. }) => Kind::Drop,
            Payload::Change { .. } => Kind::Alter,
            Payload::SyncBegin | Payload::Sequence(_) => Kind::Append,
            _ => Kind::Control,
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let tagged = |tag: u8, body: &[u8]| [&[tag], body].concat();
        Ok(match self {
            Payload::Change {
                starts_command,
                change,
            } => tagged(
                if *starts_command { b'C' } else { b'+' },
                to_json(change)?.as_bytes(),
            ),
            Payload::SyncSchema(scope) => tagged(b'A', to_json(scope)?.as_bytes()),
            Payload::SyncBegin => vec![b'B'],
            Payload::SyncRows(rows) => tagged(b'R', rows),
            Payload::SyncEnd => vec![b'E'],
            Payload::Sequence(value) => tagged(
                if value.is_called { b'S' } else { b's' },
                &value.last_value.to_be_bytes(),
            ),
            Payload::Describe(description) => tagged(b'D', to_json(description)?.as_bytes()),
            Payload::Unsupported(what) => tagged(b'U', to_json(what)?.as_bytes()),
        })
    }

    /// `None` for the kinds of event that have no such payload.
    pub fn of(event: &Event<'a>) -> Result<Option<Self>> {
        const WHAT: &str = "an event";
        if !matches!(
            event.kind,
            Kind::Alter | Kind::Drop | Kind::Append | Kind::Control
        ) {
            return Ok(None);
        }
        Ok(Some(match *event.payload {
            [tag @ (b'C' | b'+'), ref json @ ..] => Payload::Change {
                starts_command: tag == b'C',
                change: from_json(WHAT, json)?,
            },
            [b'A', ref json @ ..] => Payload::SyncSchema(from_json(WHAT, json)?),
            [b'B'] => Payload::SyncBegin,
            [b'R', ref rows @ ..] => Payload::SyncRows(rows),
            [b'E'] => Payload::SyncEnd,
            [tag @ (b'S' | b's'), a, b, c, d, e, f, g, h] => Payload::Sequence(SequenceValue {
                last_value: i64::from_be_bytes([a, b, c, d, e, f, g, h]),
                is_called: tag == b'S',
            }),
            [b'D', ref json @ ..] => Payload::Describe(from_json(WHAT, json)?),
            [b'U', ref json @ ..] => Payload::Unsupported(from_json(WHAT, json)?),
            _ => {
                return Err(Error::failed(
                    "an event is damaged, or was written by a newer txferry",
                ));
            }
        }))
    }
}

/// Whether an event is a further part of the command before it.
#[inline]
pub fn continues_command(event: &Event) -> bool {
    matches!(event.kind, Kind::Alter | Kind::Drop) && event.payload.first() == Some(&b'+')
}

/// Microseconds since 1970: the payload of each event that has a position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        Self(
            SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_micros() as i64),
        )
    }

    #[inline]
    pub fn of(event: &Event) -> Self {
        Self(
            event
                .payload
                .first_chunk()
                .map_or(0, |bytes| i64::from_be_bytes(*bytes)),
        )
    }

    pub fn seconds_ago(self) -> f64 {
        Time::now().seconds_since(self)
    }

    /// Zero if `earlier` is in fact later.
    pub fn seconds_since(self, earlier: Time) -> f64 {
        self.0.saturating_sub(earlier.0).max(0) as f64 / 1e6
    }
}
