select
  jsonb_build_object(
    'name', o.typname,
    'keyword', 'TYPE',
    'owner', pg_get_userbyid(o.typowner),
    'acl', {{ privileges("o.typacl", "T", "o.typowner") }},
    'def', jsonb_build_object(
      'kind', 'enum',
      'labels', (
        select coalesce(
          jsonb_agg(jsonb_build_array(oid::int8, enumlabel) order by enumsortorder), '[]')
        from (
          select distinct on (oid) * from pg_enum where enumtypid = o.oid order by oid, age(xmin)
        ) labels))),
  o.typnamespace, {{ STANDS_ALONE }}
