-- What the event triggers remember from one call to the next within a transaction.
--
-- Any user can set a txferry.* setting, even in the middle of a command, from a function that the
-- command calls. So a setting is read only through a pattern, and holds nothing that must be
-- believed. What matters is kept in the transaction's row of txferry.transactions, which no user
-- can write to:
--   stashed: what one trigger has left for a later one of the same command.
--   scripts: the places in txferry.pending of the commands on extensions that are under way.
--   marks: how far the transaction's changes have been sent. See txferry.sent_until.
--   retyped: the types that a command has altered under any writers. See retyped.sql.
--
-- A row's ctid is here called its place. The setting txferry.place only saves the search for it.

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

-- The place of this transaction's row, if the setting still names it.
create or replace function txferry.known_place() returns tid
language plpgsql set enable_seqscan = off as $$
declare
  place tid := txferry.setting('txferry.place', '^\([0-9]{1,9},[0-9]{1,4}\)$')::tid;
begin
  if place is null then
    return null;
  end if;
  return (
    select case when xid = pg_current_xact_id_if_assigned() and started = now() then place end
    from txferry.transactions where ctid = place);
end $$;

-- The place of this transaction's row, which is made if there is none. ON CONFLICT finds it without
-- the predicate lock by which a query could fail a SERIALIZABLE transaction. The rows of ended
-- transactions are removed under READ COMMITTED alone, for the same reason.
create or replace function txferry.own_place() returns tid
language plpgsql as $$
declare
  place tid := txferry.known_place();
begin
  if place is not null then
    return place;
  end if;
  if current_setting('transaction_isolation') = 'read committed' then
    delete from txferry.transactions where ctid = any (array(
      select ctid from txferry.transactions
      where xid < pg_current_xact_id() for update skip locked));
  end if;
  insert into txferry.transactions values (pg_current_xact_id(), now())
  on conflict (xid, started) do update set marks = transactions.marks
  returning ctid into place;
  perform set_config('txferry.place', place::text, true);
  return place;
end $$;

-- Leaves something for the trigger at the end of the command.
create or replace function txferry.stash(body jsonb) returns void
language plpgsql as $$
declare
  place tid := txferry.own_place();
begin
  update txferry.transactions set stashed = array_append(stashed, body) where ctid = place
  returning ctid into place;
  perform set_config('txferry.place', place::text, true);
end $$;

-- Takes all that has been stashed. A command that began before an upgrade has its stash in
-- txferry.pending, at the places that a setting lists.
create or replace function txferry.unstash() returns jsonb[]
language plpgsql as $$
declare
  place tid := txferry.known_place();
  former tid[] := string_to_array(rtrim(txferry.list_of_places('txferry.pending')), ' ')::tid[];
  bodies jsonb[];
begin
  if place is not null then
    select stashed into bodies from txferry.transactions where ctid = place;
  end if;
  if bodies <> '{}' then
    update txferry.transactions set stashed = '{}' where ctid = place returning ctid into place;
    perform set_config('txferry.place', place::text, true);
  end if;
  if former is not null then
    with taken as (
      delete from txferry.pending
      where ctid = any (former) and body ?| array['drops', 'rewritten'] returning body)
    select bodies || array_agg(body) into bodies from taken;
    perform set_config('txferry.pending', '', true);
  end if;
  return coalesce(bodies, '{}');
end $$;

-- The number of the transaction's last command up to which all changes have been sent, or -1.
--
-- A command that runs inside another leaves the outer one's changes unsent. So each mark holds, in
-- its upper half, the height of the stack of calls under which it was made. An inner command's
-- stack is always higher, and a command believes no mark from higher than its own.
create or replace function txferry.sent_until(height int) returns int8
language plpgsql as $$
declare
  place tid := txferry.known_place();
begin
  if place is null then
    return -1;
  end if;
  return coalesce((
    select max(mark & 4294967295) from txferry.transactions, unnest(marks) mark
    where ctid = place and mark >> 32 <= height), -1);
end $$;

-- Notes that all changes until now have been sent. The first update yields the command's number.
create or replace function txferry.mark_sent(height int) returns void
language plpgsql as $$
declare
  place tid := txferry.own_place();
  command int8;
begin
  update txferry.transactions
  set marks = array(select mark from unnest(marks) mark where mark >> 32 < height)
  where ctid = place returning ctid, cmin::text::int8 into place, command;
  update txferry.transactions set marks = marks || ((height::int8 << 32) + command)
  where ctid = place returning ctid into place;
  perform set_config('txferry.place', place::text, true);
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
