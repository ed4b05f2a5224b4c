-- Everything that is no relation or part of one. Each query yields what those of relations.sql do.
-- `{name x y}` is the quoted name y in the schema whose OID is x.

-- kind pg_namespace: true
select jsonb_build_object('name', o.nspname, 'keyword', 'SCHEMA', 'owner', pg_get_userbyid(o.nspowner),
    'acl', nullif(o.nspacl, acldefault('n', o.nspowner))::text[], 'schema', null, 'schema_name', null, 'def',
      jsonb_build_object('kind', 'schema')),
  o.oid, {alone}

-- kind pg_extension: true
select jsonb_build_object('name', o.extname, 'keyword', 'EXTENSION',
    'def', jsonb_build_object('kind', 'extension', 'version', o.extversion,
      'creator', (select rolname from pg_roles where oid = o.extowner and not rolsuper))),
  o.extnamespace, {alone}

-- kind pg_type: o.typtype = 'e'
select jsonb_build_object('name', o.typname, 'keyword', 'TYPE', 'owner', pg_get_userbyid(o.typowner), 'acl',
  nullif(o.typacl, acldefault('T', o.typowner))::text[],
    'def', jsonb_build_object('kind', 'enum', 'labels', (
      select coalesce(jsonb_agg(jsonb_build_array(oid::int8, enumlabel) order by enumsortorder), '[]')
      from (select distinct on (oid) * from pg_enum where enumtypid = o.oid order by oid, age(xmin)) labels))),
  o.typnamespace, {alone}

-- kind pg_type: o.typtype = 'd'
select jsonb_build_object('name', o.typname, 'keyword', 'DOMAIN', 'owner', pg_get_userbyid(o.typowner), 'acl',
  nullif(o.typacl, acldefault('T', o.typowner))::text[],
    'clauses', (
      select jsonb_agg(clause) from (
        select jsonb_build_object('key', 'default', 'set', 'SET DEFAULT ' || pg_get_expr(o.typdefaultbin, 0),
          'unset', 'DROP DEFAULT', 'late', true) where o.typdefaultbin is not null
        union all
        select jsonb_build_object('key', 'no default', 'set', 'DROP DEFAULT')
        where o.typdefaultbin is null and base.typdefaultbin is not null
        union all
        select jsonb_build_object('key', concat('not null ', conname), 'unset', 'DROP NOT NULL',
          'set', coalesce('ADD CONSTRAINT ' || quote_ident(conname) || ' NOT NULL', 'SET NOT NULL'))
        from (select max(conname::text) from pg_constraint
              where contypid = o.oid and contype = 'n' and conname <> o.typname || '_not_null') named (conname)
        where o.typnotnull
      ) clauses (clause)),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE DOMAIN ', o.oid::regtype, ' AS ', format_type(o.typbasetype, o.typtypmod),
      ' COLLATE ' || nullif(o.typcollation, base.typcollation)::regcollation::text))),
  o.typnamespace, {alone}
from pg_type base where base.oid = o.typbasetype

-- kind pg_type: o.typtype = 'r'
select jsonb_build_object('name', o.typname, 'keyword', 'TYPE', 'owner', pg_get_userbyid(o.typowner), 'acl',
  nullif(o.typacl, acldefault('T', o.typowner))::text[],
    'def', jsonb_build_object('kind', 'statement', 'shell', r.rngcanonical <> 0, 'sql', concat(
      'CREATE TYPE ', o.oid::regtype, ' AS RANGE (SUBTYPE = ', r.rngsubtype::regtype,
      ', MULTIRANGE_TYPE_NAME = ', r.rngmultitypid::regtype,
      (select ', SUBTYPE_OPCLASS = ' || {name opcnamespace opcname} from pg_opclass where oid = r.rngsubopc
        and not opcdefault limit 1),
      ', COLLATION = ' || nullif(r.rngcollation, 0)::regcollation::text,
      ', CANONICAL = ' || {routine r.rngcanonical}, ', SUBTYPE_DIFF = ' || {routine r.rngsubdiff}, ')'))),
  o.typnamespace, {alone}
