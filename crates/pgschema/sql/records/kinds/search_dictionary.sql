{# A text search dictionary. Its options are stored as one text, from which the pattern takes each
   option's name. -#}
select
  jsonb_build_object(
    'name', o.dictname,
    'keyword', 'TEXT SEARCH DICTIONARY',
    'owner', pg_get_userbyid(o.dictowner),
    'clauses', (
      select jsonb_agg(jsonb_build_object(
        'key', option[1],
        'set', format('(%s)', o.dictinitoption),
        'unset', format('(%s)', option[1]),
        'inline', true))
      from regexp_matches(
        o.dictinitoption, $re$("(?:[^"]|"")*"|\w+) = (?:E?'(?:[^']|'')*'|[^,]*)$re$, 'g') option),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE TEXT SEARCH DICTIONARY ', {{ qualified("o.dictnamespace", "o.dictname") }},
      ' (TEMPLATE = ', (
        select {{ qualified("tmplnamespace", "tmplname") }}
        from pg_ts_template where oid = o.dicttemplate limit 1),
      ', ' || nullif(o.dictinitoption, ''),
      ')'))),
  o.dictnamespace, {{ STANDS_ALONE }}
