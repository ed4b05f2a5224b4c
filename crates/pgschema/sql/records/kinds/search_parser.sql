select
  jsonb_build_object(
    'name', o.prsname,
    'keyword', 'TEXT SEARCH PARSER',
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE TEXT SEARCH PARSER ', {{ qualified("o.prsnamespace", "o.prsname") }},
      ' (START = ', {{ routine("o.prsstart") }},
      ', GETTOKEN = ', {{ routine("o.prstoken") }},
      ', END = ', {{ routine("o.prsend") }},
      ', LEXTYPES = ', {{ routine("o.prslextype") }},
      ', HEADLINE = ' || {{ routine("o.prsheadline") }},
      ')'))),
  o.prsnamespace, {{ STANDS_ALONE }}
