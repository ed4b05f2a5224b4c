//! The values of sequences. Logical decoding does not send them, so they have to be read.

use std::collections::BTreeMap;

use txferry_core::{ErrorKind, ObjectId, Result};
use txferry_pgwire::{Conn, Row};
use txferry_stream::payload::SequenceValue;

use crate::server::cutover_marker;

pub type Values = BTreeMap<ObjectId, SequenceValue>;

const SEQUENCES_PER_STATEMENT: usize = 100;

/// Each sequence that this role may read, unless a schema change has its lock or waits for it.
const READABLE_SEQUENCES: &str = "
    select c.oid, c.oid::regclass
    from pg_sequence s join pg_class c on c.oid = s.seqrelid
    where c.relpersistence <> 't'
      and c.relnamespace::regnamespace::text <> 'txferry'
      and has_table_privilege(c.oid, 'select')
      and has_schema_privilege(c.relnamespace, 'usage')
      and c.oid not in (
        select relation from pg_locks
        where mode = 'AccessExclusiveLock' and relation is not null
          and database = (select oid from pg_database where datname = current_database()))";

/// The source's values that a replication should carry, or `None` as for [`read`].
///
/// There are none after a cutover. The application then draws on the target's sequences, and the
/// source's values would set them back.
pub fn read_for(conn: &mut Conn, replication: &str) -> Result<Option<Values>> {
    if cutover_marker::is_set(conn, replication)? {
        return Ok(Some(Values::new()));
    }
    read(conn)
}

/// The values of all readable sequences, or `None` if a schema change got in the way.
pub fn read(conn: &mut Conn) -> Result<Option<Values>> {
    let mut values = Values::new();
    let sequences = conn.query(READABLE_SEQUENCES, &[])?;
    for chunk in sequences.chunks(SEQUENCES_PER_STATEMENT) {
        let rows = match conn.simple(&query_for_values(chunk)?) {
            Ok(rows) => rows,
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::debug!("sequences were not read: {error}");
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        for row in rows {
            let value = SequenceValue {
                last_value: row.parse(1)?,
                is_called: row.bool(2)?,
            };
            values.insert(ObjectId(row.parse(0)?), value);
        }
    }
    Ok(Some(values))
}

/// The query's lock timeout is far below `deadlock_timeout`, so in a deadlock it is never the
/// application that has to give way.
fn query_for_values(sequences: &[Row]) -> Result<String> {
    let mut selects = Vec::new();
    for sequence in sequences {
        let name = sequence.text(1)?;
        selects.push(format!(
            "select tableoid, last_value, is_called from {name}"
        ));
    }
    Ok(format!(
        "select set_config('lock_timeout', '20ms', true); {}",
        selects.join(" union all ")
    ))
}