from pg_range r where r.rngtypid = o.oid

-- kind pg_type: (o.typtype = 'b' and o.typarray <> 0) or not o.typisdefined
select jsonb_build_object('name', o.typname, 'keyword', 'TYPE', 'owner', pg_get_userbyid(o.typowner), 'acl',
  nullif(o.typacl, acldefault('T', o.typowner))::text[],
    'clauses', jsonb_build_array(jsonb_build_object('key', 'support', 'inline', true, 'set', format(
      'SET (RECEIVE = %s, SEND = %s, TYPMOD_IN = %s, TYPMOD_OUT = %s, ANALYZE = %s, STORAGE = %s)',
      coalesce({routine o.typreceive}, 'NONE'), coalesce({routine o.typsend}, 'NONE'),
      coalesce({routine o.typmodin}, 'NONE'), coalesce({routine o.typmodout}, 'NONE'),
      coalesce({routine o.typanalyze}, 'NONE'), storage))),
    'def', jsonb_build_object('kind', 'statement', 'shell', true, 'unfinished', not o.typisdefined, 'sql', concat(
      'CREATE TYPE ', o.oid::regtype, ' (INTERNALLENGTH = ', case when o.typlen < 0 then 'VARIABLE'
        else o.typlen::text end,
      ', INPUT = ' || {routine o.typinput}, ', OUTPUT = ' || {routine o.typoutput},
      ', RECEIVE = ' || {routine o.typreceive}, ', SEND = ' || {routine o.typsend},
      ', TYPMOD_IN = ' || {routine o.typmodin}, ', TYPMOD_OUT = ' || {routine o.typmodout},
      ', ANALYZE = ' || {routine o.typanalyze}, ', SUBSCRIPT = ' || {routine o.typsubscript},
      ', DEFAULT = ' || quote_literal(o.typdefault), ', ELEMENT = ' || nullif(o.typelem, 0)::regtype::text,
      ', CATEGORY = ', quote_literal(o.typcategory::text), ', DELIMITER = ', quote_literal(o.typdelim::text),
      ', PREFERRED = ', o.typispreferred::text, ', COLLATABLE = ', (o.typcollation <> 0)::text,
      ', PASSEDBYVALUE = ', o.typbyval::text,
      ', ALIGNMENT = ', case o.typalign when 'c' then 'char' when 's' then 'int2' when 'i' then 'int4'
        else 'double' end,
      ', STORAGE = ', storage, ')'))),
  o.typnamespace, {alone}
from (select case o.typstorage when 'p' then 'plain' when 'e' then 'external' when 'm' then 'main' else 'extended' end)
  modes (storage)

-- kind pg_proc: o.prokind <> 'a'
select jsonb_build_object('name', o.proname, 'keyword', 'ROUTINE', 'suffix', '(' || oidvectortypes(o.proargtypes)
  || ')',
    'owner', pg_get_userbyid(o.proowner), 'acl', nullif(o.proacl, acldefault('f', o.proowner))::text[],
    'def', jsonb_build_object('kind', 'statement', 'replaces', true, 'sql', pg_get_functiondef(o.oid))),
  o.pronamespace, {alone}
where not exists (select from pg_depend where (classid, objid, deptype) = ('pg_proc'::regclass, o.oid, 'i'))

