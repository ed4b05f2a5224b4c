{% from "macros/ids.sql" import base %}
{% from "macros/settings.sql" import entry_point %}
-- Changes to a type that alter how its values are printed: a renamed enum label, and an attribute
-- that a composite type gains or loses.
--
-- Such a command locks no table. So another transaction can write a row before it, and commit after
-- it. That row is decoded in the old form, and reaches a target that has the new type.

-- Has txferry.outwait_writers run at the commit, if the command may have made such a change.
create or replace function txferry.watch_retyped(named int8[], since int8) returns void
language plpgsql as $$
declare
  types oid[] := array(
    select enumtypid from pg_enum e
    where enumtypid = any (txferry.oids(named, {{ base("pg_type") }}))
      and txferry.is_written(e.xmin, e.cmin, since)
      -- A new label is no update.
      and (pg_stat_get_xact_tuples_updated('pg_enum'::regclass)::text
          is distinct from current_setting('txferry.label_updates', true)
        or not current_setting('track_counts')::boolean)
    union
    select reltype from pg_class c join pg_attribute a on attrelid = c.oid
    where c.oid = any (txferry.oids(named, 0)) and relkind = 'c'
      and txferry.is_written(a.xmin, a.cmin, since)
      -- A renamed attribute leaves the values as they are printed.
      and (attisdropped or txferry.is_written(c.xmin, c.cmin, since)));
  place tid;
begin
  if types <> '{}' then
    place := txferry.own_place();
    update txferry.transactions set retyped = types where ctid = place returning ctid into place;
    perform set_config('txferry.place', place::text, true);
  end if;
end $$;

-- The replicated tables that hold values of these types, however deep inside other types.
create or replace function txferry.tables_holding(types oid[]) returns oid[]
language plpgsql as $$
begin
  return txferry.replicated_tables(array(
    with recursive holder (classid, objid) as (
      select 'pg_type'::regclass::oid, unnest(types)
      union
      select above.* from holder, lateral (
        select classid, objid from pg_depend
        where (refclassid, refobjid) = (holder.classid, holder.objid)
          and holder.classid = 'pg_type'::regclass
          and classid in ('pg_type'::regclass, 'pg_class'::regclass)
        union all
        select 'pg_type'::regclass::oid, reltype from pg_class
        where oid = holder.objid and holder.classid = 'pg_class'::regclass) above)
    select objid from holder where classid = 'pg_class'::regclass));
end $$;

-- Whether no other transaction has written to the table, or will before this one ends. It waits a
-- moment for those that are about to end.
create or replace function txferry.is_clear_of_writers(rel oid) returns boolean
language plpgsql set lock_timeout = '100ms' as $$
begin
  execute format('lock table only %s in share mode', rel::regclass);
  return true;
exception when lock_not_available or deadlock_detected or insufficient_privilege then
  return false;
end $$;

-- Whether another transaction may be rewriting the table, and so sending its rows as text.
create or replace function txferry.is_held_whole(rel oid) returns boolean
language plpgsql as $$
begin
  return exists (
    select from pg_locks
    where relation = rel and mode = 'AccessExclusiveLock' and granted
      and pid is distinct from pg_backend_pid());
end $$;

-- The tables in which the loader cannot replace a former form of these types' values. It can only
-- where an enum is a column's own type.
create or replace function txferry.tables_hiding(types oid[]) returns oid[]
language plpgsql as $$
begin
  return txferry.tables_holding(array(
    select oid from pg_type where oid = any (types) and typtype <> 'e'
    union all
    select coalesce(reltype, objid) from pg_depend
    left join pg_class c on classid = 'pg_class'::regclass and c.oid = objid
    where refclassid = 'pg_type'::regclass and refobjid = any (types)
      and classid in ('pg_type'::regclass, 'pg_class'::regclass)));
end $$;

-- A deferred trigger on txferry.transactions. It keeps writers away from the types' tables for the
-- instant of the commit, and reports those tables that a writer is still at work on.
create or replace function txferry.outwait_writers() returns trigger
language plpgsql {{ entry_point() }} as $$
declare
  deadline timestamptz := clock_timestamp() + interval '500 ms';
  busy int8[] := array[]::int8[];
  hiding oid[];
  message text;
  rel oid;
begin
  foreach rel in array txferry.tables_holding(new.retyped) loop
    -- The tables that have been locked keep their writers waiting meanwhile.
    if clock_timestamp() > deadline or not txferry.is_clear_of_writers(rel) then
      busy := busy || rel::int8;
    end if;
  end loop;
  if busy = '{}' then
    return null;
  end if;
  message := format(
    'the type %s was altered while another transaction wrote to a table that uses it',
    array_to_string(new.retyped::regtype[], ', '));
  hiding := txferry.tables_hiding(new.retyped);
  if exists (
    select from unnest(busy) id where id::oid = any (hiding) or txferry.is_held_whole(id::oid))
  then
    perform txferry.report_objects(message, busy);
  else
    perform txferry.note(jsonb_build_object('unsupported', jsonb_build_object(
      'message', message,
      'stops_load', true,
      'objects', busy,
      'relabeled', array(select {{ base("pg_type") }} + one::int8 from unnest(new.retyped) one))));
  end if;
  return null;
exception when others then
  perform txferry.failed('ALTER TYPE', sqlerrm);
  return null;
end $$;
