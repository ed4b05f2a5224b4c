-- The record of each object of one catalog whose OID is in $1. {kind} is a query of relations.sql or objects.sql.
-- An extension's member has one only if it is a relation or a schema, if it may not be as its script made it, or if $2.
--
-- Under REPEATABLE READ a transaction can see both its own version of a row and an older one: the newest counts.
select distinct on (o.oid) jsonb_strip_nulls(jsonb_build_object(
    'format', {format},
    'id', {base} + o.oid::int8,
    'stamps', array[hashtext(o.xmin::text || o.ctid::text)],
    'schema', {pg_namespace} + nullif(k.namespace, 0)::int8,
    'schema_name', n.nspname,
    'comment', (select description from pg_description where (objoid, classoid, objsubid) = (o.oid, {class}, 0)
                order by age(xmin) limit 1),
    'extension', member.extension,
    'regranted', nullif(member.regranted, false),
    'untouched', nullif(member.unwritten and not member.regranted, false),
    'needs', nullif(array_remove(needed.needs || member.extension, null), '{}'),
    'uses', needed.uses) || k.body || coalesce(tied.clauses, '{}'))
from {catalog} o
cross join lateral (
{kind}
) k (body, namespace, whole, pieces, defaults)
left join pg_namespace n on n.oid = k.namespace
-- A composite type is read from pg_class, but its privileges and its membership are those of its row in pg_type.
cross join lateral (
  select case when k.body ? 'id' then 'pg_type'::regclass::oid else {class} end,
    coalesce((k.body ->> 'id')::int8 & 4294967295, o.oid::int8)::oid,
    k.pieces || ({base} + o.oid::int8)
) own (classid, objid, ids)
left join lateral (
  select {pg_extension} + e.oid::int8,
    nullif(k.body -> 'acl', 'null') is distinct from (
        select to_jsonb(initprivs::text[]) from pg_init_privs
        where (objoid, classoid, objsubid) = (own.objid, own.classid, 0) limit 1)
      -- A trusted extension's script runs as the bootstrap superuser.
      or coalesce(k.body ->> 'owner' not in (pg_get_userbyid(e.extowner), pg_get_userbyid(10)), false),
    -- A script writes the object and its membership in one command.
    d.xmin = o.xmin and d.cmin = o.cmin and not exists (
      select from pg_description comment where (objoid, classoid) = (own.objid, own.classid)
        and not comment.xmin = d.xmin and not comment.xmin = e.xmin offset 0)
  from pg_depend d join pg_extension e on e.oid = d.refobjid
  where (d.classid, d.objid, d.deptype) = (own.classid, own.objid, 'e') limit 1
) member (extension, regranted, unwritten) on true
cross join lateral (
  select case when count(*) > 0 then jsonb_build_object('clauses', coalesce(nullif(k.body -> 'clauses', 'null'), '[]')
    || jsonb_agg(jsonb_build_object('key', tie, 'set', tie, 'unset', 'NO ' || tie, 'late', true) order by tie)) end
  from pg_depend d, lateral (
    select format('DEPENDS ON EXTENSION %I', extname) from pg_extension where oid = d.refobjid limit 1) ties (tie)
  where (d.classid, d.objid, d.deptype) = ({class}, o.oid, 'x')
) tied (clauses)
cross join lateral (
  select array_agg(distinct id) filter (where not soft), array_agg(distinct id) filter (where soft)
  from (
    select top.id, piece.soft or (k.body ->> 'keyword' = 'DOMAIN' and d.refclassid = 'pg_proc'::regclass)
    from (select unnest(own.ids), false union all select unnest(k.defaults), true) piece (id,
      soft)
    cross join lateral (
      select refclassid, refobjid from pg_depend
      where classid = coalesce(nullif(piece.id >> 32, 0), 1259)::oid and objid = (piece.id & 4294967295)::oid
        and refobjid >= 16384 and refclassid <> 'pg_namespace'::regclass
        and (deptype = 'n' or (deptype = 'a' and k.body ->> 'keyword' <> 'SEQUENCE'))
      offset 0) d
    -- An array stands for its element, a row type for its table, an extension's object for the extension.
    cross join lateral (
      with recursive up (classid, objid, depth) as (
        select d.refclassid, d.refobjid, 0
        union all
        select u.refclassid, u.refobjid, depth + 1
        from up, lateral (select * from pg_depend where (classid, objid, objsubid) = (up.classid, up.objid,
          0) offset 0) u
        where depth < 6
          and (u.deptype = 'e' or (u.deptype = 'i' and (up.classid <> 1259 or u.refclassid = 'pg_type'::regclass))))
      select case classid
        when 1259 then objid::int8
        when 'pg_constraint'::regclass then (select max(conindid::int8) from pg_constraint where oid = objid)
        else (classid::int8 << 32) + objid::int8 end
      from up order by depth desc limit 1) top (id)
  ) found (id, soft)
  where id not in (0, coalesce((k.body ->> 'id')::int8, {base} + o.oid::int8))
) needed (needs, uses)
where o.oid = any ($1) and (o.oid >= 16384 or {base} + o.oid::int8 = {pg_namespace} + 2200) and ({filter})
  and coalesce(n.nspname !~ {not carried}, true)
  and (k.whole = 0 or (select bool_and({user relation}) from pg_class c where c.oid = k.whole))
  and (k.body ->> 'keyword' = 'TABLE' or not {short-lived own.ids})
  and (member.extension is null or $2 or member.regranted or not member.unwritten
    or {class} in ('pg_class'::regclass, 'pg_namespace'::regclass))
order by o.oid, age(o.xmin)
