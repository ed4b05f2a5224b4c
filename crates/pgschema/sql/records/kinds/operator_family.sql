{# An operator family, with the members that belong to none of its classes. -#}
select
  jsonb_build_object(
    'name', o.opfname,
    'keyword', 'OPERATOR FAMILY',
    'suffix', method,
    'owner', pg_get_userbyid(o.opfowner),
    'clauses', loose.clauses,
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE OPERATOR FAMILY ', {{ qualified("o.opfnamespace", "o.opfname") }}, method))),
  o.opfnamespace, 0::oid, loose.ids, null::int8[]
from (select ' USING ' || quote_ident(amname) from pg_am where oid = o.opfmethod) am (method), (
  select array_agg(id), jsonb_agg(
    jsonb_build_object(
      'key', id::text, 'set', 'ADD ' || item, 'unset', 'DROP ' || slot, 'fixed', true)
    order by slot)
  from ({{ family_members() }}) members
  where refclassid = 'pg_opfamily'::regclass and refobjid = o.oid and family = o.oid
) loose (ids, clauses)
