select
  jsonb_build_object(
    'keyword', 'TRANSFORM',
    'suffix', subject,
    'def', jsonb_build_object('kind', 'statement', 'replaces', true, 'sql', format(
      'CREATE OR REPLACE TRANSFORM %s (%s)',
      subject,
      concat_ws(', ',
        'FROM SQL WITH FUNCTION ' || nullif(o.trffromsql::oid, 0)::regprocedure::text,
        'TO SQL WITH FUNCTION ' || nullif(o.trftosql::oid, 0)::regprocedure::text)))),
  0::oid, {{ STANDS_ALONE }}
from (
  select format('FOR %s LANGUAGE %I', o.trftype::regtype, lanname)
  from pg_language where oid = o.trflang
) named (subject)
