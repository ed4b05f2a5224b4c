select
  jsonb_build_object(
    'name', o.tmplname,
    'keyword', 'TEXT SEARCH TEMPLATE',
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE TEXT SEARCH TEMPLATE ', {{ qualified("o.tmplnamespace", "o.tmplname") }},
      ' (LEXIZE = ', {{ routine("o.tmpllexize") }},
      ', INIT = ' || {{ routine("o.tmplinit") }},
      ')'))),
  o.tmplnamespace, {{ STANDS_ALONE }}
