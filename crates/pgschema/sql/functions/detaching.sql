{% from "macros/ids.sql" import base, oid_of %}
-- Partitions whose DETACH CONCURRENTLY is under way, or was interrupted.
--
-- The catalogs still show such a partition as attached, yet commands on its parent pass over it. On
-- the target they would not. So the event triggers record it as if the detach had finished.

-- Those of the relations that are being detached.
create or replace function txferry.detaching(relations oid[]) returns oid[]
language plpgsql as $$
begin
  return array(
    select inhrelid from pg_inherits where inhrelid = any (relations) and inhdetachpending);
end $$;

-- The record of such a partition or of one of its parts, as it will be after the detach. Null for a
-- trigger that the detach drops.
create or replace function txferry.as_detached(record jsonb, partition oid) returns jsonb
language plpgsql as $$
declare
  origins jsonb := coalesce(record #> '{def,parents}', '[]') || coalesce(record -> 'from', '[]');
begin
  if record ->> 'keyword' = 'TRIGGER' and record ? 'from' then
    return null;
  end if;
  record := (record - 'from') #- '{def,inherited}' #- '{def,borrowed}';
  record := jsonb_set(record, '{needs}', (
    select coalesce(jsonb_agg(id), '[]') from jsonb_array_elements(record -> 'needs') id
    where not origins @> id));
  if (record ->> 'id')::int8 <> partition::int8 then
    return record;
  end if;
  return jsonb_set(record #- '{def,parents}' #- '{def,bound}', '{def,columns}', (
    select coalesce(jsonb_agg(
      (one - array['inherited', 'borrowed', 'identity'])
        #- '{not_null,inherited}' #- '{not_null,borrowed}'
      order by place), '[]')
    from jsonb_array_elements(record #> '{def,columns}') with ordinality columns (one, place)));
end $$;

-- The records, with those of detaching partitions as they will be.
create or replace function txferry.with_detaches_finished(records jsonb[]) returns jsonb[]
language plpgsql as $$
declare
  partitions oid[] := txferry.detaching(txferry.oids(
    array(select coalesce(record ->> 'parent', record ->> 'id')::int8 from unnest(records) record),
    {{ base("pg_class") }}));
begin
  if partitions = '{}' then
    return records;
  end if;
  return array_remove(array(
    select case
      when whole = any (partitions::int8[]) then txferry.as_detached(record, {{ oid_of("whole") }})
      else record
    end
    from unnest(records) record,
      lateral (select coalesce(record ->> 'parent', record ->> 'id')::int8) part_of (whole)), null);
end $$;
