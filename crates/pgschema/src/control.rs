//! What the event triggers write into the notes table, which no ordinary user can write to.

use serde::{Deserialize, Serialize};
use txferry_core::{ObjectId, Result};

use crate::Record;
use crate::record::{Def, parse_versioned};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlEvent {
    /// All that one DDL command changed.
    Command(Vec<Change>),
    /// Until `RowsEnd`, transactional messages with the prefix `txferry` hold the table's rows in
    /// COPY's text format.
    RowsBegin {
        table: u32,
    },
    RowsEnd {
        table: u32,
    },
    /// Until `ScriptEnd`, rows are written by an extension's script. They are passed over, since
    /// their tables follow whole.
    ScriptBegin,
    ScriptEnd,
    Unsupported {
        message: String,
        stops_load: bool,
        /// If there are any, the trouble is confined to these objects. A `run` then reads them
        /// again rather than stopping.
        #[serde(default)]
        objects: Vec<ObjectId>,
        /// Set if the only trouble is that rows may come with these enums' former labels.
        #[serde(default)]
        relabeled: Vec<ObjectId>,
        /// Set if it concerns only this one of the database's replications.
        #[serde(default)]
        replication: Option<String>,
    },
}

impl ControlEvent {
    pub fn parse(body: &str) -> Result<ControlEvent> {
        #[derive(Deserialize)]
        struct Body {
            format: u32,
            note: ControlEvent,
        }
        parse_versioned(body, |body: &Body| body.format).map(|body| body.note)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "nearly every change is a Put")]
pub enum Change {
    Put {
        record: Record,
        /// All the table's rows follow the command.
        #[serde(default)]
        reloaded: bool,
    },
    Drop {
        id: ObjectId,
        /// The object's name as SQL, with the names that its argument types had when it was
        /// dropped.
        #[serde(default)]
        identity: String,
        /// An index's schema and name. REINDEX CONCURRENTLY changes its OID unseen.
        #[serde(default)]
        index: Option<(String, String)>,
    },
}

impl Change {
    /// The drop of a known object that a fresh reading of the source no longer has.
    pub fn drop_of(record: &Record) -> Change {
        Change::Drop {
            id: record.id,
            identity: String::new(),
            index: None,
        }
    }

    pub fn id(&self) -> ObjectId {
        match self {
            Change::Put { record, .. } => record.id,
            Change::Drop { id, .. } => *id,
        }
    }

    /// Whether the target must commit before any later transaction: a new enum label cannot be used
    /// until then.
    pub fn ends_batch(&self) -> bool {
        matches!(
            self,
            Change::Put {
                record: Record {
                    def: Def::Enum { grew: true, .. },
                    ..
                },
                ..
            }
        )
    }
}
