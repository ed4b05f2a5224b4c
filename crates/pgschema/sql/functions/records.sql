{% from "macros/ids.sql" import base, oid_of, rows_of %}
{% from "macros/settings.sql" import DEFINITION_SETTINGS, set_clauses %}
-- Makes records, with the queries that the first copy uses. Each kind of object has a function of
-- its own, so that a session plans only the queries that it needs.

{% for kind in kinds %}
create or replace function txferry.{{ kind.function }}(wanted oid[], all_members boolean)
returns setof jsonb language plpgsql as $kind$
begin
  return query
  {%- with oids = "wanted", all_members = "all_members" %}
  {%- include "records/record.sql" %}
  {%- endwith %};
end $kind$;
{% endfor %}

-- The records of the objects with these ids. records/record.sql explains `all_members`.
create or replace function txferry.records(ids int8[], all_members boolean) returns setof jsonb
language plpgsql {{ set_clauses(DEFINITION_SETTINGS) }} as $$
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
      return query select txferry.{{ kind.function }}(wanted, all_members);
    end if;
  end if;
  {%- endfor %}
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
