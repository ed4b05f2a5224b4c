select
  jsonb_build_object(
    'name', o.extname,
    'keyword', 'EXTENSION',
    'def', jsonb_build_object(
      'kind', 'extension',
      'version', o.extversion,
      'creator', (select rolname from pg_roles where oid = o.extowner and not rolsuper))),
  o.extnamespace, {{ STANDS_ALONE }}
