//! Gives an enum's present label to a row that was written before its label was renamed.

use std::collections::HashMap;

use txferry_pgschema::Schema;
use txferry_pgwire::encode;

use crate::row::RowChange;
use crate::shape::Shape;

/// For one table: the present label, by a cell's place and its former label.
pub(super) struct Relabeler(HashMap<usize, HashMap<Vec<u8>, Vec<u8>>>);

impl Relabeler {
    /// `None` for nearly every table.
    pub fn of(shape: &Shape, schema: &Schema) -> Option<Self> {
        let mut by_cell: HashMap<_, HashMap<_, _>> = HashMap::new();
        for (cell, column) in shape.columns.iter().enumerate() {
            let (type_oid, _) = shape.record.column_type(column.attnum).unwrap_or_default();
            for (former, present) in schema.renamed_labels(type_oid) {
                let [former, present] = [former, present].map(|label| encode(label).into_owned());
                by_cell.entry(cell).or_default().insert(former, present);
            }
        }
        (!by_cell.is_empty()).then_some(Self(by_cell))
    }

    /// The change's payload with present labels, if it has a former one. An enum's binary form is its
    /// text.
    pub fn payload(&self, change: &RowChange) -> Option<Vec<u8>> {
        change.with_values(|cell, value| Some(&self.0.get(&cell)?.get(value)?[..]))
    }
}
