//! The final values of the sequences.

use txferry_core::{Error, Result};
use txferry_pgschema::Schema;
use txferry_pgwire::{Conn, encode};

use crate::server::sequences;

/// Sets each of the target's sequences to the source's value. Returns how many there are.
pub fn copy(source: &mut Conn, target: &mut Conn, schema: &Schema) -> Result<usize> {
    // A target with its own schema need not have the sequence.
    let set_value = if schema.settings().rows_only {
        "select pg_catalog.setval(pg_catalog.to_regclass($1), $2, $3)"
    } else {
        "select pg_catalog.setval($1::text::regclass, $2, $3)"
    };
    let values = sequences::read(source)?.unwrap_or_default();
    for id in schema.sequences() {
        let name = schema.sql_name(id).unwrap_or_default();
        let Some(value) = values.get(&id) else {
            let message = format!("cannot read the sequence {name} on the source");
            let help = "grant this role SELECT on it, and see that no schema change holds it";
            return Err(Error::failed(message).with_help(help));
        };
        let params: [&[u8]; 3] = [
            &encode(&name),
            &value.last_value.to_be_bytes(),
            &[u8::from(value.is_called)],
        ];
        target.queue_prepared(set_value, &params.map(Some))?;
    }
    Ok(target.finish()?.len())
}
