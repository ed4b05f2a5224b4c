select
  jsonb_build_object(
    'name', o.srvname,
    'keyword', 'SERVER',
    'owner', pg_get_userbyid(o.srvowner),
    'acl', {{ privileges("o.srvacl", "S", "o.srvowner") }},
    'options', o.srvoptions,
    'clauses', case when o.srvversion is not null then jsonb_build_array(jsonb_build_object(
      'key', 'version',
      'set', format('VERSION %L', o.srvversion),
      'unset', 'VERSION NULL')) end,
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE SERVER ', quote_ident(o.srvname),
      ' TYPE ' || quote_literal(o.srvtype),
      ' FOREIGN DATA WRAPPER ',
      (select quote_ident(fdwname) from pg_foreign_data_wrapper where oid = o.srvfdw limit 1)))),
  0::oid, {{ STANDS_ALONE }}
