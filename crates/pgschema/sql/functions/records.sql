{% from "macros/ids.sql" import base, catalog_of, oid_of, rows_of %}
{% from "macros/settings.sql" import DEFINITION_SETTINGS, set_clauses %}
-- Makes records, with the queries that the first copy uses. Each kind of object has a function of
-- its own, so that a session plans only the queries that it needs.

{% for kind in kinds %}
create or replace function txferry.{{ kind.function }}(
  wanted oid[], all_members boolean, prints boolean)
returns setof jsonb language plpgsql as $kind$
begin
  return query
  {%- with oids = "wanted", all_members = "all_members", prints = "prints", in_trigger = true %}
  {%- include "records/record.sql" %}
  {%- endwith %};
end $kind$;
{% endfor %}

-- The records of the objects with these ids. records/record.sql explains the other parameters.
create or replace function txferry.make_records(ids int8[], all_members boolean, prints boolean)
returns setof jsonb language plpgsql {{ set_clauses(DEFINITION_SETTINGS) }} as $$
declare
  catalogs int8[] := array(select distinct id >> 32 from unnest(ids) id);
  wanted oid[];
begin
  {%- for kind in kinds %}
  if {{ base(kind.catalog) }} >> 32 = any (catalogs) then
    wanted := txferry.oids(ids, {{ base(kind.catalog) }});
    if exists (
      select from {{ rows_of(kind.catalog) }} o where o.oid = any (wanted) and ({{ kind.filter }}))
    then
      return query select txferry.{{ kind.function }}(wanted, all_members, prints);
    end if;
  end if;
  {%- endfor %}
end $$;

-- The same, with their definitions.
create or replace function txferry.records(ids int8[], all_members boolean) returns setof jsonb
language plpgsql as $$
begin
  return query select txferry.make_records(ids, all_members, true);
end $$;

-- The same, or null if another transaction has locked a table that one of the definitions names.
create or replace function txferry.records_at_once(ids int8[], all_members boolean) returns jsonb[]
language plpgsql set lock_timeout = '1ms' as $$
begin
  return array(select txferry.make_records(ids, all_members, true));
exception when lock_not_available then
  return null;
end $$;

-- Adds to each record the present names of the objects that its definitions may name, since another
-- transaction can rename those before this one commits.
create or replace function txferry.with_names(records jsonb[]) returns jsonb[]
language plpgsql {{ set_clauses(DEFINITION_SETTINGS) }} as $$
begin
  return array(
    select record || coalesce((
      select jsonb_build_object('names', jsonb_agg(jsonb_build_array(id, name)))
      from jsonb_array_elements_text(jsonb_build_array(record -> 'id', record -> 'parent')
          || coalesce(record -> 'needs', '[]') || coalesce(record -> 'uses', '[]')) listed,
        lateral (select listed::int8) ids (id),
        lateral (select case {{ catalog_of("id") }}
          when 'pg_class'::regclass then {{ oid_of("id") }}::regclass::text
          when 'pg_type'::regclass then {{ oid_of("id") }}::regtype::text
          when 'pg_proc'::regclass then {{ oid_of("id") }}::regproc::text
          when 'pg_collation'::regclass then {{ oid_of("id") }}::regcollation::text
        end) names (name)
      where id is not null and name is not null
      having count(*) > 0), '{}')
    from unnest(records) record);
end $$;

-- Whether the target has a record of the object whose definitions the command has left as they are.
-- It has none of an untouched member of an extension, or of a view that has just entered a scope.
create or replace function txferry.keeps_definitions(tag text, record jsonb, since int8)
returns boolean language plpgsql as $$
declare
  rel oid := {{ oid_of("(record ->> 'id')::int8") }};
begin
  if record ? 'extension' then
    return false;
  elsif tag in ('GRANT', 'REVOKE', 'COMMENT', 'ALTER INDEX') then
    return true;
  end if;
  return tag in ('ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TABLE')
    and record #>> '{def,relkind}' in ('v', 'm')
    and exists (
      select from pg_class c where oid = rel and txferry.is_written(c.xmin, c.cmin, since))
    and not exists (
      select from pg_attribute a where attrelid = rel and txferry.is_written(a.xmin, a.cmin, since))
    and not exists (
      select from txferry.members m
      where relid = rel and txferry.is_written(m.xmin, m.cmin, since));
end $$;

-- The records of a command's objects. GRANT and its like lock no table, so they must not wait for
-- one: a definition that cannot be printed at once is left out, if the target has it already.
create or replace function txferry.records_of_command(tag text, ids int8[], since int8)
returns jsonb[] language plpgsql as $$
declare
  all_members boolean := tag <> 'CREATE EXTENSION';
  records jsonb[] := txferry.records_at_once(ids, all_members);
  id int8;
  record jsonb;
begin
  if records is not null then
    return records;
  end if;
  foreach id in array array(select distinct unnest(ids)) loop
    if txferry.records_at_once(array[id], all_members) is null then
      record := (select txferry.make_records(array[id], all_members, false));
      if txferry.keeps_definitions(tag, record, since) then
        records := array_append(records, record);
        ids := array_remove(ids, id);
      end if;
    end if;
  end loop;
  return array(select txferry.records(ids, all_members)) || records;
end $$;

-- The records that a replication with a narrow scope may lack: those with the ids in `extra`, and
-- all that these and `records` need, however indirectly.
create or replace function txferry.context(records jsonb[], extra int8[]) returns setof jsonb
language plpgsql as $$
declare
  seen int8[] := array(select (record ->> 'id')::int8 from unnest(records) record);
  ids int8[];
begin
  loop
    ids := array(
      select (record ->> 'schema')::int8 from unnest(records) record
      union
      -- A relation counts only if a table needs it, as it does its parent, or if it is a sequence.
      select id::int8
      from unnest(records) record, jsonb_array_elements_text(
        coalesce(record -> 'needs', '[]')
        || coalesce(record -> 'uses', '[]')
        || coalesce(record #> '{def,parents}', '[]')) id
      where record #>> '{def,kind}' <> 'foreign_key'
        and id is distinct from record ->> 'parent'
        and (id::int8 > 4294967295
          or record #>> '{def,relkind}' in ('r', 'p', 'f')
          or exists (select from pg_sequence where seqrelid = {{ oid_of("id::int8") }}))
      union
      select {{ base("pg_constraint") }} + k.oid::int8 from unnest(records) record, pg_constraint k
      where record ->> 'keyword' = 'DOMAIN' and k.contypid = {{ oid_of("(record ->> 'id')::int8") }}
      union
      select unnest(extra)
      except
      select unnest(seen || null::int8));
    exit when ids = '{}';
    seen := seen || ids;
    records := array(
      select txferry.records(array(select txferry.recorded_as(id) from unnest(ids) id), false));
    return query select record || '{"sent": "context"}' from unnest(records) record;
  end loop;
end $$;
