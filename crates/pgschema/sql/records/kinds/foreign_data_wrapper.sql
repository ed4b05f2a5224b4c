select
  jsonb_build_object(
    'name', o.fdwname,
    'keyword', 'FOREIGN DATA WRAPPER',
    'owner', pg_get_userbyid(o.fdwowner),
    'acl', {{ privileges("o.fdwacl", "F", "o.fdwowner") }},
    'options', o.fdwoptions,
    'clauses', jsonb_build_array(jsonb_build_object('key', 'functions', 'set', concat(
      coalesce('HANDLER ' || {{ routine("o.fdwhandler") }}, 'NO HANDLER'),
      coalesce(' VALIDATOR ' || {{ routine("o.fdwvalidator") }}, ' NO VALIDATOR')))),
    'def', jsonb_build_object(
      'kind', 'statement', 'sql', format('CREATE FOREIGN DATA WRAPPER %I', o.fdwname))),
  0::oid, {{ STANDS_ALONE }}
