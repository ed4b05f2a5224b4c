select
  jsonb_build_object(
    'name', o.amname,
    'keyword', 'ACCESS METHOD',
    'def', jsonb_build_object('kind', 'statement', 'sql', format(
      'CREATE ACCESS METHOD %I TYPE %s HANDLER %s',
      o.amname,
      case o.amtype when 'i' then 'INDEX' else 'TABLE' end,
      {{ routine("o.amhandler") }}))),
  0::oid, {{ STANDS_ALONE }}
