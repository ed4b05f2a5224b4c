//! The former labels of enums.
//!
//! A transaction can write a row, and commit after another has renamed the row's label. That row
//! arrives with the former label, and gets the present one. If the former label is in use again by
//! then, nothing tells the two apart, and the tables must be read again.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

use crate::record::Def;
use crate::{Record, Schema};

const PG_TYPE: u64 = 1247;
const FORMER_LABELS_KEPT: usize = 100;

impl Record {
    fn labels(&self) -> &[(u32, String)] {
        match &self.def {
            Def::Enum { labels, .. } => labels,
            _ => &[],
        }
    }

    /// Takes over what `older` remembers, and remembers the labels that have been renamed since.
    pub(crate) fn follow_labels(&mut self, older: &Record) {
        let mut former = older.labels().to_vec();
        former.extend_from_slice(&older.former_labels);
        former.retain(|label| !self.labels().contains(label));
        former.truncate(FORMER_LABELS_KEPT);
        self.former_labels = former;
        self.contested |= older.contested;
    }

    pub(crate) fn renames_a_label_of(&self, older: &Record) -> bool {
        older
            .labels()
            .iter()
            .any(|label| !self.labels().contains(label))
    }

    /// The names that have stood for more than one label.
    fn reused_labels(&self) -> BTreeSet<String> {
        let mut owners = BTreeMap::new();
        let all = self.labels().iter().chain(&self.former_labels);
        let reused = all.filter(|(oid, name)| *owners.entry(name).or_insert(oid) != oid);
        reused.map(|(_, name)| name.clone()).collect()
    }
}

impl Schema {
    /// For a type's OID: each former label that means one thing, with the present one.
    pub fn renamed_labels(&self, type_oid: u32) -> Vec<(&str, &str)> {
        let record = self.get(ObjectId(PG_TYPE << 32 | u64::from(type_oid)));
        let Some(record) = record.filter(|record| !record.former_labels.is_empty()) else {
            return Vec::new();
        };
        let reused = record.reused_labels();
        let renamed = record.former_labels.iter().filter_map(|(oid, former)| {
            let (_, present) = record.labels().iter().find(|label| label.0 == *oid)?;
            (!reused.contains(former)).then_some((former.as_str(), present.as_str()))
        });
        renamed.collect()
    }

    /// Notes that rows with an enum's former labels may be yet to come.
    pub fn contest(&mut self, id: ObjectId) {
        if let Some(record) = self.get(id) {
            self.insert(Record {
                contested: true,
                ..record.clone()
            });
        }
    }

    /// If rows with an ambiguous label of this enum may be yet to come, returns the tables to read
    /// again. That waits for the transactions in question, and so ends the doubt.
    pub fn take_ambiguous(&mut self, id: ObjectId) -> Option<Vec<ObjectId>> {
        let mut record = self.get(id).filter(|record| record.contested)?.clone();
        let reused = Some(record.reused_labels()).filter(|reused| !reused.is_empty())?;
        record
            .former_labels
            .retain(|(_, name)| !reused.contains(name));
        record.contested = false;
        self.insert(record);
        let holds_it = |table: &ObjectId| self.types_within(*table).iter().any(|it| it.id == id);
        Some(self.tables().filter(holds_it).collect())
    }
}
