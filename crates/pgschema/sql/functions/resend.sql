{% from "macros/ids.sql" import every_object %}
{% from "macros/records.sql" import is_text_only %}
{% from "macros/settings.sql" import entry_point %}
-- Sends records when no command has run. txferry calls these from its own session.

-- Sends every record again, for the changes that fire no event trigger.
create or replace function txferry.resend() returns void
language plpgsql {{ entry_point() }} as $$
begin
  perform txferry.note(jsonb_build_object('command', (
    select coalesce(jsonb_agg(jsonb_build_object('put', jsonb_build_object(
      'record', record || jsonb_build_object('sent', case
        when record ->> 'keyword' = 'EVENT TRIGGER' then 'commented'
        else 'again'
      end)))), '[]')
    from txferry.records(array(select id from ({{ every_object() }}) o), false) record)));
end $$;

-- Sends some records again, without the definitions, whose printing could wait for a lock.
create or replace function txferry.resend_names(ids int8[]) returns void
language plpgsql {{ entry_point() }} as $$
begin
  perform txferry.send_changes('[]', array(
    select record || '{"sent": "again"}'
    from txferry.make_records(ids, false, false) record), '{}');
end $$;

-- Sends what records of format 1 lack: the members of extensions with their parts, and the tables
-- whose rows must travel as text.
create or replace function txferry.send_since_format_1() returns void
language plpgsql set enable_seqscan = on as $$
declare
  members int8[] := array(
    select txferry.recorded_as(txferry.object_id(classid, objid)) from pg_depend
    where refclassid = 'pg_extension'::regclass and deptype = 'e' and refobjid >= 16384
      -- The caller may have disabled these for the moment.
      and classid <> 'pg_event_trigger'::regclass);
  textual int8[] := array(
    select distinct attrelid::int8 from pg_attribute join pg_type t on t.oid = atttypid
    where attrelid >= 16384 and (t.typelem = 'tsquery'::regtype or {{ is_text_only("t") }}));
  records jsonb[] := array(
    select txferry.records(
      members || textual || txferry.written_around(txferry.oids(members, 0), 0, true), false));
begin
  if records <> '{}' then
    perform txferry.note(jsonb_build_object('command', (
      select jsonb_agg(jsonb_build_object('put', jsonb_build_object(
        'record', record || jsonb_build_object('sent', case
          when (record ->> 'id')::int8 = any (textual) or record ->> 'keyword' = 'TABLE'
            then 'again'
          else 'changed'
        end))))
      from unnest(records) record)));
  end if;
end $$;
