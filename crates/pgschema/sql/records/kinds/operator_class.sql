select
  jsonb_build_object(
    'name', o.opcname,
    'keyword', 'OPERATOR CLASS',
    'suffix', method,
    'owner', pg_get_userbyid(o.opcowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE OPERATOR CLASS ', {{ qualified("o.opcnamespace", "o.opcname") }},
      case when o.opcdefault then ' DEFAULT' end,
      ' FOR TYPE ', o.opcintype::regtype, method,
      (select ' FAMILY ' || {{ qualified("opfnamespace", "opfname") }}
        from pg_opfamily where oid = o.opcfamily limit 1),
      ' AS STORAGE ', coalesce(nullif(o.opckeytype, 0), o.opcintype)::regtype,
      ', ' || own.items))),
  o.opcnamespace, 0::oid, own.ids, null::int8[]
from (select ' USING ' || quote_ident(amname) from pg_am where oid = o.opcmethod) am (method), (
  select array_agg(id), string_agg(item, ', ' order by slot)
  from ({{ family_members() }}) members
  where refclassid = 'pg_opclass'::regclass and refobjid = o.oid
) own (ids, items)
