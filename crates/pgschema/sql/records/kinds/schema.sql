{# A schema. It gives itself as its namespace, so that record.sql leaves out those that are not
   replicated, and then clears the two fields which that would fill. -#}
select
  jsonb_build_object(
    'name', o.nspname,
    'keyword', 'SCHEMA',
    'owner', pg_get_userbyid(o.nspowner),
    'acl', {{ privileges("o.nspacl", "n", "o.nspowner") }},
    'schema', null,
    'schema_name', null,
    'def', jsonb_build_object('kind', 'schema')),
  o.oid, {{ STANDS_ALONE }}
