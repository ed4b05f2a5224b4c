{# A part of record.sql. If the object is a member of an extension, it yields one row: the
   extension's id, whether the object's privileges or owner have changed since the extension's
   script made it, and whether its catalog row and its comment are still the script's. -#}
select
  {{ base("pg_extension") }} + e.oid::int8,
  nullif(k.body -> 'acl', 'null') is distinct from (
      select to_jsonb(initprivs::text[]) from pg_init_privs
      where (objoid, classoid, objsubid) = (own.objid, own.classid, 0) limit 1)
    {#- A trusted extension's script runs as the bootstrap superuser, whose OID is 10. #}
    or coalesce(
      k.body ->> 'owner' not in (pg_get_userbyid(e.extowner), pg_get_userbyid(10)), false),
  {#- A script writes the object and its membership in one command. #}
  d.xmin = o.xmin and d.cmin = o.cmin and not exists (
    select from pg_description comment
    where (objoid, classoid) = (own.objid, own.classid)
      and not comment.xmin = d.xmin and not comment.xmin = e.xmin
    offset 0)
from pg_depend d join pg_extension e on e.oid = d.refobjid
where (d.classid, d.objid, d.deptype) = (own.classid, own.objid, 'e')
limit 1
