{# A domain. Its checks have records of their own. -#}
select
  jsonb_build_object(
    'name', o.typname,
    'keyword', 'DOMAIN',
    'owner', pg_get_userbyid(o.typowner),
    'acl', {{ privileges("o.typacl", "T", "o.typowner") }},
    'clauses', (
      select jsonb_agg(clause) from (
        select jsonb_build_object(
          'key', 'default',
          'set', 'SET DEFAULT ' || pg_get_expr(o.typdefaultbin, 0),
          'unset', 'DROP DEFAULT',
          'late', true)
        where o.typdefaultbin is not null
        union all
        {#- A new domain takes the default of its base type, so the lack of one must be stated. #}
        select jsonb_build_object('key', 'no default', 'set', 'DROP DEFAULT')
        where o.typdefaultbin is null and base.typdefaultbin is not null
        union all
        select jsonb_build_object(
          'key', concat('not null ', conname),
          'unset', 'DROP NOT NULL',
          'set', coalesce('ADD CONSTRAINT ' || quote_ident(conname) || ' NOT NULL', 'SET NOT NULL'))
        from (
          select max(conname::text) from pg_constraint
          where contypid = o.oid and contype = 'n' and conname <> o.typname || '_not_null'
        ) named (conname)
        where o.typnotnull
      ) clauses (clause)),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE DOMAIN ', o.oid::regtype, ' AS ', format_type(o.typbasetype, o.typtypmod),
      ' COLLATE ' || nullif(o.typcollation, base.typcollation)::regcollation::text))),
  o.typnamespace, {{ STANDS_ALONE }}
from pg_type base where base.oid = o.typbasetype
