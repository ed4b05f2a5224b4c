{# A foreign key. The server keeps one more for each partition of the table that it refers to, and
   those have no records. -#}
select
  jsonb_build_object(
    'name', o.conname,
    'keyword', 'CONSTRAINT',
    'parent', o.conrelid::int8,
    'from', {{ base("pg_constraint") }} + nullif(o.conparentid, 0)::int8,
    'def', jsonb_build_object(
      'kind', 'foreign_key',
      'columns', o.conkey,
      'table', o.confrelid::int8,
      'table_columns', o.confkey,
      'period', {% if version >= 18 %}o.conperiod{% else %}false{% endif %},
      'actions', format('MATCH %s ON UPDATE %s ON DELETE %s',
        case o.confmatchtype when 'f' then 'FULL' else 'SIMPLE' end,
        actions ->> o.confupdtype::text,
        actions ->> o.confdeltype::text),
      'set_columns', {% if version >= 15 %}o.confdelsetcols{% else %}null{% endif %},
      'deferrable', o.condeferrable,
      'deferred', o.condeferred,
      'not_enforced', {% if version >= 18 %}not o.conenforced{% else %}false{% endif %},
      'not_valid', not o.convalidated)),
  0::oid, o.conrelid, null::int8[], null::int8[]
from (values (
  '{"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}'::jsonb
)) names (actions)
where not exists (
  select from pg_constraint origin
  where origin.oid = o.conparentid and origin.confrelid <> o.confrelid)
