{# A user mapping. Here `o` is a row of the view pg_user_mappings. -#}
select
  jsonb_build_object(
    'name', o.usename,
    'keyword', 'USER MAPPING',
    'parent', {{ base("pg_foreign_server") }} + o.srvid::int8,
    'options', o.umoptions,
    'def', jsonb_build_object('kind', 'user_mapping')),
  0::oid, {{ STANDS_ALONE }}
