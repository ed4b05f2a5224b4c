select
  jsonb_build_object(
    'name', o.cfgname,
    'keyword', 'TEXT SEARCH CONFIGURATION',
    'owner', pg_get_userbyid(o.cfgowner),
    'clauses', (
      select jsonb_agg(
        jsonb_build_object(
          'key', alias,
          'set', format('ALTER MAPPING FOR %I WITH %s', alias, dictionaries),
          'unset', format('DROP MAPPING IF EXISTS FOR %I', alias))
        order by alias)
      from ts_token_type(o.cfgparser), lateral (
        select string_agg(mapdict::regdictionary::text, ', ' order by mapseqno)
        from pg_ts_config_map where mapcfg = o.oid and maptokentype = tokid) mapped (dictionaries)
      where dictionaries is not null),
    'def', jsonb_build_object('kind', 'statement', 'sql', format(
      'CREATE TEXT SEARCH CONFIGURATION %s (PARSER = %s)',
      {{ qualified("o.cfgnamespace", "o.cfgname") }},
      (select {{ qualified("prsnamespace", "prsname") }}
        from pg_ts_parser where oid = o.cfgparser limit 1)))),
  o.cfgnamespace, {{ STANDS_ALONE }}
