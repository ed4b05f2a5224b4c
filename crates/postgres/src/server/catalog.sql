-- What changes with any DDL on lasting objects, beyond the names and definitions that a snapshot's
-- fingerprint covers. The first row is a digest of it all, and the others are the relations' stamps.
-- $1 is the name of the publication.
with relations as (
  select c.*
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where c.oid >= 16384
    and n.nspname !~ '^(txferry(_cutover_.*|_sandbox_.*)?|information_schema|pg_toast.*|pg_temp.*)$'
), columns as (
  select attrelid, attnum, xmin::text as version
  from pg_attribute where attnum > 0 and attrelid in (select oid from relations)
), listed as (
  select r.prrelid, r.oid, r.xmin::text as version
  from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
  where p.pubname = $1
), stamps as (
  -- A rewrite gives a table new values and sends none. It replaces a row of pg_attribute, unless it
  -- only changes whether the table is logged, which a publication that lists the table forbids.
  select c.oid, hashtextextended(row(
      c.relpersistence, l.oid, l.version, case when l.oid is null then c.relfilenode end)::text, 0)
    # coalesce(a.versions, 0) as stamp
  from relations c
  left join listed l on l.prrelid = c.oid
  left join (
    select attrelid, bit_xor(hashtextextended(row(attnum, version)::text, 0)) as versions
    from columns group by attrelid
  ) a on a.attrelid = c.oid
  where c.relkind in ('r', 'm')
), lines (line) as (
  select row(oid, stamp)::text from stamps
  union all
  select row(oid, relowner, relacl, relrowsecurity, relforcerowsecurity, relreplident, relam,
    reloftype, relispopulated)::text
  from relations
  union all
  select row(attrelid, attnum, version)::text from columns
  union all
  select row(oid, xmin)::text from pg_attrdef where adrelid in (select oid from relations)
  union all
  select row(indexrelid, indisvalid, indisclustered, indisreplident)::text from pg_index
  where indrelid in (select oid from relations)
  union all
  select row(inhrelid, inhparent, xmin)::text from pg_inherits
  where inhrelid in (select oid from relations)
  union all
  select row(seqrelid, xmin)::text from pg_sequence where seqrelid in (select oid from relations)
  union all
  select row(objid, refobjid, refobjsubid)::text from pg_depend
  where classid = 'pg_class'::regclass and objid in (select oid from relations where relkind = 'S')
  union all
  select row(oid, xmin)::text from pg_policy where polrelid in (select oid from relations)
  union all
  select row(oid, nspowner, nspacl)::text from pg_namespace
  where nspname !~ '^(txferry(_cutover_.*|_sandbox_.*)?|pg_toast.*|pg_temp.*)$'
  union all
  select row(t.oid, t.xmin)::text from pg_type t join pg_namespace n on n.oid = t.typnamespace
  where t.oid >= 16384 and n.nspname !~ '^(txferry(_cutover_.*|_sandbox_.*)?|pg_toast.*|pg_temp.*)$'
  union all
  select row(objoid, classoid, objsubid, xmin)::text from pg_description
  where objoid >= 16384 or objoid = 2200
)
select 0::oid, coalesce(bit_xor(hashtextextended(line, 0)), 0) from lines
union all
select oid, stamp from stamps
order by 1
