{# An operator. ALTER OPERATOR can set what `links` holds only from PostgreSQL 17. -#}
select
  jsonb_build_object(
    'name', o.oprname,
    'keyword', 'OPERATOR',
    'owner', pg_get_userbyid(o.oprowner),
    'suffix', format(' (%s, %s)',
      coalesce(nullif(o.oprleft, 0)::regtype::text, 'NONE'), o.oprright::regtype),
    'clauses', jsonb_build_array(
      jsonb_build_object(
        'key', 'estimates',
        'set', format('SET (RESTRICT = %s, JOIN = %s)',
          coalesce({{ routine("o.oprrest") }}, 'NONE'),
          coalesce({{ routine("o.oprjoin") }}, 'NONE')),
        'late', true)
      {%- if version >= 17 %},
      jsonb_build_object(
        'key', 'links', 'set', format('SET (%s)', substr(links, 3)), 'inline', true)
      {%- endif %}),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE OPERATOR ', o.oprnamespace::regnamespace, '.', o.oprname,
      ' (FUNCTION = ', {{ routine("o.oprcode") }},
      ', LEFTARG = ' || nullif(o.oprleft, 0)::regtype::text,
      ', RIGHTARG = ', o.oprright::regtype,
      links, ')'))),
  o.oprnamespace, {{ STANDS_ALONE }}
from concat(
  ', COMMUTATOR = ' || {{ operator("o.oprcom") }},
  ', NEGATOR = ' || {{ operator("o.oprnegate") }},
  case when o.oprcanhash then ', HASHES' end,
  case when o.oprcanmerge then ', MERGES' end) links
