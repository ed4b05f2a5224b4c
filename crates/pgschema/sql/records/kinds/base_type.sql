{# A base type, or a shell type that is not yet defined. -#}
select
  jsonb_build_object(
    'name', o.typname,
    'keyword', 'TYPE',
    'owner', pg_get_userbyid(o.typowner),
    'acl', {{ privileges("o.typacl", "T", "o.typowner") }},
    'clauses', jsonb_build_array(jsonb_build_object('key', 'support', 'inline', true, 'set', format(
      'SET (RECEIVE = %s, SEND = %s, TYPMOD_IN = %s, TYPMOD_OUT = %s, ANALYZE = %s, STORAGE = %s)',
      coalesce({{ routine("o.typreceive") }}, 'NONE'),
      coalesce({{ routine("o.typsend") }}, 'NONE'),
      coalesce({{ routine("o.typmodin") }}, 'NONE'),
      coalesce({{ routine("o.typmodout") }}, 'NONE'),
      coalesce({{ routine("o.typanalyze") }}, 'NONE'),
      storage))),
    'def', jsonb_build_object(
      'kind', 'statement',
      'shell', true,
      'unfinished', not o.typisdefined,
      'sql', concat(
        'CREATE TYPE ', o.oid::regtype,
        ' (INTERNALLENGTH = ', case when o.typlen < 0 then 'VARIABLE' else o.typlen::text end,
        ', INPUT = ' || {{ routine("o.typinput") }},
        ', OUTPUT = ' || {{ routine("o.typoutput") }},
        ', RECEIVE = ' || {{ routine("o.typreceive") }},
        ', SEND = ' || {{ routine("o.typsend") }},
        ', TYPMOD_IN = ' || {{ routine("o.typmodin") }},
        ', TYPMOD_OUT = ' || {{ routine("o.typmodout") }},
        ', ANALYZE = ' || {{ routine("o.typanalyze") }},
        ', SUBSCRIPT = ' || {{ routine("o.typsubscript") }},
        ', DEFAULT = ' || quote_literal(o.typdefault),
        ', ELEMENT = ' || nullif(o.typelem, 0)::regtype::text,
        ', CATEGORY = ', quote_literal(o.typcategory::text),
        ', DELIMITER = ', quote_literal(o.typdelim::text),
        ', PREFERRED = ', o.typispreferred::text,
        ', COLLATABLE = ', (o.typcollation <> 0)::text,
        ', PASSEDBYVALUE = ', o.typbyval::text,
        ', ALIGNMENT = ', case o.typalign
          when 'c' then 'char' when 's' then 'int2' when 'i' then 'int4' else 'double'
        end,
        ', STORAGE = ', storage,
        ')'))),
  o.typnamespace, {{ STANDS_ALONE }}
from (
  select case o.typstorage
    when 'p' then 'plain' when 'e' then 'external' when 'm' then 'main' else 'extended'
  end
) modes (storage)
