{# An index, with the primary key, unique or exclusion constraint `c` that it serves, if any. An
   invalid index has no record, unless it is partitioned and only waits for its partitions. -#}
select
  jsonb_build_object(
    'name', o.relname,
    'keyword', 'INDEX',
    'parent', i.indrelid::int8,
    'from', (
      select inhparent::int8 from pg_inherits
      where inhrelid = o.oid and {{ still_inherits }} limit 1),
    'storage', {{ users_options("o.reloptions") }},
    'clauses', (
      select jsonb_agg(
        jsonb_build_object(
          'key', attnum::text,
          'set', format('ALTER %s SET STATISTICS %s', attnum, attstattarget),
          'unset', format('ALTER %s SET STATISTICS -1', attnum))
        order by attnum)
      from pg_attribute where attrelid = o.oid and attstattarget >= 0),
    'def', jsonb_build_object(
      'kind', 'index',
      'sql', case
        when c.oid is null then {{ printed("pg_get_indexdef(o.oid)") }}
        else {{ printed("pg_get_constraintdef(c.oid)") }}
      end,
      'constraint', c.contype,
      'constraint_comment', obj_description(c.oid, 'pg_constraint'),
      'deferrable', c.condeferrable,
      'deferred', c.condeferred,
      'identity', i.indisreplident or exists (
        select from {{ changed_identity("i.indrelid") }} known where own_index = o.oid),
      'clustered', i.indisclustered,
      'shape', format('%s/%s/%s', i.indkey, i.indclass, i.indisunique))),
  o.relnamespace,
  i.indrelid,
  array_remove(array[{{ base("pg_constraint") }} + c.oid::int8], null),
  null::int8[]
from pg_index i
left join lateral (
  select * from pg_constraint
  where conrelid = i.indrelid and conindid = o.oid and contype in ('p', 'u', 'x')
  order by age(xmin) limit 1) c on true
where i.indexrelid = o.oid and (i.indisvalid or o.relkind = 'I') and i.indislive
order by age(i.xmin) limit 1
