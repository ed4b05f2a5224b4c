-- Writes control events, which reach the capture through the WAL of the table txferry.notes.

-- The trigger that keeps everyone but their owner from writing to txferry's tables.
create or replace function txferry.refuse_others() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  if not pg_has_role((select relowner from pg_class where oid = tg_relid limit 1), 'usage') then
    raise 'only txferry writes to the table txferry.%', tg_table_name
      using errcode = 'insufficient_privilege';
  end if;
  return null;
end $$;

-- Sends one control event, and keeps the number of the command that wrote it in txferry.noted. The
-- row is deleted by its ctid, which takes no predicate lock that could fail a SERIALIZABLE
-- transaction.
create or replace function txferry.note(note jsonb) returns void
language plpgsql set enable_seqscan = off as $$
declare
  place tid;
  command text;
begin
  insert into txferry.notes
  values (
    pg_current_xact_id()::text::int8,
    jsonb_build_object('format', {{ format }}, 'note', note)::text)
  returning ctid, cmin::text into place, command;
  delete from txferry.notes where ctid = place;
  perform set_config('txferry.noted', command, true);
end $$;

-- Tells the loader of something that is not carried. It warns, or with `stops_load` it stops.
create or replace function txferry.report(message text, stops_load boolean) returns void
language plpgsql as $$
begin
  perform txferry.note(jsonb_build_object(
    'unsupported', jsonb_build_object('message', message, 'stops_load', stops_load)));
end $$;

-- Reports an event trigger's error, which stops the load rather than the user's statement.
create or replace function txferry.failed(tag text, problem text) returns void
language plpgsql as $$
begin
  perform txferry.report(format('the source could not record a %s: %s', tag, problem), true);
exception when others then
  null; -- txferry is being dropped.
end $$;
