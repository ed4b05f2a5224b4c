-- Pieces that the other files name in braces. $1 and $2 are the words that follow the name.

-- fragment alone
0::oid, null::int8[], null::int8[]

-- fragment name
format('%s.%I', $1::regnamespace, $2)

-- fragment id
(case when $1 = 1259 then 0 else $1::int8 << 32 end + $2::int8)

-- fragment routine
(select format('%s.%I', p.pronamespace::regnamespace, p.proname) from pg_proc p where p.oid = $1 limit 1)

-- fragment operator
(select format('OPERATOR(%s.%s)', p.oprnamespace::regnamespace, p.oprname) from pg_operator p where p.oid = $1 limit 1)

-- fragment members
select {pg_amop} + m.oid::int8 as id, m.amopfamily as family, d.refclassid, d.refobjid,
  format('OPERATOR %s (%s, %s)', amopstrategy, amoplefttype::regtype, amoprighttype::regtype) as slot,
  concat('OPERATOR ', amopstrategy, ' ', amopopr::regoperator,
    (select ' FOR ORDER BY ' || {name opfnamespace opfname} from pg_opfamily
      where oid = amopsortfamily limit 1)) as item
from pg_amop m join pg_depend d on (d.classid, d.objid) = ('pg_amop'::regclass, m.oid)
union all
select {pg_amproc} + m.oid::int8, m.amprocfamily, d.refclassid, d.refobjid, slot, slot || ' '
  || amproc::regprocedure::text
from pg_amproc m join pg_depend d on (d.classid, d.objid) = ('pg_amproc'::regclass, m.oid),
  format('FUNCTION %s (%s, %s)', amprocnum, amproclefttype::regtype, amprocrighttype::regtype) slot

-- fragment users options
(select array_agg(option) from unnest($1) option where option !~ '^pg_')

-- fragment text only
(t.typsend = 0 or t.typreceive = 0
  -- These hold OIDs, or cannot always read their own binary form.
  or (t.oid < 16384 and (t.typname like 'reg%' or t.typname in ('tsquery', 'int2vector', 'oidvector')))
  -- Another version of an extension can give its composite types other attributes.
  or (t.typtype = 'c' and exists (
    select from pg_depend where (classid, objid, deptype) = ('pg_type'::regclass, t.oid, 'e') offset 0)))

-- fragment names one row
(i.indisvalid and i.indimmediate and not exists (
  select from pg_attribute where attrelid = i.indrelid and attnum = any (i.indkey[0:i.indnkeyatts - 1])
    and attgenerated {since 18}= 'v'{else}<> ''{end}))

-- fragment workable identity
(select case
    when $2 = 'd' and has_key then 'd'
    when $2 = 'i' and has_index then 'i'
    when not exists (select from pg_attribute where attrelid = $1 and attgenerated = 'v' and not attisdropped) then 'f'
    when has_key then 'd' end::"char"
  from (select bool_or(i.indisprimary), bool_or(i.indisreplident) from pg_index i where i.indrelid = $1
    and {names one row})
    indexes (has_key, has_index))

-- fragment covers
exists (
  select from (select $2 union select relid::oid from pg_partition_ancestors($2)) lineage (oid)
  join pg_class named on named.oid = lineage.oid
  join pg_namespace home on home.oid = named.relnamespace,
  jsonb_array_elements($1) policy
  where policy ->> 'db' = home.nspname and coalesce(policy ->> 'table' = named.relname, true))

-- fragment wants
(($1 -> 'include' = '[]' or {covers ($1->'include') $2}) and not {covers ($1->'exclude') $2})

-- fragment user relation
(c.oid >= 16384 and (select nspname !~ {not carried} from pg_namespace where oid = c.relnamespace limit 1))

-- fragment not carried
'^(txferry(_cutover_.*)?|information_schema|pg_toast.*|pg_temp.*)$'

