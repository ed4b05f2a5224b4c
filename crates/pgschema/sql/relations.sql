-- Relations and their parts. Each query describes the catalog row `o` for record.sql, and yields: the record's own
-- fields; its schema; the table that it is a part of; the objects whose dependencies count as its own; its defaults.

-- kind pg_class: o.relkind in ('r', 'p', 'f', 'v', 'm', 'c')
select jsonb_build_object(
    'name', o.relname,
    'keyword', case o.relkind when 'f' then 'FOREIGN TABLE' when 'v' then 'VIEW' when 'm' then 'MATERIALIZED VIEW'
                              when 'c' then 'TYPE' else 'TABLE' end,
    'owner', pg_get_userbyid(o.relowner),
    'acl', nullif(o.relacl, acldefault('r', o.relowner))::text[],
    'storage', {users options o.reloptions} || (
      select array_agg('toast.' || option) from pg_class toast, unnest({users options toast.reloptions}) option
      where toast.oid = o.reltoastrelid),
    'options', (select ftoptions from pg_foreign_table where ftrelid = o.oid order by age(xmin) limit 1),
    'def', jsonb_build_object(
      'kind', 'relation',
      'relkind', o.relkind,
      'unlogged', o.relpersistence = 'u',
      'columns', columns.list,
      'key', (
        select i.indkey[0:i.indnkeyatts - 1] from pg_index i
        where i.indrelid = o.oid and case o.relreplident when 'i' then i.indisreplident else i.indisprimary end
          and {names one row}
        order by age(i.xmin) limit 1),
      'identity', coalesce((select own from {changed identity o.oid} known where ours = o.relreplident),
        o.relreplident),
      'full_for_nothing', exists (select from {changed identity o.oid} known where own = 'n' and o.relreplident = 'f'),
      'parents', (select array_agg(inhparent::int8 order by inhseqno) from pg_inherits where inhrelid = o.oid),
      'bound', pg_get_expr(o.relpartbound, o.oid),
      'partition_key', case when o.relkind = 'p' then pg_get_partkeydef(o.oid) end,
      'of_type', {pg_type} + nullif(o.reloftype, 0)::int8,
      'method', (select amname from pg_am where oid = o.relam and amname <> 'heap'),
      'server', (select srvname from pg_foreign_table, pg_foreign_server s where ftrelid = o.oid
        and s.oid = ftserver limit 1),
      'row_security', o.relrowsecurity,
      'force_row_security', o.relforcerowsecurity,
      'query', case when o.relkind in ('v', 'm') then pg_get_viewdef(o.oid) end,
      'populated', o.relkind = 'm' and o.relispopulated))
  || case when o.relkind <> 'c' then '{}' else (
    select jsonb_build_object('id', {pg_type} + t.oid::int8, 'acl',
      nullif(t.typacl, acldefault('T', t.typowner))::text[], 'comment', obj_description(t.oid, 'pg_type'))
    from pg_type t where t.oid = o.reltype order by age(t.xmin) limit 1) end,
  o.relnamespace, 0::oid,
  columns.generated || array(select {pg_rewrite} + oid::int8 from pg_rewrite where ev_class = o.oid
    and rulename = '_RETURN'),
  columns.defaults
from (
  select jsonb_agg(body order by attnum),
    array_agg(expression) filter (where generated and expression is not null),
    array_agg(expression) filter (where not generated and expression is not null)
  from (
    select distinct on (a.attnum) a.attnum, {pg_attrdef} + d.oid::int8, a.attgenerated <> '',
      case when a.attisdropped then jsonb_build_object('attnum', a.attnum, 'dropped', true) else jsonb_build_object(
        'attnum', a.attnum,
        'stamps', array[hashtext(a.xmin::text || a.ctid::text)],
        'name', a.attname,
        'type_name', format_type(a.atttypid, a.atttypmod),
        'type_key', array[a.atttypid::int8, a.atttypmod, a.attcollation::int8],
        'collation', nullif(a.attcollation, t.typcollation)::regcollation::text,
        'text_only', case when t.typtype = 'b' and t.typelem = 0 then nullif({text only}, false) else (
          with recursive inside (oid) as (
            select t.oid
            union
            select part from inside, lateral (select * from pg_type where oid = inside.oid offset 0) whole, lateral (
              select whole.typbasetype union all select whole.typelem
              union all select atttypid from pg_attribute where attrelid = whole.typrelid and attnum > 0
              union all select rngsubtype from pg_range where whole.oid in (rngtypid, rngmultitypid)) parts (part)
            where part <> 0)
          select nullif(bool_or({text only}), false) from inside, lateral (select * from pg_type
            where oid = inside.oid offset 0) t) end,
        'expression', case when d.oid is null then null
          when a.attgenerated <> '' or not {short-lived d.ids}
          then pg_get_expr(d.adbin, o.oid) end,
        'expression_oid', d.oid::int8,
        'expression_unseen', nullif(a.atthasdef and d.oid is null, false),
        'generated', nullif(a.attgenerated, ''),
        'identity', nullif(a.attidentity, ''),
        'missing', case when a.atthasmissing then array_to_string(a.attmissingval, '') end,
        'not_null', case when a.attnotnull then coalesce({since 18}(
          select jsonb_build_object('name', conname, 'not_valid', not convalidated, 'no_inherit', connoinherit,
            'inherited', coninhcount, 'borrowed', not conislocal, 'comment', obj_description(oid, 'pg_constraint'))
          from pg_constraint where conrelid = o.oid and contype = 'n' and conkey[1] = a.attnum
            order by age(xmin) limit 1),{else}{end}
          '{}'::jsonb) end,
        'inherited', nullif(a.attinhcount, 0),
        'borrowed', nullif(not a.attislocal, false),
        'statistics', nullif(a.attstattarget, -1),
        'type_storage', t.typstorage,
        'storage_mode', nullif(a.attstorage, t.typstorage),
        'compression', nullif(a.attcompression, ''),
        'storage', {users options a.attoptions},
        'options', a.attfdwoptions,
        'acl', a.attacl::text[],
        'comment', (select description from pg_description where (objoid, classoid, objsubid) = (o.oid, 1259, a.attnum)
                    order by age(xmin) limit 1)) end
    from pg_attribute a
    left join lateral (select * from pg_type where oid = a.atttypid limit 1) t on true
    left join lateral (
      select *, array[{pg_attrdef} + oid::int8] as ids from pg_attrdef
      where (adrelid, adnum) = (o.oid, a.attnum) and a.atthasdef order by age(xmin) limit 1) d on true
    where a.attrelid = o.oid and a.attnum > 0
    order by a.attnum, age(a.xmin)
  ) each_column (attnum, expression, generated, body)
) columns (list, generated, defaults)

