{% from "macros/ids.sql" import catalog_of, oid_of %}
-- Sends one control event with all that a command dropped and changed, and then the rows of each
-- table whose values it changed in a way that logical decoding does not show.

-- The drops that txferry.objects_dropped has stashed, as a JSON array.
create or replace function txferry.stashed_drops(pending jsonb[]) returns jsonb
language plpgsql as $$
begin
  return coalesce((
    select jsonb_agg(one)
    from unnest(pending) body, jsonb_array_elements(nullif(body -> 'drops', 'null')) one), '[]');
end $$;

-- Warns if a GRANT or a REVOKE changed the privileges of built-in functions or relations.
create or replace function txferry.report_built_in_grants(tag text, since int8) returns void
language plpgsql as $$
begin
  perform txferry.report(format('%s on %s is not carried', tag, string_agg(name, ', ')), false)
  from (
    select o.oid::regprocedure::text from pg_proc o
    where o.oid < 16384 and o.proacl is not null and txferry.is_written(o.xmin, o.cmin, since)
    union all
    select o.oid::regclass::text from pg_class o
    where o.oid < 16384 and txferry.is_written(o.xmin, o.cmin, since)
  ) built_in (name)
  having count(*) > 0;
end $$;

-- What a command changed in and around the relations of its family.
create or replace function txferry.changed_in_family(tag text, family oid[], since int8)
returns int8[] language plpgsql as $$
declare
  ids int8[] := array[]::int8[];
  detaching oid[];
begin
  if family <> '{}' then
    ids := txferry.written_around(family, since, false);
    -- Only a lock on the parent keeps a detach from finishing while its partition is being read.
    detaching := txferry.detaching(array(
      select inhrelid from pg_inherits where inhparent = any (family)));
  end if;
  if detaching <> '{}' then
    ids := ids || txferry.written_around(detaching, since, true);
  end if;
  if tag in ('ALTER TABLE', 'ALTER VIEW') and current_query() ~* 'rename' then
    ids := ids || txferry.views_with_made_up_aliases(family, since);
  end if;
  if tag = 'ALTER TABLE'
    and exists (select from pg_partitioned_table where partrelid = any (family))
  then
    ids := ids || txferry.checks_of_detached(family, since);
  end if;
  return ids;
end $$;

-- The records of the objects that a command changed, each with what the target needs to know of how
-- it changed. `scripted` and `departed` are those of txferry.extension_changes.
create or replace function txferry.command_records(
  tag text, ids int8[], since int8, scripted boolean, departed jsonb)
returns jsonb[] language plpgsql as $$
begin
  return array(
    select case
      when scripted then record || '{"sent": "scripted"}'
      when tag = 'COMMENT' then record || jsonb_build_object(
        'sent', 'commented',
        'commented', (select max(objsubid) from pg_event_trigger_ddl_commands()))
      -- The target must commit a new label before it can use it.
      when tag = 'ALTER TYPE' and record #>> '{def,kind}' = 'enum' and exists (
          select from pg_enum e
          where enumtypid = {{ oid_of("(record ->> 'id')::int8") }}
            and txferry.is_written(e.xmin, e.cmin, since))
        then jsonb_set(record, '{def,grew}', 'true')
      -- REINDEX CONCURRENTLY changes an index's OID unseen, so the names of the table's indexes
      -- are needed to tell a renamed index from a new one.
      when tag in ('ALTER TABLE', 'ALTER INDEX') and record #>> '{def,kind}' = 'index'
        then jsonb_set(record, '{def,siblings}', (
          select jsonb_agg(relname) from pg_index join pg_class c on c.oid = indexrelid
          where indrelid = (record ->> 'parent')::oid))
      -- The target refreshes the view itself, in the same time zone, and compares the result.
      when tag in ('CREATE MATERIALIZED VIEW', 'REFRESH MATERIALIZED VIEW')
          and record #>> '{def,relkind}' = 'm'
        then jsonb_set(record, '{def,refresh}', jsonb_build_object(
          'time_zone', current_setting('TimeZone'),
          'digest', case
            when record #> '{def,populated}' = 'true' then txferry.digest((record ->> 'id')::oid)
          end))
      when case
          when record #>> '{def,relkind}' is distinct from 'r' then false
          -- These change no key, and have not locked the table as looking for one would.
          when tag in ('GRANT', 'REVOKE') then txferry.has_old_snapshot()
          else txferry.has_unseen_key((record ->> 'id')::oid)
        end
        then jsonb_set(record, '{def,key_unseen}', 'true')
      else record
    end
    from unnest(txferry.records_of_command(tag, ids, since)) whole, lateral (
      select case when scripted then whole else whole - 'untouched' end
        || jsonb_strip_nulls(jsonb_build_object(
          'former_extension', departed -> (whole ->> 'id'),
          'written_labels', case when whole #>> '{def,kind}' = 'enum' then array(
            select e.oid::int8 from pg_enum e
            where enumtypid = {{ oid_of("(whole ->> 'id')::int8") }}
              and txferry.is_written(e.xmin, e.cmin, since))
          end))
    ) sent (record));
