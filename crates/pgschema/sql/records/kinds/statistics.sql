select
  jsonb_build_object(
    'name', o.stxname,
    'keyword', 'STATISTICS',
    'parent', o.stxrelid::int8,
    'owner', pg_get_userbyid(o.stxowner),
    'clauses', case when o.stxstattarget >= 0 then jsonb_build_array(jsonb_build_object(
      'key', 'target',
      'set', 'SET STATISTICS ' || o.stxstattarget,
      'unset', 'SET STATISTICS -1')) end,
    'def', jsonb_build_object(
      'kind', 'statement', 'sql', {{ printed("pg_get_statisticsobjdef(o.oid)") }})),
  o.stxnamespace, o.stxrelid, null::int8[], null::int8[]