-- kind pg_class: o.relkind = 'S'
select jsonb_build_object(
    'name', o.relname,
    'keyword', 'SEQUENCE',
    'owner', pg_get_userbyid(o.relowner),
    'acl', nullif(o.relacl, acldefault('s', o.relowner))::text[],
    'def', jsonb_build_object(
      'kind', 'sequence',
      'type_name', format_type(s.seqtypid, null),
      'parameters', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE',
        s.seqincrement, s.seqmin, s.seqmax, s.seqstart, s.seqcache, case when not s.seqcycle then 'NO ' end),
      'unlogged', o.relpersistence = 'u',
      'owned_by', case when d.refobjid is not null then array[d.refobjid::int8, d.refobjsubid] end,
      'identity', d.deptype = 'i'))
  || case when d.deptype = 'i' then jsonb_build_object('needs', array[d.refobjid::int8]) else '{}' end,
  o.relnamespace, 0::oid, null::int8[], null::int8[]
from pg_sequence s
left join lateral (
  select * from pg_depend where (classid, objid, refclassid) = (1259, o.oid, 1259) and deptype in ('a', 'i')
  order by age(xmin) limit 1) d on true
where s.seqrelid = o.oid
order by age(s.xmin) limit 1

-- kind pg_class: o.relkind in ('i', 'I')
select jsonb_build_object(
    'name', o.relname,
    'keyword', 'INDEX',
    'parent', i.indrelid::int8,
    'from', (select inhparent::int8 from pg_inherits where inhrelid = o.oid limit 1),
    'storage', {users options o.reloptions},
    'clauses', (
      select jsonb_agg(jsonb_build_object('key', attnum::text, 'set', format('ALTER %s SET STATISTICS %s', attnum,
        attstattarget),
        'unset', format('ALTER %s SET STATISTICS -1', attnum)) order by attnum)
      from pg_attribute where attrelid = o.oid and attstattarget >= 0),
    'def', jsonb_build_object(
      'kind', 'index',
      'sql', case when c.oid is null then pg_get_indexdef(o.oid) else pg_get_constraintdef(c.oid) end,
      'constraint', c.contype,
      'constraint_comment', obj_description(c.oid, 'pg_constraint'),
      'deferrable', c.condeferrable,
      'deferred', c.condeferred,
      'identity', i.indisreplident or exists (select from {changed identity i.indrelid} known where own_index = o.oid),
      'clustered', i.indisclustered,
      'shape', format('%s/%s/%s', i.indkey, i.indclass, i.indisunique))),
  o.relnamespace, i.indrelid, array_remove(array[{pg_constraint} + c.oid::int8], null), null::int8[]
from pg_index i
left join lateral (
  select * from pg_constraint where conrelid = i.indrelid and conindid = o.oid and contype in ('p', 'u', 'x')
  order by age(xmin) limit 1) c on true
where i.indexrelid = o.oid and (i.indisvalid or o.relkind = 'I') and i.indislive
order by age(i.xmin) limit 1

