select
  jsonb_build_object(
    'name', o.typname,
    'keyword', 'TYPE',
    'owner', pg_get_userbyid(o.typowner),
    'acl', {{ privileges("o.typacl", "T", "o.typowner") }},
    'def', jsonb_build_object('kind', 'statement', 'shell', r.rngcanonical <> 0, 'sql', concat(
      'CREATE TYPE ', o.oid::regtype, ' AS RANGE (SUBTYPE = ', r.rngsubtype::regtype,
      ', MULTIRANGE_TYPE_NAME = ', r.rngmultitypid::regtype,
      (select ', SUBTYPE_OPCLASS = ' || {{ qualified("opcnamespace", "opcname") }}
        from pg_opclass where oid = r.rngsubopc and not opcdefault limit 1),
      ', COLLATION = ' || nullif(r.rngcollation, 0)::regcollation::text,
      ', CANONICAL = ' || {{ routine("r.rngcanonical") }},
      ', SUBTYPE_DIFF = ' || {{ routine("r.rngsubdiff") }},
      ')'))),
  o.typnamespace, {{ STANDS_ALONE }}
from pg_range r where r.rngtypid = o.oid
