//! The options of `pgoutput`, in the forms that a walsender and SQL take.

use txferry_core::Position;
use txferry_pgwire::{format_lsn, ident, literal};

use crate::state::slot::Slot;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Values {
    Binary,
    Text,
}

/// Which transactions are sent before they have committed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Early {
    LargeAndPrepared,
    Prepared,
    /// Only a copy of the slot can do without the prepared ones.
    None,
}

pub struct Plugin(Vec<(&'static str, String)>);

impl Plugin {
    pub fn new(replication: &str, version: u32, values: Values, early: Early) -> Self {
        let has_two_phase = version >= 15;
        let protocol = if has_two_phase { "3" } else { "2" };
        let mut options = vec![
            ("proto_version", protocol.to_owned()),
            (
                "publication_names",
                ident(&format!("txferry_{replication}")),
            ),
            ("binary", (values == Values::Binary).to_string()),
            ("streaming", (early == Early::LargeAndPrepared).to_string()),
            ("messages", "true".to_owned()),
        ];
        if has_two_phase && early != Early::None {
            options.push(("two_phase", "on".to_owned()));
        }
        Self(options)
    }

    pub fn start_replication(&self, slot: &Slot, from: Position) -> String {
        let option = |(name, value): &(&str, String)| format!("{name} {}", literal(value));
        let options: Vec<_> = self.0.iter().map(option).collect();
        format!(
            "START_REPLICATION SLOT {} LOGICAL {} ({})",
            ident(&slot.name),
            format_lsn(from.0),
            options.join(", ")
        )
    }

    /// The query for a slot's messages up to `end`, which moves the slot there.
    pub fn get_changes(&self, slot: &Slot, end: Position) -> String {
        let option = |(name, value): &(&str, String)| format!(", '{name}', {}", literal(value));
        let options: String = self.0.iter().map(option).collect();
        format!(
            "select data from pg_logical_slot_get_binary_changes({}, '{}', null{options})",
            literal(&slot.name),
            format_lsn(end.0)
        )
    }
}
