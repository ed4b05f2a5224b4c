-- What the event triggers remember from one call to the next within a command.
--
-- Any user can set a txferry.* setting. So a setting is read only through a pattern, and holds
-- nothing that must be believed. What matters is kept in a row of txferry.pending, which no user
-- can write to, and the setting holds that row's ctid, here called its place.

-- A setting's value, or null unless it matches the pattern.
create or replace function txferry.setting(name text, pattern text) returns text
language plpgsql stable as $$
begin
  return case when current_setting(name, true) ~ pattern then current_setting(name, true) end;
end $$;

-- A setting that lists places, each followed by a space. Null if it holds anything else.
create or replace function txferry.list_of_places(name text) returns text
language sql stable
return txferry.setting(name, '^(\([0-9]{1,9},[0-9]{1,4}\) )+$');

-- Leaves something for the trigger at the end of the command.
create or replace function txferry.stash(body jsonb) returns void
language plpgsql as $$
declare
  place tid;
begin
  insert into txferry.pending values (body) returning ctid into place;
  perform set_config(
    'txferry.pending', concat(txferry.list_of_places('txferry.pending'), place, ' '), true);
end $$;

-- Takes all that has been stashed.
create or replace function txferry.unstash() returns jsonb[]
language plpgsql as $$
declare
  places tid[] := string_to_array(rtrim(txferry.list_of_places('txferry.pending')), ' ')::tid[];
  bodies jsonb[];
begin
  if current_setting('txferry.pending', true) <> '' then
    perform set_config('txferry.pending', '', true);
  end if;
  if places is not null then
    with taken as (delete from txferry.pending where ctid = any (places) returning body)
    select array_agg(body) into bodies from taken;
  end if;
  return coalesce(bodies, '{}');
end $$;

-- Runs DDL of txferry's own. Its event triggers pass over it, and the user's ordinary ones do not
-- fire if the role may set session_replication_role.
create or replace function txferry.run(ddl text) returns void
language plpgsql set enable_seqscan = off as $$
declare
  place tid;
  is_quiet boolean := false;
begin
  insert into txferry.pending values ('"busy"') returning ctid into place;
  perform set_config('txferry.busy', place::text, true);
  if current_setting('session_replication_role') = 'origin'
    and exists (select from pg_event_trigger where evtenabled = 'O')
  then
    begin
      set local session_replication_role = replica;
      is_quiet := true;
    exception when insufficient_privilege then
      null;
    end;
  end if;
  execute ddl;
  if is_quiet then
    set local session_replication_role = origin;
  end if;
  perform set_config('txferry.busy', '', true);
  delete from txferry.pending where ctid = place;
end $$;

-- Whether the present command was started by txferry.run.
create or replace function txferry.is_busy() returns boolean
language plpgsql set enable_seqscan = off as $$
declare
  place tid := txferry.setting('txferry.busy', '^\([0-9]{1,9},[0-9]{1,4}\)$')::tid;
begin
  if place is null then
    return false;
  end if;
  return exists (select from txferry.pending where ctid = place and body = '"busy"');
end $$;