-- kind pg_constraint: o.contype = 'c'
select jsonb_build_object(
    'name', o.conname,
    'keyword', 'CONSTRAINT',
    'parent', case when o.contypid = 0 then o.conrelid::int8 else {pg_type} + o.contypid::int8 end,
    'def', jsonb_build_object('kind', 'check', 'sql', pg_get_constraintdef(o.oid), 'not_valid', not o.convalidated,
      'inherited', o.coninhcount, 'borrowed', not o.conislocal)),
  0::oid, o.conrelid, null::int8[], null::int8[]
where o.contypid = 0 or (not pg_is_other_temp_schema(o.connamespace) and o.connamespace <> pg_my_temp_schema()
  and not exists (select from pg_depend where (classid, objid, deptype) = ('pg_type'::regclass, o.contypid, 'e')))

-- kind pg_constraint: o.contype = 'f'
select jsonb_build_object(
    'name', o.conname,
    'keyword', 'CONSTRAINT',
    'parent', o.conrelid::int8,
    'from', {pg_constraint} + nullif(o.conparentid, 0)::int8,
    'def', jsonb_build_object(
      'kind', 'foreign_key',
      'columns', o.conkey,
      'table', o.confrelid::int8,
      'table_columns', o.confkey,
      'period', {since 18}o.conperiod{else}false{end},
      'actions', format('MATCH %s ON UPDATE %s ON DELETE %s', case o.confmatchtype when 'f' then 'FULL'
        else 'SIMPLE' end,
        actions ->> o.confupdtype::text, actions ->> o.confdeltype::text),
      'set_columns', {since 15}o.confdelsetcols{else}null{end},
      'deferrable', o.condeferrable,
      'deferred', o.condeferred,
      'not_enforced', {since 18}not o.conenforced{else}false{end},
      'not_valid', not o.convalidated)),
  0::oid, o.conrelid, null::int8[], null::int8[]
from (values ('{"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}'::jsonb))
  names (actions)
-- The server keeps one more for each partition that is referred to.
where not exists (select from pg_constraint origin where origin.oid = o.conparentid and origin.confrelid <> o.confrelid)

-- kind pg_trigger: not o.tgisinternal or o.tgparentid <> 0
select jsonb_build_object(
    'name', o.tgname,
    'keyword', 'TRIGGER',
    'parent', o.tgrelid::int8,
    'from', {pg_trigger} + nullif(o.tgparentid, 0)::int8,
    'def', jsonb_build_object('kind', 'hook', 'sql', pg_get_triggerdef(o.oid), 'enabled', o.tgenabled,
      'on_truncate', o.tgtype & 32 <> 0,
      'shape', hashtextextended(row(o.tgfoid, o.tgtype, o.tgattr, o.tgargs, o.tgqual, o.tgoldtable, o.tgnewtable)::text,
        0)::text)),
  0::oid, o.tgrelid, null::int8[], null::int8[]
where (o.tgconstraint = 0 or exists (select from pg_constraint where oid = o.tgconstraint and contype = 't'))
  and not exists (select from pg_proc p join pg_namespace n on n.oid = pronamespace where p.oid = o.tgfoid
    and nspname ~ {not carried})

-- kind pg_rewrite: o.rulename <> '_RETURN'
select jsonb_build_object(
    'name', o.rulename,
    'keyword', 'RULE',
    'parent', o.ev_class::int8,
    'def', jsonb_build_object('kind', 'hook', 'sql', rtrim(pg_get_ruledef(o.oid), ';'), 'enabled', o.ev_enabled,
      'shape', hashtextextended(row(o.ev_type, o.is_instead, o.ev_qual, o.ev_action)::text, 0)::text)),
  0::oid, o.ev_class, null::int8[], null::int8[]

-- kind pg_policy: true
select jsonb_build_object(
    'name', o.polname,
    'keyword', 'POLICY',
    'parent', o.polrelid::int8,
    'def', jsonb_build_object(
      'kind', 'policy',
      'mode', format('AS %s FOR %s', case when o.polpermissive then 'PERMISSIVE' else 'RESTRICTIVE' end,
        case o.polcmd when 'r' then 'SELECT' when 'a' then 'INSERT' when 'w' then 'UPDATE' when 'd' then 'DELETE'
          else 'ALL' end),
      'roles', array(select case role when 0 then 'public' else pg_get_userbyid(role) end from unnest(o.polroles) role),
      'using', pg_get_expr(o.polqual, o.polrelid),
      'check', pg_get_expr(o.polwithcheck, o.polrelid))),
  0::oid, o.polrelid, null::int8[], null::int8[]

-- kind pg_statistic_ext: true
select jsonb_build_object(
    'name', o.stxname,
    'keyword', 'STATISTICS',
    'parent', o.stxrelid::int8,
    'owner', pg_get_userbyid(o.stxowner),
    'clauses', case when o.stxstattarget >= 0 then jsonb_build_array(jsonb_build_object(
      'key', 'target', 'set', 'SET STATISTICS ' || o.stxstattarget, 'unset', 'SET STATISTICS -1')) end,
    'def', jsonb_build_object('kind', 'statement', 'sql', pg_get_statisticsobjdef(o.oid))),
  o.stxnamespace, o.stxrelid, null::int8[], null::int8[]