-- kind pg_proc: o.prokind = 'a'
select jsonb_build_object('name', o.proname, 'keyword', 'ROUTINE', 'suffix', '(' || oidvectortypes(o.proargtypes)
  || ')',
    'owner', pg_get_userbyid(o.proowner), 'acl', nullif(o.proacl, acldefault('f', o.proowner))::text[],
    'def', jsonb_build_object('kind', 'statement', 'replaces', true, 'sql', concat(
      'CREATE OR REPLACE AGGREGATE ', {name o.pronamespace o.proname},
      ' (', coalesce(nullif(pg_get_function_arguments(o.oid), ''), '*'), ') (SFUNC = ', {routine a.aggtransfn},
      ', STYPE = ', a.aggtranstype::regtype, ', SSPACE = ' || nullif(a.aggtransspace, 0),
      ', INITCOND = ' || quote_literal(a.agginitval), ', FINALFUNC = ' || {routine a.aggfinalfn},
      ', FINALFUNC_EXTRA = ', a.aggfinalextra::text, ', FINALFUNC_MODIFY = ', modes ->> a.aggfinalmodify::text,
      ', COMBINEFUNC = ' || {routine a.aggcombinefn}, ', SERIALFUNC = ' || {routine a.aggserialfn},
      ', DESERIALFUNC = ' || {routine a.aggdeserialfn}, ', MSFUNC = ' || {routine a.aggmtransfn},
      ', MINVFUNC = ' || {routine a.aggminvtransfn}, ', MSTYPE = ' || nullif(a.aggmtranstype, 0)::regtype::text,
      ', MSSPACE = ' || nullif(a.aggmtransspace, 0), ', MINITCOND = ' || quote_literal(a.aggminitval),
      ', MFINALFUNC = ' || {routine a.aggmfinalfn}, ', MFINALFUNC_EXTRA = ', a.aggmfinalextra::text,
      ', MFINALFUNC_MODIFY = ', modes ->> a.aggmfinalmodify::text, ', SORTOP = ' || {operator a.aggsortop},
      case when a.aggkind = 'h' then ', HYPOTHETICAL' end,
      ', PARALLEL = ', case o.proparallel when 's' then 'SAFE' when 'r' then 'RESTRICTED' else 'UNSAFE' end, ')'))),
  o.pronamespace, {alone}
from pg_aggregate a, (values ('{"r": "READ_ONLY", "s": "SHAREABLE", "w": "READ_WRITE"}'::jsonb)) names (modes)
where a.aggfnoid = o.oid

-- kind pg_cast: true
select jsonb_build_object('keyword', 'CAST', 'suffix', types, 'def', jsonb_build_object('kind', 'statement', 'sql',
  concat(
    'CREATE CAST ', types,
    case o.castmethod when 'b' then ' WITHOUT FUNCTION' when 'i' then ' WITH INOUT' else ' WITH FUNCTION '
      || o.castfunc::regprocedure::text end,
    case o.castcontext when 'a' then ' AS ASSIGNMENT' when 'i' then ' AS IMPLICIT' end))),
  0::oid, {alone}
from format('(%s AS %s)', o.castsource::regtype, o.casttarget::regtype) types
where not exists (select from pg_depend where (classid, objid, deptype) = ('pg_cast'::regclass, o.oid, 'i'))

-- kind pg_operator: o.oprcode <> 0
select jsonb_build_object('name', o.oprname, 'keyword', 'OPERATOR', 'owner', pg_get_userbyid(o.oprowner),
    'suffix', format(' (%s, %s)', coalesce(nullif(o.oprleft, 0)::regtype::text, 'NONE'), o.oprright::regtype),
    'clauses', jsonb_build_array(jsonb_build_object('key', 'estimates', 'set', format('SET (RESTRICT = %s, JOIN = %s)',
      coalesce({routine o.oprrest}, 'NONE'), coalesce({routine o.oprjoin}, 'NONE')), 'late', true)
      {since 17}, jsonb_build_object('key', 'links', 'set', format('SET (%s)', substr(links, 3)), 'inline',
        true){else}{end}),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE OPERATOR ', o.oprnamespace::regnamespace, '.', o.oprname, ' (FUNCTION = ', {routine o.oprcode},
      ', LEFTARG = ' || nullif(o.oprleft, 0)::regtype::text, ', RIGHTARG = ', o.oprright::regtype, links, ')'))),
  o.oprnamespace, {alone}
from concat(', COMMUTATOR = ' || {operator o.oprcom}, ', NEGATOR = ' || {operator o.oprnegate},
  case when o.oprcanhash then ', HASHES' end, case when o.oprcanmerge then ', MERGES' end) links