end $$;

-- Sends the control event and the rows of the tables in `reloads`, unless nothing has changed.
create or replace function txferry.send_changes(drops jsonb, records jsonb[], reloads oid[])
returns void language plpgsql as $$
declare
  puts jsonb;
  rel oid;
begin
  if records = '{}' and drops = '[]' then
    return;
  end if;
  select coalesce(jsonb_agg(jsonb_build_object('put', jsonb_build_object(
    'record', record,
    'reloaded', (record ->> 'id')::int8 = any (reloads::int8[])))), '[]')
  into puts from unnest(records) record;
  perform txferry.note(jsonb_build_object('command', drops || puts));
  foreach rel in array reloads loop
    perform txferry.send_rows(rel);
  end loop;
end $$;

-- Whether an index misses this transaction's own version of one of an object's catalog rows. An old
-- snapshot shows two versions if another transaction has replaced the row in between, and of two on
-- one page an index leads only to the older.
create or replace function txferry.hides_own_changes(id int8) returns boolean
language plpgsql as $$
declare
  place record;
  is_hidden boolean;
begin
  for place in
    select {{ catalog_of("id") }}::regclass as catalog, 'oid' as key
    where {{ catalog_of("id") }} <> 'pg_user_mapping'::regclass
    union all
    values
      ('pg_attribute'::regclass, 'attrelid'), ('pg_constraint', 'conrelid'),
      ('pg_index', 'indrelid'), ('pg_sequence', 'seqrelid'), ('pg_enum', 'enumtypid'),
      ('pg_description', 'objoid')
  loop
    execute format($q$
      with seen as materialized (select ctid as at, xmax as deleter from %1$s where %2$I = $1)
      select exists (
        select from seen, currtid2(%1$L, case when txferry.is_gone(deleter) then at end) newest
        where newest not in (select at from seen)
          and exists (select from %1$s where ctid = newest))$q$, place.catalog, place.key)
    into is_hidden using {{ oid_of("id") }};
    exit when is_hidden;
  end loop;
  return is_hidden;
end $$;

-- The objects of a command whose own changes an index misses.
create or replace function txferry.hidden_objects(family oid[], records jsonb[]) returns int8[]
language plpgsql as $$
begin
  return array(
    select id from (
      select unnest(family)::int8 union select (r ->> 'id')::int8 from unnest(records) r
    ) ids (id)
    where txferry.hides_own_changes(id));
end $$;

-- As txferry.command_records, without any index, so that each version of a row is found. That reads
-- the catalogs through for each column, and so is kept for small ones.
create or replace function txferry.records_by_scans(
  tag text, ids int8[], family oid[], since int8)
returns jsonb[] language plpgsql
set plan_cache_mode = force_custom_plan
set enable_seqscan = on
set enable_indexscan = off
set enable_indexonlyscan = off
set enable_bitmapscan = off as $$
begin
  return txferry.command_records(
    tag, ids || txferry.changed_in_family(tag, family, since), since, false, '{}');
end $$;

-- Has the objects read again that a command names, but could make no record of. An old snapshot
-- does not show those that were made since. And an invalid index may be valid before the command
-- commits.
create or replace function txferry.report_unseen(
  tag text, named int8[], family oid[], records jsonb[], hidden int8[])
returns void language plpgsql as $$
declare
  unseen int8[];
begin
  if tag ~ '^(ALTER|COMMENT)' then
    unseen := array(
      select unnest(named) except select (record ->> 'id')::int8 from unnest(records) record);
  end if;
  if unseen <> '{}' and not txferry.has_old_snapshot() then
    unseen := array(
      select indexrelid::int8 from pg_index
      where indexrelid = any (txferry.oids(unseen, 0)) and not indisvalid);
  elsif txferry.has_old_snapshot() then
    unseen := unseen || hidden || array(
      select rel::int8 from unnest(family) rel
      where not exists (select from pg_class where oid = rel));
  end if;
  if unseen <> '{}' then
    perform txferry.report_objects(
      format('%s ran on an object that it could not see', tag), unseen);
  end if;
end $$;

-- Finds all that a command changed, and sends it. Where that needs a lock which the command does
-- not hold, it fails after a wait that is just long enough for autovacuum to give way.
--   named: the ids of the objects that the command names.
--   family: the relations that it may have changed.
--   pending: what the earlier triggers of the command have stashed.
--   extensions: for a command on an extension, txferry.extension_state from before it.
create or replace function txferry.send_command(
  tag text, named int8[], family oid[], pending jsonb[], since int8, extensions jsonb)
