select
  jsonb_build_object(
    'name', o.lanname,
    'keyword', 'LANGUAGE',
    'owner', pg_get_userbyid(o.lanowner),
    'acl', {{ privileges("o.lanacl", "l", "o.lanowner") }},
    'def', jsonb_build_object('kind', 'statement', 'replaces', true, 'sql', concat(
      'CREATE OR REPLACE ', case when o.lanpltrusted then 'TRUSTED ' end,
      'LANGUAGE ', quote_ident(o.lanname),
      ' HANDLER ', {{ routine("o.lanplcallfoid") }},
      ' INLINE ' || {{ routine("o.laninline") }},
      ' VALIDATOR ' || {{ routine("o.lanvalidator") }}))),
  0::oid, {{ STANDS_ALONE }}