-- kind pg_opfamily: true
select jsonb_build_object('name', o.opfname, 'keyword', 'OPERATOR FAMILY', 'suffix', method, 'owner',
  pg_get_userbyid(o.opfowner),
    'clauses', loose.clauses,
    'def', jsonb_build_object('kind', 'statement', 'sql', concat('CREATE OPERATOR FAMILY ',
      {name o.opfnamespace o.opfname}, method))),
  o.opfnamespace, 0::oid, loose.ids, null::int8[]
from (select ' USING ' || quote_ident(amname) from pg_am where oid = o.opfmethod) am (method), (
  select array_agg(id), jsonb_agg(jsonb_build_object('key', id::text, 'set', 'ADD ' || item, 'unset', 'DROP '
    || slot, 'fixed', true) order by slot)
  from ({members}) members where refclassid = 'pg_opfamily'::regclass and refobjid = o.oid
    and family = o.oid) loose (ids, clauses)

-- kind pg_opclass: true
select jsonb_build_object('name', o.opcname, 'keyword', 'OPERATOR CLASS', 'suffix', method, 'owner',
  pg_get_userbyid(o.opcowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE OPERATOR CLASS ', {name o.opcnamespace o.opcname}, case when o.opcdefault then ' DEFAULT' end,
      ' FOR TYPE ', o.opcintype::regtype, method,
      (select ' FAMILY ' || {name opfnamespace opfname} from pg_opfamily where oid = o.opcfamily limit 1),
      ' AS STORAGE ', coalesce(nullif(o.opckeytype, 0), o.opcintype)::regtype, ', ' || own.items))),
  o.opcnamespace, 0::oid, own.ids, null::int8[]
from (select ' USING ' || quote_ident(amname) from pg_am where oid = o.opcmethod) am (method), (
  select array_agg(id), string_agg(item, ', ' order by slot)
  from ({members}) members where refclassid = 'pg_opclass'::regclass and refobjid = o.oid) own (ids, items)

-- kind pg_collation: true
select jsonb_build_object('name', o.collname, 'keyword', 'COLLATION', 'owner', pg_get_userbyid(o.collowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE COLLATION ', {name o.collnamespace o.collname},
      ' (PROVIDER = ', case o.collprovider when 'i' then 'icu' when 'b' then 'builtin' else 'libc' end,
      ', DETERMINISTIC = ', o.collisdeterministic::text,
      case when o.collprovider = 'c' then format(', LC_COLLATE = %L, LC_CTYPE = %L', o.collcollate, o.collctype)
           else format(', LOCALE = %L', coalesce(fields ->> 'colllocale', fields ->> 'colliculocale',
             o.collcollate::text)) end,
      ', RULES = ' || quote_literal(fields ->> 'collicurules'), ')'))),
  o.collnamespace, {alone}
from to_jsonb(o) fields

-- kind pg_conversion: true
select jsonb_build_object('name', o.conname, 'keyword', 'CONVERSION', 'owner', pg_get_userbyid(o.conowner),
    'def', jsonb_build_object('kind', 'statement', 'sql', format('CREATE %sCONVERSION %s FOR %L TO %L FROM %s',
      case when o.condefault then 'DEFAULT ' end, {name o.connamespace o.conname},
      pg_encoding_to_char(o.conforencoding), pg_encoding_to_char(o.contoencoding), {routine o.conproc}))),
  o.connamespace, {alone}

-- kind pg_ts_parser: true
select jsonb_build_object('name', o.prsname, 'keyword', 'TEXT SEARCH PARSER', 'def', jsonb_build_object('kind',
  'statement', 'sql', concat(
    'CREATE TEXT SEARCH PARSER ', {name o.prsnamespace o.prsname}, ' (START = ', {routine o.prsstart},
    ', GETTOKEN = ', {routine o.prstoken}, ', END = ', {routine o.prsend}, ', LEXTYPES = ', {routine o.prslextype},
    ', HEADLINE = ' || {routine o.prsheadline}, ')'))),
  o.prsnamespace, {alone}

