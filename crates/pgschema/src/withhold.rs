//! Which of a command's changes a narrow scope has no use for.
//!
//! This sees one command, where [`select`](crate::select) sees the whole schema. Where it cannot
//! tell, it keeps the change.

use std::collections::BTreeSet;
use std::sync::Arc;

use txferry_core::{ObjectId, Scope};

use crate::record::Sent;
use crate::select::is_relation;
use crate::{Change, Record, Schema, Settings};

/// What a command shows of its tables.
#[derive(Default)]
pub struct Tables {
    pub in_scope: Vec<ObjectId>,
    /// Those that are out of scope only because of a table which they are partitions of.
    pub excluded_partitions: Vec<ObjectId>,
}

/// Keeps the changes of the objects that are in scope or `known`, and of all that those need.
pub fn withhold(changes: &mut Vec<Change>, scope: &Scope, known: &BTreeSet<ObjectId>) -> Tables {
    let mut sent = Schema::empty(Arc::new(Settings {
        scope: scope.clone(),
        ..Settings::default()
    }));
    for change in changes.iter() {
        if let Change::Put { record, .. } = change {
            sent.insert(record.clone());
        }
    }
    let kept = needed(&sent, known);
    // An index is dropped by name, since it can have got a new OID unseen.
    let drops_only_others = changes.iter().any(is_drop_of_relation)
        && !changes.iter().any(|change| known.contains(&change.id()));
    changes.retain(|change| match change {
        Change::Put { record, .. } => kept.contains(&record.id),
        Change::Drop { id, index, .. } => {
            known.contains(id) || (index.is_some() && !drops_only_others)
        }
    });

    let mut tables = Tables::default();
    for table in sent.records().filter(|record| record.table().is_some()) {
        let path = sent.path(table.id).unwrap_or_default();
        if is_unplaced(&sent, table) {
            continue;
        } else if sent.in_scope(table) {
            tables.in_scope.push(table.id);
        } else if scope.contains(&path) {
            tables.excluded_partitions.push(table.id);
        }
    }
    tables
}

fn is_drop_of_relation(change: &Change) -> bool {
    matches!(change, Change::Drop { id, index: None, .. } if id.0 <= u64::from(u32::MAX))
}

/// Whether the command leaves the object's schema unnamed, as COMMENT does.
fn is_unplaced(sent: &Schema, record: &Record) -> bool {
    record.schema.is_some() && sent.schema_name(record).is_none()
}

fn needed(sent: &Schema, known: &BTreeSet<ObjectId>) -> BTreeSet<ObjectId> {
    let is_wanted = |record: &&Record| {
        if known.contains(&record.id) || record.whole().is_some_and(|id| known.contains(&id)) {
            true
        } else if is_unplaced(sent, record) {
            record.sent != Sent::Commented || record.is_member()
        } else {
            record.parent.is_none() && sent.in_scope(record)
        }
    };
    let mut waiting: Vec<&Record> = sent.records().filter(is_wanted).collect();
    let mut kept: BTreeSet<ObjectId> = waiting.iter().map(|record| record.id).collect();
    while let Some(record) = waiting.pop() {
        // Only a table brings another relation with it. A view or a foreign key is left out.
        let is_view_or_key = record.foreign_key().is_some()
            || record.hook().is_some()
            || matches!(record.relkind(), Some('v' | 'm'));
        let needs = record.references().filter_map(|id| sent.get(id));
        let needs = needs.filter(|need| !(is_view_or_key && is_relation(need)));
        let parts = sent
            .referrers(record.id)
            .filter(|other| other.whole() == Some(record.id));
        waiting.extend(needs.chain(parts).filter(|other| kept.insert(other.id)));
    }
    kept
}
