select
  jsonb_build_object(
    'name', o.rulename,
    'keyword', 'RULE',
    'parent', o.ev_class::int8,
    'def', jsonb_build_object(
      'kind', 'hook',
      'sql', rtrim({{ printed("pg_get_ruledef(o.oid)") }}, ';'),
      'enabled', o.ev_enabled,
      'shape', hashtextextended(
        row(o.ev_type, o.is_instead, o.ev_qual, o.ev_action)::text, 0)::text)),
  0::oid, o.ev_class, null::int8[], null::int8[]
