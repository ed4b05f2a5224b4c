{# A part of record.sql. It yields the ids of the objects that this one cannot be created without
   (needs), and of those that only its defaults refer to (uses). A default can be set later. -#}
select array_agg(distinct id) filter (where not soft), array_agg(distinct id) filter (where soft)
from (
  select top.id,
    piece.soft or (k.body ->> 'keyword' = 'DOMAIN' and d.refclassid = 'pg_proc'::regclass)
  from (select unnest(own.ids), false union all select unnest(k.defaults), true) piece (id, soft)
  cross join lateral (
    select refclassid, refobjid from pg_depend
    where classid = {{ catalog_of("piece.id") }} and objid = {{ oid_of("piece.id") }}
      and refobjid >= 16384 and refclassid <> 'pg_namespace'::regclass
      and (deptype = 'n' or (deptype = 'a' and k.body ->> 'keyword' <> 'SEQUENCE'))
    offset 0) d
  {#- A dependency on an array counts as one on its element, one on a row type as one on its table,
      and one on an extension's member as one on the extension. #}
  cross join lateral (
    with recursive up (classid, objid, depth) as (
      select d.refclassid, d.refobjid, 0
      union all
      select u.refclassid, u.refobjid, depth + 1
      from up, lateral (
        select * from pg_depend
        where (classid, objid, objsubid) = (up.classid, up.objid, 0) offset 0) u
      where depth < 6 and (u.deptype = 'e' or (u.deptype = 'i'
        and (up.classid <> 'pg_class'::regclass or u.refclassid = 'pg_type'::regclass))))
    select case classid
      when 'pg_class'::regclass then objid::int8
      when 'pg_constraint'::regclass then (
        select max(conindid::int8) from pg_constraint where oid = objid)
      else (classid::int8 << 32) + objid::int8
    end
    from up order by depth desc limit 1) top (id)
) found (id, soft)
where id not in (0, coalesce((k.body ->> 'id')::int8, {{ id }}))
