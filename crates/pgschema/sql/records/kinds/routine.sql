{# A function or a procedure, unless the server made it, as it does a range's constructors. -#}
select
  jsonb_build_object(
    'name', o.proname,
    'keyword', 'ROUTINE',
    'suffix', '(' || oidvectortypes(o.proargtypes) || ')',
    'owner', pg_get_userbyid(o.proowner),
    'acl', {{ privileges("o.proacl", "f", "o.proowner") }},
    'def', jsonb_build_object(
      'kind', 'statement', 'replaces', true, 'sql', {{ printed("pg_get_functiondef(o.oid)") }})),
  o.pronamespace, {{ STANDS_ALONE }}
where not exists (
  select from pg_depend where (classid, objid, deptype) = ('pg_proc'::regclass, o.oid, 'i'))
