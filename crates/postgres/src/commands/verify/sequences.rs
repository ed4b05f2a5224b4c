//! Compares the sequences.
//!
//! No snapshot holds a sequence still. So one that is in use counts as equal if the target has a
//! value that the source has passed during the comparison.

use std::collections::BTreeMap;
use std::time::Duration;

use txferry_core::{Error, Result, Stop};
use txferry_job::Difference;
use txferry_pgschema::Schema;
use txferry_pgwire::Conn;
use txferry_stream::payload::SequenceValue;

use crate::server::both_ends::BothEnds;
use crate::server::{sequences, session};

/// How long the target's values get to catch up. A `run` that follows reads them each second.
pub const CATCH_UP_TIME: Duration = Duration::from_secs(5);

pub type ValuesByName = BTreeMap<String, SequenceValue>;

/// The present values of the schema's sequences.
pub fn read(conn: &mut Conn, schema: &Schema) -> Result<ValuesByName> {
    let Some(by_id) = sequences::read(conn)? else {
        return Err(Error::transient("a schema change holds a sequence"));
    };
    let mut by_name = ValuesByName::new();
    for id in schema.sequences() {
        if let (Some(path), Some(value)) = (schema.path(id), by_id.get(&id)) {
            by_name.insert(path.to_string(), *value);
        }
    }
    Ok(by_name)
}

/// Reads both ends until each sequence has matched once, or `patience` has passed. Returns those
/// that never did. `first_values` are the source's when the comparison began.
pub fn compare(
    first_values: ValuesByName,
    conns: &mut BothEnds<Conn>,
    schemas: &BothEnds<Schema>,
    patience: Duration,
    stop: &Stop,
) -> Result<Vec<Difference>> {
    let mut unmatched = first_values;
    let mut present = BothEnds::<ValuesByName>::default();
    session::wait_until(stop, patience, || {
        // The target is read first, so that it cannot be ahead of the source.
        present.target = read(&mut conns.target, &schemas.target)?;
        present.source = read(&mut conns.source, &schemas.source)?;
        unmatched.retain(|name, first| difference(name, first, &present).is_some());
        Ok(unmatched.is_empty())
    })?;
    Ok(unmatched
        .iter()
        .filter_map(|(name, first)| difference(name, first, &present))
        .collect())
}

/// A sequence that an end lacks is a difference of the schemas, and is not named again here.
fn difference(
    name: &str,
    first: &SequenceValue,
    present: &BothEnds<ValuesByName>,
) -> Option<Difference> {
    let source = present.source.get(name)?;
    let target = present.target.get(name)?;
    let source_has_moved = source != first;
    let lowest = first.last_value.min(source.last_value);
    let highest = first.last_value.max(source.last_value);
    let source_has_passed = source_has_moved && (lowest..=highest).contains(&target.last_value);
    if target == source || source_has_passed {
        return None;
    }
    Some(Difference {
        object: name.to_owned(),
        detail: format!(
            "the sequence is at {} on the source, and {} on the target",
            show(source),
            show(target)
        ),
    })
}

fn show(value: &SequenceValue) -> String {
    if value.is_called {
        value.last_value.to_string()
    } else {
        format!("{} (not yet used)", value.last_value)
    }
}
