select
  jsonb_build_object(
    'name', concat(pg_get_userbyid(o.defaclrole), ' on ', lower(objects)),
    'keyword', 'DEFAULT PRIVILEGES',
    'owner', pg_get_userbyid(o.defaclrole),
    'acl', o.defaclacl::text[],
    'def', jsonb_build_object('kind', 'default_privileges', 'on', objects)),
  o.defaclnamespace, {{ STANDS_ALONE }}
from (
  select case o.defaclobjtype
    when 'r' then 'TABLES'
    when 'S' then 'SEQUENCES'
    when 'f' then 'FUNCTIONS'
    when 'T' then 'TYPES'
    when 'n' then 'SCHEMAS'
    else 'LARGE OBJECTS'
  end
) kinds (objects)
