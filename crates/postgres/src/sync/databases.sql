-- The session's database as JSON. Going through to_jsonb serves for the columns that only some
-- versions have.
select json_build_object(
  'name', datname,
  'owner', pg_get_userbyid(datdba),
  'encoding', pg_encoding_to_char(encoding),
  'collate', datcollate,
  'ctype', datctype,
  'provider', coalesce(more ->> 'datlocprovider', 'c'),
  'locale', coalesce(more ->> 'datlocale', more ->> 'daticulocale'),
  'icu_rules', more ->> 'daticurules',
  'connection_limit', datconnlimit,
  'comment', shobj_description(d.oid, 'pg_database'),
  'grants', (
    select coalesce(json_agg(json_build_object(
      'grantor', pg_get_userbyid(grantor),
      'grantee', case when grantee <> 0 then pg_get_userbyid(grantee) end,
      'privilege', privilege_type,
      'is_grantable', is_grantable) order by ordinality), '[]')
    from aclexplode(coalesce(datacl, acldefault('d', datdba))) with ordinality))
from pg_database d, to_jsonb(d) as more
where datname = current_database()
