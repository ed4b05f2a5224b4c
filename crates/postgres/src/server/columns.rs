//! A table's columns as a server has them, for a target whose tables are not just like the
//! source's.

use txferry_core::Result;
use txferry_pgwire::{Conn, literal};

pub struct ServerColumn {
    pub name: String,
    pub is_generated: bool,
    /// Its type, or its domain's base type, if that is built in.
    built_in_type: Option<String>,
}

/// The columns of the table with this quoted name, or `None` if there is no such table.
pub fn read(conn: &mut Conn, table: &str) -> Result<Option<Vec<ServerColumn>>> {
    let sql = "
        select attname, attgenerated <> '', (
          with recursive bases (type, modifier) as (
            select atttypid, atttypmod
            union all
            select typbasetype, typtypmod from bases join pg_catalog.pg_type t on t.oid = type
            where typtype = 'd')
          select pg_catalog.format_type(type, modifier)
          from bases join pg_catalog.pg_type t on t.oid = type
          where typtype <> 'd' and type < 16384)
        from pg_catalog.pg_class c
          left join pg_catalog.pg_attribute on attrelid = c.oid and attnum > 0 and not attisdropped
        where c.oid = pg_catalog.to_regclass($1) and relkind in ('r', 'p')
        order by attnum";
    let rows = conn.query(sql, &[table])?;
    let mut columns = Vec::new();
    for row in rows.iter().filter(|row| row.opt(0).is_some()) {
        columns.push(ServerColumn {
            name: row.text(0)?.to_owned(),
            is_generated: row.bool(1)?,
            built_in_type: row.opt(2).map(str::to_owned),
        });
    }
    Ok((!rows.is_empty()).then_some(columns))
}

pub fn find<'a>(columns: &'a [ServerColumn], name: &str) -> Option<&'a ServerColumn> {
    columns.iter().find(|column| column.name == name)
}

/// An SQL expression on the source for what the target's column makes of the source's `value`.
///
/// A load reads each value from its text, in the source's default time zone.
pub fn as_loaded(
    value: &str,
    on_source: Option<&ServerColumn>,
    on_target: Option<&ServerColumn>,
    time_zone: &str,
) -> String {
    let type_of = |column: Option<&ServerColumn>| column?.built_in_type.clone();
    let from = type_of(on_source);
    let Some(to) = type_of(on_target).filter(|to| Some(to) != from.as_ref()) else {
        return value.to_owned();
    };
    let text = format!(
        "case when pg_catalog.num_nulls({value}) = 0 then pg_catalog.format('%s', {value}) end"
    );
    let lacks_zone =
        from.is_some_and(|from| from == "date" || from.ends_with(" without time zone"));
    if lacks_zone && to.starts_with("timestamp") && to.ends_with(" with time zone") {
        let zone = literal(time_zone);
        return format!("(({text})::pg_catalog.timestamp at time zone {zone})::{to}");
    }
    format!("({text})::{to}")
}