-- kind pg_ts_template: true
select jsonb_build_object('name', o.tmplname, 'keyword', 'TEXT SEARCH TEMPLATE', 'def', jsonb_build_object('kind',
  'statement', 'sql', concat(
    'CREATE TEXT SEARCH TEMPLATE ', {name o.tmplnamespace o.tmplname}, ' (LEXIZE = ', {routine o.tmpllexize},
    ', INIT = ' || {routine o.tmplinit}, ')'))),
  o.tmplnamespace, {alone}

-- kind pg_ts_dict: true
select jsonb_build_object('name', o.dictname, 'keyword', 'TEXT SEARCH DICTIONARY', 'owner',
  pg_get_userbyid(o.dictowner),
    'clauses', (
      select jsonb_agg(jsonb_build_object('key', option[1], 'set', format('(%s)', o.dictinitoption), 'unset',
        format('(%s)', option[1]),
        'inline', true))
      from regexp_matches(o.dictinitoption, $re$("(?:[^"]|"")*"|\w+) = (?:E?'(?:[^']|'')*'|[^,]*)$re$, 'g') option),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE TEXT SEARCH DICTIONARY ', {name o.dictnamespace o.dictname}, ' (TEMPLATE = ',
      (select {name tmplnamespace tmplname} from pg_ts_template where oid = o.dicttemplate limit 1), ', '
        || nullif(o.dictinitoption, ''), ')'))),
  o.dictnamespace, {alone}

-- kind pg_ts_config: true
select jsonb_build_object('name', o.cfgname, 'keyword', 'TEXT SEARCH CONFIGURATION', 'owner',
  pg_get_userbyid(o.cfgowner),
    'clauses', (
      select jsonb_agg(jsonb_build_object('key', alias, 'set', format('ALTER MAPPING FOR %I WITH %s', alias,
        dictionaries),
        'unset', format('DROP MAPPING IF EXISTS FOR %I', alias)) order by alias)
      from ts_token_type(o.cfgparser), lateral (
        select string_agg(mapdict::regdictionary::text, ', ' order by mapseqno)
        from pg_ts_config_map where mapcfg = o.oid and maptokentype = tokid) mapped (dictionaries)
      where dictionaries is not null),
    'def', jsonb_build_object('kind', 'statement', 'sql', format('CREATE TEXT SEARCH CONFIGURATION %s (PARSER = %s)',
      {name o.cfgnamespace o.cfgname}, (select {name prsnamespace prsname} from pg_ts_parser
        where oid = o.cfgparser limit 1)))),
  o.cfgnamespace, {alone}

-- kind pg_foreign_data_wrapper: true
select jsonb_build_object('name', o.fdwname, 'keyword', 'FOREIGN DATA WRAPPER', 'owner', pg_get_userbyid(o.fdwowner),
    'acl', nullif(o.fdwacl, acldefault('F', o.fdwowner))::text[], 'options', o.fdwoptions,
    'clauses', jsonb_build_array(jsonb_build_object('key', 'functions', 'set', concat(
      coalesce('HANDLER ' || {routine o.fdwhandler}, 'NO HANDLER'), coalesce(' VALIDATOR ' || {routine o.fdwvalidator},
        ' NO VALIDATOR')))),
    'def', jsonb_build_object('kind', 'statement', 'sql', format('CREATE FOREIGN DATA WRAPPER %I', o.fdwname))),
  0::oid, {alone}

-- kind pg_foreign_server: true
select jsonb_build_object('name', o.srvname, 'keyword', 'SERVER', 'owner', pg_get_userbyid(o.srvowner),
    'acl', nullif(o.srvacl, acldefault('S', o.srvowner))::text[], 'options', o.srvoptions,
    'clauses', case when o.srvversion is not null then jsonb_build_array(jsonb_build_object(
      'key', 'version', 'set', format('VERSION %L', o.srvversion), 'unset', 'VERSION NULL')) end,
    'def', jsonb_build_object('kind', 'statement', 'sql', concat('CREATE SERVER ', quote_ident(o.srvname),
      ' TYPE ' || quote_literal(o.srvtype), ' FOREIGN DATA WRAPPER ',
      (select quote_ident(fdwname) from pg_foreign_data_wrapper where oid = o.srvfdw limit 1)))),
  0::oid, {alone}

