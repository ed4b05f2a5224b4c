{% from "macros/ids.sql" import base, oid_of %}
-- Objects' ids, which macros/ids.sql describes.

-- The id of the object with this OID in this catalog.
create or replace function txferry.object_id(classid oid, objid oid) returns int8
language sql immutable
return case when classid = 'pg_class'::regclass then 0 else classid::int8 << 32 end + objid::int8;

-- The OIDs in those of the ids that belong to one catalog, which is given by its base.
create or replace function txferry.oids(ids int8[], base int8) returns oid[]
language plpgsql immutable as $$
declare
  id int8;
  oids oid[] := array[]::oid[];
begin
  foreach id in array ids loop
    if id >> 32 = base >> 32 then
      oids := array_append(oids, (id - base)::oid);
    end if;
  end loop;
  return oids;
end $$;

-- The id of the catalog row that an object's record is made from. A key is recorded as its index, a
-- NOT NULL constraint as its table or domain, and a row type as its relation.
create or replace function txferry.recorded_as(id int8) returns int8
language plpgsql stable as $$
begin
  if id >> 32 = {{ base("pg_constraint") }} >> 32 then
    return (
      select case
        when contype in ('p', 'u', 'x') then conindid::int8
        when contype <> 'n' then id
        when contypid = 0 then conrelid::int8
        else {{ base("pg_type") }} + contypid::int8
      end
      from pg_constraint where oid = {{ oid_of("id") }} limit 1);
  elsif id >> 32 = {{ base("pg_type") }} >> 32 then
    return coalesce(
      (select nullif(typrelid, 0)::int8 from pg_type where oid = {{ oid_of("id") }} limit 1), id);
  end if;
  return id;
end $$;
