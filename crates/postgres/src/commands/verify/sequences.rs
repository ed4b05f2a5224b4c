//! Sequences have no snapshot. One that moves is right if the target has a value that the source
//! has just passed.

use std::collections::BTreeMap;
use std::time::Duration;

use txferry_core::{Result, Stop};
use txferry_job::Difference;
use txferry_pgschema::Schema;
use txferry_pgwire::Conn;
use txferry_stream::payload::SequenceValue;

use crate::server::{sequences, session};

/// Ample for a following `run`, which reads them each second.
pub const DELAY: Duration = Duration::from_secs(5);

pub type Values = BTreeMap<String, SequenceValue>;

pub fn read(conn: &mut Conn, schema: &Schema) -> Result<Values> {
    let disturbed = || txferry_core::Error::transient("a schema change holds a sequence");
    let values = sequences::read(conn)?.ok_or_else(disturbed)?;
    Ok(schema
        .sequences()
        .filter_map(|id| Some((schema.path(id)?.to_string(), *values.get(&id)?)))
        .collect())
}

pub fn compare(
    first: &Values,
    source: (&mut Conn, &Schema),
    target: (&mut Conn, &Schema),
    patience: Duration,
    stop: &Stop,
) -> Result<Vec<Difference>> {
    let (mut unmatched, mut differences) = (first.clone(), Vec::new());
    session::wait_until(stop, patience, || {
        let (theirs, ours) = (read(target.0, target.1)?, read(source.0, source.1)?);
        differences.clear();
        unmatched.retain(|name, first| {
            let (Some(theirs), Some(last)) = (theirs.get(name), ours.get(name)) else {
                return false;
            };
            let passed =
                first.last_value.min(last.last_value)..=first.last_value.max(last.last_value);
            let differs = theirs != last && (first == last || !passed.contains(&theirs.last_value));
            if differs {
                let detail = format!(
                    "the sequence is at {} on the source, and {} on the target",
                    show(last),
                    show(theirs)
                );
                differences.push(Difference {
                    object: name.clone(),
                    detail,
                });
            }
            differs
        });
        Ok(unmatched.is_empty())
    })?;
    Ok(differences)
}

fn show(value: &SequenceValue) -> String {
    format!(
        "{}{}",
        value.last_value,
        if value.is_called {
            ""
        } else {
            " (not yet used)"
        }
    )
}