returns void language plpgsql set lock_timeout = '1200ms' as $$
declare
  drops jsonb := txferry.stashed_drops(pending);
  dropped_relations oid[] := txferry.oids(
    array(select (one #>> '{drop,id}')::int8 from jsonb_array_elements(drops) one), 0);
  ids int8[] := named; -- The objects whose records are sent.
  reloads oid[] := txferry.rewritten(pending, since); -- The tables whose rows are sent.
  extra int8[] := array[]::int8[]; -- The objects that only a narrow scope may lack.
  scripted boolean := false;
  departed jsonb := '{}'::jsonb;
  script_ids int8[];
  script_reloads oid[];
  scopes record;
  records jsonb[];
  hidden int8[] := array[]::int8[];
begin
  -- Find the changed objects that the command does not name.
  if tag ~ '^(GRANT|REVOKE|DROP OWNED|ALTER DEFAULT|IMPORT|(CREATE|ALTER) OPERATOR)' then
    -- An event trigger may be disabled only for the moment, and nothing would tell of its return.
    ids := ids || array(
      select id from unnest(txferry.written_anywhere(since)) id
      where id >> 32 <> 'pg_event_trigger'::regclass::oid::int8);
  end if;
  if tag in ('GRANT', 'REVOKE') then
    perform txferry.report_built_in_grants(tag, since);
  end if;
  if extensions is not null then
    select * into scripted, script_ids, script_reloads, departed
    from txferry.extension_changes(extensions);
    ids := ids || script_ids;
    if scripted then
      ids := ids || txferry.written_anywhere(since);
      family := family || txferry.oids(script_ids, 0);
      ids := ids || txferry.guard_identities(script_reloads, tag);
      perform txferry.hold_for_reload(script_reloads, extensions);
      reloads := reloads || script_reloads;
    end if;
  elsif tag in ('CREATE DOMAIN', 'ALTER DOMAIN') then
    ids := ids || txferry.written_domain_constraints(named, since);
  end if;
  ids := ids || txferry.changed_in_family(tag, family, since);

  -- A relation that enters a scope is sent whole, with its parts and the views on it.
  scopes := txferry.follow_scopes(tag, family, dropped_relations);
  reloads := reloads || scopes.unseen;
  if scopes.narrow and tag = 'ALTER SCHEMA' then
    extra := txferry.objects_in_schemas(named);
  end if;
  if scopes.entered <> '{}' then
    perform txferry.hold_entered(scopes.entered);
    reloads := reloads || scopes.entered;
    ids := ids || txferry.written_around(scopes.entered, since, true);
    extra := extra || txferry.views_on(scopes.entered);
  end if;
  if reloads <> '{}' then
    ids := ids || reloads::int8[];
    reloads := txferry.replicated_tables(reloads);
  end if;

  if drops <> '[]' then
    perform txferry.mark_identity(dropped, null) from unnest(dropped_relations) dropped;
  end if;
  records := txferry.command_records(tag, ids, since, scripted, departed);
  if extensions is null and txferry.has_old_snapshot() then
    hidden := txferry.hidden_objects(family, records);
  end if;
  -- Reading an object again takes a snapshot, which waits for every open writer.
  if hidden <> '{}' and not scopes.narrow and cardinality(ids) <= 50
    and pg_relation_size('pg_attribute') + pg_relation_size('pg_depend') < 4 << 20
  then
    records := txferry.records_by_scans(tag, ids, family, since);
    hidden := array[]::int8[];
  end if;
  if scopes.narrow and tag <> 'COMMENT' then
    records := records || array(select txferry.context(records, array_remove(extra, null)));
  end if;
  perform txferry.send_changes(
    drops, txferry.with_names(txferry.with_detaches_finished(records)), reloads);
  if extensions is null then
    perform txferry.report_unseen(tag, named, family, records, hidden);
  end if;
  if family <> '{}' then
    perform txferry.report_unpublished(family);
  end if;
  if tag = 'ALTER TYPE' then
    perform txferry.watch_retyped(named, since);
  end if;
end $$;

-- All the objects that a command has changed, after txferry.send_command has failed on it. Null if
-- they cannot be told for sure, or if the publications cannot be brought up to date.
create or replace function txferry.objects_to_read_again(
  tag text, named int8[], family oid[], pending jsonb[], since int8)
returns int8[] language plpgsql set lock_timeout = '1200ms' as $$
declare
  dropped int8[];
begin
  if tag ~ '^(DROP OWNED|IMPORT|(CREATE|ALTER) (EXTENSION|OPERATOR)|CREATE SCHEMA)' then
    return null;
  elsif tag ~ '^(GRANT|REVOKE|ALTER DEFAULT)' then
    named := named || txferry.written_anywhere(since);
  elsif tag = 'ALTER SCHEMA' then
    named := named || txferry.objects_in_schemas(named);
  end if;
  dropped := array(
    select (one #>> '{drop,id}')::int8
    from jsonb_array_elements(txferry.stashed_drops(pending)) one);
  perform txferry.follow_scopes(tag, family, txferry.oids(dropped, 0));
  perform txferry.report_unpublished(family);
  return named || family::int8[] || dropped;
exception when others then
  return null;
end $$;
