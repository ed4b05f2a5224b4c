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

-- Sends one control event. Its id is random, since the key's index would look through all the
-- deleted rows that had the same one. The row is deleted by its ctid, which takes no predicate lock
-- that could fail a SERIALIZABLE transaction.
create or replace function txferry.note(note jsonb) returns void
language plpgsql set enable_seqscan = off as $$
declare
  place tid;
begin
  insert into txferry.notes
  values (
    uuid_hash_extended(gen_random_uuid(), 0),
    jsonb_build_object('format', {{ format }}, 'note', note)::text)
  returning ctid into place;
  delete from txferry.notes where ctid = place;
end $$;

-- Tells the loader of something that is not carried. It warns, or with `stops_load` it stops.
create or replace function txferry.report(message text, stops_load boolean) returns void
language plpgsql as $$
begin
  perform txferry.note(jsonb_build_object(
    'unsupported', jsonb_build_object('message', message, 'stops_load', stops_load)));
end $$;

-- Tells the loader that it must read these objects again, or stop if it cannot. Without objects it
-- stops.
create or replace function txferry.report_objects(message text, objects int8[]) returns void
language plpgsql as $$
begin
  perform txferry.note(jsonb_build_object('unsupported', jsonb_build_object(
    'message', message,
    'stops_load', true,
    'objects', array(select distinct id from unnest(objects) id where id is not null))));
end $$;

-- Reports an event trigger's error, so that the user's statement can go on. `objects` holds all
-- that the command has changed, or is null if that is not known.
--
-- If even the report fails, as it does in a transaction that has been made read-only, then so does
-- the statement. Otherwise it would go unrecorded.
create or replace function txferry.failed_on(tag text, problem text, objects int8[]) returns void
language plpgsql as $$
declare
  reason text;
begin
  perform txferry.report_objects(
    format('the source could not record a %s: %s', tag, problem), objects);
exception
  when undefined_table or undefined_function or invalid_schema_name then
    null; -- txferry is being dropped.
  when serialization_failure then
    -- These reasons, which no locale translates, say that the transaction can never commit.
    get stacked diagnostics reason = pg_exception_detail;
    if reason !~ 'during conflict (in|out) checking' then
      raise;
    end if;
end $$;

-- The same, for an error that stops the load.
create or replace function txferry.failed(tag text, problem text) returns void
language plpgsql as $$
begin
  perform txferry.failed_on(tag, problem, null);
end $$;
