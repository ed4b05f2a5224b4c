select
  jsonb_build_object(
    'name', o.evtname,
    'keyword', 'EVENT TRIGGER',
    'owner', pg_get_userbyid(o.evtowner),
    'clauses', jsonb_build_array(jsonb_build_object('key', 'state', 'set', case o.evtenabled
      when 'D' then 'DISABLE'
      when 'A' then 'ENABLE ALWAYS'
      when 'R' then 'ENABLE REPLICA'
      else 'ENABLE'
    end)),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE EVENT TRIGGER ', quote_ident(o.evtname), ' ON ', quote_ident(o.evtevent),
      (select ' WHEN TAG IN (' || string_agg(quote_literal(tag), ', ') || ')'
        from unnest(o.evttags) tag),
      ' EXECUTE FUNCTION ', {{ routine("o.evtfoid") }}, '()'))),
  0::oid, {{ STANDS_ALONE }}
