//! The final values of the sequences.

use txferry_core::{Error, Result};
use txferry_pgschema::Schema;
use txferry_pgwire::{Conn, encode};
use txferry_stream::batch::SEQUENCES_AT_ONCE;

use crate::server::sequences;

/// Sets each of the target's sequences to the source's value. Returns how many there are.
///
/// A transaction keeps a lock on each sequence that it sets. So if there are many, the target's open
/// transaction is committed between the pieces, and another is left open.
pub fn copy(source: &mut Conn, target: &mut Conn, schema: &Schema) -> Result<usize> {
    // A target with its own schema need not have the sequence.
    let set_value = if schema.settings().rows_only {
        "select pg_catalog.setval(pg_catalog.to_regclass($1), $2, $3)"
    } else {
        "select pg_catalog.setval($1::text::regclass, $2, $3)"
    };
    let values = sequences::read(source)?.unwrap_or_default();
    let mut due = Vec::new();
    for id in schema.sequences() {
        let name = schema.sql_name(id).unwrap_or_default();
        let Some(value) = values.get(&id) else {
            let message = format!("cannot read the sequence {name} on the source");
            let help = "grant this role SELECT on it, and see that no schema change holds it";
            return Err(Error::failed(message).with_help(help));
        };
        due.push((name, value));
    }
    for (at, (name, value)) in due.iter().enumerate() {
        if at > 0 && (at as u64).is_multiple_of(SEQUENCES_AT_ONCE) {
            target.finish()?;
            target.execute("commit and chain")?;
        }
        let params: [&[u8]; 3] = [
            &encode(name),
            &value.last_value.to_be_bytes(),
            &[u8::from(value.is_called)],
        ];
        target.queue_prepared(set_value, &params.map(Some))?;
    }
    target.finish()?;
    Ok(due.len())
}
