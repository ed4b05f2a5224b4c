//! Sequences' values, which are not in the stream and have to be read.

use std::collections::BTreeMap;

use txferry_core::{ErrorKind, ObjectId, Result};
use txferry_pgwire::Conn;
use txferry_stream::payload::SequenceValue;

pub type Values = BTreeMap<ObjectId, SequenceValue>;

/// Each sequence that may be read, unless a schema change holds it, or waits to.
const LIST: &str = "
    select c.oid, c.oid::regclass from pg_sequence s join pg_class c on c.oid = s.seqrelid
    where c.relpersistence <> 't' and c.relnamespace::regnamespace::text <> 'txferry'
      and has_table_privilege(c.oid, 'select') and has_schema_privilege(c.relnamespace, 'usage')
      and c.oid not in (select relation from pg_locks where mode = 'AccessExclusiveLock' and relation is not null
                        and database = (select oid from pg_database where datname = current_database()))";

/// After a cutover the application draws on the target's sequences, and the source's values would
/// set them back.
pub fn read_for(conn: &mut Conn, replication: &str) -> Result<Option<Values>> {
    if crate::state::fence::WriteFence::of(replication).is_done(conn)? {
        Ok(Some(Values::new()))
    } else {
        read(conn)
    }
}

/// Returns `None` if a schema change got in the way.
///
/// The lock timeout is far below `deadlock_timeout`, so it is never the application that has to
/// give way.
pub fn read(conn: &mut Conn) -> Result<Option<Values>> {
    const PER_STATEMENT: usize = 100;
    let mut values = Values::new();
    for sequences in conn.query(LIST, &[])?.chunks(PER_STATEMENT) {
        let select = |row: &txferry_pgwire::Row| {
            Ok(format!(
                "select tableoid, last_value, is_called from {}",
                row.text(1)?
            ))
        };
        let selects = sequences
            .iter()
            .map(select)
            .collect::<Result<Vec<_>>>()?
            .join(" union all ");
        let rows = match conn.simple(&format!(
            "select set_config('lock_timeout', '20ms', true); {selects}"
        )) {
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::debug!("sequences were not read: {error}");
                return Ok(None);
            }
            rows => rows?,
        };
        for row in rows {
            values.insert(
                ObjectId(row.parse(0)?),
                SequenceValue {
                    last_value: row.parse(1)?,
                    is_called: row.bool(2)?,
                },
            );
        }
    }
    Ok(Some(values))
}
