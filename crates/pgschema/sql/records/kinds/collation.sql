{# A collation. Its catalog's columns differ between versions, so some are read through JSON. -#}
select
  jsonb_build_object(
    'name', o.collname,
    'keyword', 'COLLATION',
    'owner', pg_get_userbyid(o.collowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE COLLATION ', {{ qualified("o.collnamespace", "o.collname") }},
      ' (PROVIDER = ',
      case o.collprovider when 'i' then 'icu' when 'b' then 'builtin' else 'libc' end,
      ', DETERMINISTIC = ', o.collisdeterministic::text,
      case
        when o.collprovider = 'c'
          then format(', LC_COLLATE = %L, LC_CTYPE = %L', o.collcollate, o.collctype)
        else format(', LOCALE = %L',
          coalesce(fields ->> 'colllocale', fields ->> 'colliculocale', o.collcollate::text))
      end,
      ', RULES = ' || quote_literal(fields ->> 'collicurules'),
      ')'))),
  o.collnamespace, {{ STANDS_ALONE }}
from to_jsonb(o) fields