-- kind pg_user_mapping: true
select jsonb_build_object('name', o.usename, 'keyword', 'USER MAPPING', 'parent', {pg_foreign_server} + o.srvid::int8,
    'options', o.umoptions, 'def', jsonb_build_object('kind', 'user_mapping')),
  0::oid, {alone}

-- kind pg_default_acl: true
select jsonb_build_object('name', concat(pg_get_userbyid(o.defaclrole), ' on ', lower(objects)), 'keyword',
  'DEFAULT PRIVILEGES',
    'owner', pg_get_userbyid(o.defaclrole), 'acl', o.defaclacl::text[], 'def', jsonb_build_object('kind',
      'default_privileges', 'on', objects)),
  o.defaclnamespace, {alone}
from (select case o.defaclobjtype when 'r' then 'TABLES' when 'S' then 'SEQUENCES' when 'f' then 'FUNCTIONS' when 'T'
  then 'TYPES'
                                  when 'n' then 'SCHEMAS' else 'LARGE OBJECTS' end) kinds (objects)

-- kind pg_language: true
select jsonb_build_object('name', o.lanname, 'keyword', 'LANGUAGE', 'owner', pg_get_userbyid(o.lanowner), 'acl',
  nullif(o.lanacl, acldefault('l', o.lanowner))::text[],
    'def', jsonb_build_object('kind', 'statement', 'replaces', true, 'sql', concat(
      'CREATE OR REPLACE ', case when o.lanpltrusted then 'TRUSTED ' end, 'LANGUAGE ', quote_ident(o.lanname),
      ' HANDLER ', {routine o.lanplcallfoid}, ' INLINE ' || {routine o.laninline}, ' VALIDATOR '
        || {routine o.lanvalidator}))),
  0::oid, {alone}

-- kind pg_transform: true
select jsonb_build_object('keyword', 'TRANSFORM', 'suffix', subject, 'def', jsonb_build_object('kind', 'statement',
  'replaces', true,
    'sql', format('CREATE OR REPLACE TRANSFORM %s (%s)', subject, concat_ws(', ',
      'FROM SQL WITH FUNCTION ' || nullif(o.trffromsql::oid, 0)::regprocedure::text,
      'TO SQL WITH FUNCTION ' || nullif(o.trftosql::oid, 0)::regprocedure::text)))),
  0::oid, {alone}
from (select format('FOR %s LANGUAGE %I', o.trftype::regtype, lanname) from pg_language
  where oid = o.trflang) named (subject)

-- kind pg_am: true
select jsonb_build_object('name', o.amname, 'keyword', 'ACCESS METHOD', 'def', jsonb_build_object('kind', 'statement',
  'sql', format(
    'CREATE ACCESS METHOD %I TYPE %s HANDLER %s', o.amname, case o.amtype when 'i' then 'INDEX'
      else 'TABLE' end, {routine o.amhandler}))),
  0::oid, {alone}

-- kind pg_event_trigger: o.evtname !~ '^txferry'
select jsonb_build_object('name', o.evtname, 'keyword', 'EVENT TRIGGER', 'owner', pg_get_userbyid(o.evtowner),
    'clauses', jsonb_build_array(jsonb_build_object('key', 'state', 'set',
      case o.evtenabled when 'D' then 'DISABLE' when 'A' then 'ENABLE ALWAYS' when 'R' then 'ENABLE REPLICA'
        else 'ENABLE' end)),
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE EVENT TRIGGER ', quote_ident(o.evtname), ' ON ', quote_ident(o.evtevent),
      (select ' WHEN TAG IN (' || string_agg(quote_literal(tag), ', ') || ')' from unnest(o.evttags) tag),
      ' EXECUTE FUNCTION ', {routine o.evtfoid}, '()'))),
  0::oid, {alone}