-- fragment short-lived
-- Whether one of the objects with the ids $1 needs a temporary one, and so goes with its session, unseen by any trigger.
exists (
  with recursive above (classid, objid) as (
    select coalesce(nullif(id >> 32, 0), 1259)::oid, (id & 4294967295)::oid from unnest($1) id
    union
    select d.refclassid, d.refobjid from above, lateral (
      select * from pg_depend where (classid, objid, objsubid) = (above.classid, above.objid, 0) offset 0) d
    where d.refobjid >= 16384)
  select from above where classid = 'pg_namespace'::regclass
    and (objid = pg_my_temp_schema() or pg_is_other_temp_schema(objid)))

-- fragment users path
-- The search_path under which users' functions find what they name without its schema. It is the session's default.
-- An application may set its own, so then come the schemas of the functions that run when rows are written or a view is
-- refreshed, and those of extensions.
(with called (schema) as (
  select p.pronamespace from pg_depend d join pg_proc p on p.oid = d.refobjid join pg_language l on l.oid = p.prolang
  where d.refclassid = 'pg_proc'::regclass and d.refobjid >= 16384 and l.lanname not in ('c', 'internal')
    and p.prosqlbody is null and case d.classid
      when 'pg_attrdef'::regclass then exists (
        select from pg_attrdef e join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
        where e.oid = d.objid and attgenerated <> '' offset 0)
      when 'pg_rewrite'::regclass then exists (
        select from pg_rewrite r join pg_class c on c.oid = ev_class where r.oid = d.objid and relkind = 'm' offset 0)
      else d.classid in ('pg_class'::regclass, 'pg_constraint'::regclass, 'pg_statistic_ext'::regclass) end)
select concat_ws(', ', nullif(reset_val, ''), (
    select string_agg(quote_ident(nspname), ', ' order by nspname) from pg_namespace
    where oid in (table called union select extnamespace from pg_extension where exists (table called))
      and nspname !~ '^pg_' and quote_ident(nspname) <> all (regexp_split_to_array(reset_val, ' *, *'))))
  from pg_settings where name = 'search_path')

-- fragment user mappings
(select umid as oid, '0'::xid as xmin, '0'::cid as cmin, '(0,0)'::tid as ctid, * from pg_user_mappings)

-- fragment written
(age($1.xmin) <= 0 and txferry.wrote($1.xmin, $1.cmin, since))

-- fragment changed identity
(select substr(e.enumlabel, 1, 1)::"char" as own, substr(e.enumlabel, 2, 1)::"char" as ours,
  nullif(substr(e.enumlabel, 3), '')::oid as own_index
  from pg_type mark join pg_enum e on e.enumtypid = mark.oid
  where mark.typname = ('identity_' || $1)::name and mark.typnamespace = to_regnamespace('txferry') limit 1)

-- fragment old snapshot
(current_setting('transaction_isolation') <> 'read committed')

-- fragment key unseen
case when {old snapshot} then exists (
  select from pg_get_replica_identity_index($1) newest where newest is not null and not exists (select from pg_index
    where indexrelid = newest))
  or (to_regtype('txferry.identity_' || $1) is not null and not exists {changed identity $1}) end

-- fragment places
'^(\([0-9]{1,9},[0-9]{1,4}\) )+$'

-- fragment trusted
security definer set search_path = pg_catalog, pg_temp set jit = off set plan_cache_mode = force_generic_plan
set standard_conforming_strings = on set enable_seqscan = off set enable_indexscan = on set enable_nestloop = on
set max_parallel_workers_per_gather = 0 set client_min_messages = error

-- fragment settings
set datestyle = 'ISO, MDY' set intervalstyle = postgres set extra_float_digits = 3 set bytea_output = hex
set lc_monetary = 'C' set timezone = 'UTC' set xmlbinary = base64

-- fragment quoting
set quote_all_identifiers = on set standard_conforming_strings = on
