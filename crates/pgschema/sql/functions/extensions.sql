{% from "macros/scope.sql" import is_owned, is_user_relation %}
{% from "macros/settings.sql" import entry_point %}
-- CREATE EXTENSION and ALTER EXTENSION.
--
-- The target runs an extension's script itself. So nothing is sent while the script runs here, and
-- the rows that it writes are passed over. When it has ended, all that it changed is sent as one
-- command, followed by the whole of each table that it wrote to.

-- The places in txferry.pending of the commands on extensions that are under way, outermost first.
-- If they began before an upgrade, a setting lists them.
create or replace function txferry.extension_commands() returns tid[]
language plpgsql set enable_seqscan = off as $$
declare
  own tid := txferry.known_place();
  places tid[];
begin
  if own is not null then
    select nullif(scripts, '{}') into places from txferry.transactions where ctid = own;
  end if;
  if places is not null then
    return places;
  end if;
  places := string_to_array(
    rtrim(txferry.list_of_places('txferry.extension_commands')), ' ')::tid[];
  if places is null then
    return array[]::tid[];
  end if;
  return array(
    select place from unnest(places) with ordinality listed (place, depth)
    where (select body ? 'extensions_before' from txferry.pending where ctid = place)
    order by depth);
end $$;

-- Remembers the places that txferry.extension_commands is to return.
create or replace function txferry.keep_extension_commands(places tid[]) returns void
language plpgsql as $$
declare
  place tid := txferry.own_place();
begin
  update txferry.transactions set scripts = places where ctid = place returning ctid into place;
  perform set_config('txferry.place', place::text, true);
end $$;

-- Each extension's version and schema, each member's extension, and how often this session has
-- written to each table.
create or replace function txferry.extension_state() returns jsonb
language plpgsql set enable_seqscan = on as $$
begin
  return jsonb_build_object(
    'extensions', (
      select jsonb_object_agg(oid::text, array[extversion, extnamespace::text]) from pg_extension),
    'members', (
      select jsonb_object_agg(txferry.object_id(classid, objid)::text, extname)
      from pg_depend join pg_extension e on e.oid = refobjid
      where refclassid = 'pg_extension'::regclass and deptype = 'e'),
    'writes', case when current_setting('track_counts')::boolean then (
      select jsonb_object_agg(c.oid::text, writes)
      from pg_class c, lateral (
        select pg_stat_get_xact_tuples_inserted(c.oid)
          + pg_stat_get_xact_tuples_updated(c.oid)
          + pg_stat_get_xact_tuples_deleted(c.oid)) counted (writes)
      where c.relkind = 'r' and writes > 0 and {{ is_user_relation("c") }})
    else (
      -- Without the counts, each table that is locked for writing counts as written again.
      select jsonb_object_agg(c.oid::text, clock_timestamp())
      from pg_locks join pg_class c on c.oid = relation
      where pid = pg_backend_pid() and mode = 'RowExclusiveLock'
        and c.relkind = 'r' and {{ is_user_relation("c") }})
    end);
end $$;

-- Remembers that a command on an extension is under way. The outermost one also keeps the state
-- from before it, and tells the capture that a script begins.
create or replace function txferry.extension_command_started(tag text) returns void
language plpgsql {{ entry_point() }} as $$
declare
  around tid[];
  place tid;
begin
  perform txferry.own_place();
  around := txferry.extension_commands();
  insert into txferry.pending
  values (jsonb_build_object(
    'extensions_before', case when around = '{}' then txferry.extension_state() end))
  returning ctid into place;
  perform txferry.keep_extension_commands(around || place);
  if around = '{}' then
    perform txferry.note('"script_begin"');
  end if;
exception when others then
  perform txferry.failed(tag, sqlerrm);
end $$;

-- Returns the state from before the command, or null if the command is a part of a script.
create or replace function txferry.extension_command_ended() returns jsonb
language plpgsql as $$
declare
  places tid[] := txferry.extension_commands();
  before jsonb;
begin
  delete from txferry.pending where ctid = places[cardinality(places)]
  returning body -> 'extensions_before' into before;
  perform txferry.keep_extension_commands(places[:cardinality(places) - 1]);
  if cardinality(places) = 1 then
    perform txferry.note('"script_end"');
    return before;
  end if;
  return null;
end $$;

-- What a command on an extension has changed since the state `before`.
--   scripted: the server did more than add or remove a member, and the target's will do the same.
--   ids: the objects that have joined or left an extension, and the relations of one whose script
--     ran.
--   reloads: the tables whose rows are to replace the target's.
--   departed: the former extension of each object that has left one.
create or replace function txferry.extension_changes(
  before jsonb, out scripted boolean, out ids int8[], out reloads oid[], out departed jsonb)
language plpgsql as $$
declare
  after jsonb := txferry.extension_state();
  updated oid[] := array(
    select key::oid from jsonb_each(nullif(after -> 'extensions', 'null'))
    where value -> 0 is distinct from before -> 'extensions' -> key -> 0);
  relations oid[] := array(
    select objid from pg_depend
    where (refclassid, deptype, classid) = ('pg_extension'::regclass, 'e', 'pg_class'::regclass)
      and refobjid = any (updated));
begin
  reloads := relations || array(
    select key::oid from jsonb_each(nullif(after -> 'writes', 'null'))
    where value is distinct from before -> 'writes' -> key);
  scripted := after -> 'extensions' <> before -> 'extensions' or reloads <> '{}';
  select coalesce(jsonb_object_agg(key, value), '{}') into departed
  from jsonb_each(nullif(before -> 'members', 'null'))
  where not after -> 'members' ? key;
  ids := reloads::int8[] || array(
    select txferry.recorded_as(id::int8) from (
      select jsonb_object_keys(departed)
      union all
      select key from jsonb_each(nullif(after -> 'members', 'null'))
      where not scripted and not before -> 'members' ? key
    ) moved (id));
end $$;

-- Keeps other transactions from writing to an extension's tables that are about to be sent whole,
-- since those writes would be lost. It waits for them, since a failure here would stop the load.
create or replace function txferry.hold_for_reload(tables oid[], before jsonb) returns void
language plpgsql set lock_timeout = 0 as $$
declare
  rel oid;
begin
  for rel in
    select oid from pg_class c
    where oid = any (tables) and relkind = 'r' and relpersistence = 'p' and {{ is_owned("c") }}
  loop
    execute format('lock table only %s in share mode', rel::regclass);
    if txferry.has_old_snapshot() and before -> 'members' ? rel::text then
      perform txferry.report(
        format('the extension of %1$s was updated under an old snapshot, which may lack some of '
          'its rows; run `txferry resync %1$s`', rel::regclass),
        false);
    end if;
  end loop;
end $$;
