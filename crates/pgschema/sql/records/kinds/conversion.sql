select
  jsonb_build_object(
    'name', o.conname,
    'keyword', 'CONVERSION',
    'owner', pg_get_userbyid(o.conowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', format(
      'CREATE %sCONVERSION %s FOR %L TO %L FROM %s',
      case when o.condefault then 'DEFAULT ' end,
      {{ qualified("o.connamespace", "o.conname") }},
      pg_encoding_to_char(o.conforencoding),
      pg_encoding_to_char(o.contoencoding),
      {{ routine("o.conproc") }}))),
  o.connamespace, {{ STANDS_ALONE }}
