//! The planner's statistics on the target, so that the application gets good plans from the start.

use txferry_core::Result;
use txferry_pgschema::Schema;
use txferry_pgwire::Conn;

use crate::server::array;
use crate::sync::first_copy;

/// Those of the tables `$1` and of all materialized views whose statistics are missing or a tenth
/// out of date. A partition is replaced by its root, which autovacuum never analyzes. So a root is
/// also out of date if its partitions have been analyzed since they grew or shrank.
const OUTDATED: &str = "
    with outdated as (
        select c.oid from pg_class c
        where (c.oid in (select to_regclass(unnest($1::text[]))) or relkind = 'm')
          and relispopulated
          and (reltuples < 0
               or pg_stat_get_mod_since_analyze(c.oid) > reltuples / 10
               or pg_relation_size(c.oid) > relpages * 1.1 * current_setting('block_size')::int
               or reltuples > 0 and not exists (
                 select from pg_stats s
                 where s.tablename = relname
                   and s.schemaname = (select nspname from pg_namespace where oid = relnamespace))))
    select coalesce(pg_partition_root(oid), oid::regclass) from outdated
    union
    select root.oid::regclass
    from pg_class c join pg_class root on root.oid = pg_partition_root(c.oid)
    where c.relispartition and c.relkind = 'r'
      and (c.oid in (select to_regclass(unnest($1::text[])))
           or root.oid in (select to_regclass(unnest($1::text[]))))
    group by root.oid, root.reltuples
    having abs(sum(greatest(c.reltuples, 0)) - root.reltuples) > root.reltuples / 10";

/// Analyzes the tables and materialized views that need it.
pub fn update(target: &mut Conn, schema: &Schema, users_path: &str) -> Result<()> {
    let tables = array::of_texts(schema.tables().filter_map(|id| schema.load_name(id)));
    for row in target.query(OUTDATED, &[&tables])? {
        first_copy::analyze(target, row.text(0)?, users_path)?;
    }
    Ok(())
}
