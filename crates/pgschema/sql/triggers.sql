-- The event triggers. They write nothing for temporary objects, and let no error of theirs reach the user's statement:
-- one becomes a note that stops the load.

create or replace function txferry.stash(body jsonb) returns void language plpgsql as $$
declare
  place tid;
begin
  insert into txferry.pending values (body) returning ctid into place;
  perform set_config('txferry.pending', concat(txferry.setting('txferry.pending', {places}), place, ' '), true);
end $$;

create or replace function txferry.unstash() returns jsonb[] language plpgsql as $$
declare
  places tid[] := string_to_array(rtrim(txferry.setting('txferry.pending', {places})), ' ');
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

create or replace function txferry.failed(tag text, problem text) returns void language plpgsql as $$
begin
  perform txferry.report(format('the source could not record a %s: %s', tag, problem), true);
exception when others then
  null; -- txferry is being dropped.
end $$;

-- Counts how deeply commands are nested. It must not write for DROP INDEX CONCURRENTLY, which would then fail.
create or replace function txferry.command_started() returns event_trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  depth text := current_setting('txferry.depth', true);
begin
  perform set_config('txferry.depth', case when depth ~ '^[0-9]{1,4}$' then depth::int + 1 else 1 end::text, true);
  if tg_tag in ('CREATE EXTENSION', 'ALTER EXTENSION') then
    perform txferry.extension_command_started(tg_tag);
  end if;
end $$;

create or replace function txferry.objects_dropped() returns event_trigger language plpgsql {trusted} as $$
declare
  found_here jsonb;
begin
  if txferry.is_busy() then
    return;
  end if;
  select jsonb_build_object(
      'drops', jsonb_agg(jsonb_build_object('drop', jsonb_build_object(
        'id', case when classid = 1259 then 0 else classid::int8 << 32 end + objid::int8,
        'identity', case when classid in ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_cast'::regclass)
          then object_identity else '' end,
        'index', case when object_type = 'index' then address_names end))
        -- Parts come before their wholes and schemas last, since to the nullifier nothing lies in a dropped object.
        order by object_type ~ '^(index|trigger|rule|policy|statistics object|user mapping)$|constraint' desc,
          object_type = 'schema')
        filter (where is_recorded),
      -- The tables that lost something of their own record, if they are still there.
      'tables', array_agg(distinct case when objsubid <> 0 then objid::int8 else (
          select c.oid::int8 from pg_class c join pg_namespace n on n.oid = c.relnamespace
          where (n.nspname, c.relname) = (address_names[1]::name, address_names[2]::name) limit 1) end)
        filter (where objsubid <> 0 or object_type in ('default value', 'table constraint')),
      'indexes', bool_or(object_type = 'index' and (original or normal)))
  into found_here
  from pg_event_trigger_dropped_objects(), lateral (
    select objsubid = 0 and classid = any ({catalogs}) and object_type <> 'composite type'
      and not (object_type = 'type' and not original and not normal and object_identity like '%[]')
      and not (object_type = 'trigger' and address_names[3] like 'RI\_ConstraintTrigger\_%')) kept (is_recorded)
  where not is_temporary and coalesce(schema_name, address_names[1], '') !~ {not carried}
  having count(*) > 0;
  if found then
    perform txferry.stash(found_here);
  end if;
exception when others then
  perform txferry.failed(tg_tag, sqlerrm);
end $$;

create or replace function txferry.table_rewriting() returns event_trigger language plpgsql {trusted} as $$
declare
  rel oid := pg_event_trigger_table_rewrite_oid();
begin
  if not txferry.is_busy() and exists (select from pg_class c where c.oid = rel and {user relation}) then
    perform txferry.stash(jsonb_build_object(
      'rewritten', rel::int8, 'file', pg_relation_filenode(rel)::int8, 'reason',
        pg_event_trigger_table_rewrite_reason()));
  end if;
exception when others then
  perform txferry.failed(tg_tag, sqlerrm);
end $$;

-- Gives the tables identities that work, and returns those that it changed.
create or replace function txferry.guard_identities(tables oid[], tag text) returns int8[] language plpgsql as $$
declare
  rel oid;
  due "char";
  statements text;
  publication name;
  changed int8[] := '{}';
begin
  foreach rel in array tables loop
    -- Asking for the FULL that txferry has set changes no catalog, so only the statement's text tells of it.
    if tag = 'ALTER TABLE' and exists (select from {changed identity rel} known where ours = 'f') then
      get diagnostics statements = pg_context;
      perform txferry.mark_identity(rel, null) where exists (
        select from regexp_split_to_table(concat(current_query(), ';', statements), ';') statement, pg_class c
        where c.oid = rel and statement ~* 'replica\s+identity\s+full'
          and replace(statement, '""', '"') ~* ('(^|\W)' || regexp_replace(c.relname, '(\W)', '\\\1', 'g') || '\W'));
    end if;
    due := txferry.fix_identity(rel);
    if due = '?' then
      perform txferry.report(format('%s has a virtual generated column and no primary key, so its rows cannot be told '
        'apart; updates and deletes are no longer published', rel::regclass), true);
      for publication in select pubname from pg_publication where pubname like 'txferry\_%'
        and txferry.publishes(substr(pubname, 9), rel) loop
        perform txferry.run(format($f$alter publication %I set (publish = 'insert, truncate')$f$, publication));
      end loop;
    elsif due is not null then
      changed := changed || rel::int8;
    end if;
  end loop;
  return changed;
end $$;

create or replace function txferry.without_identity_index() returns oid[] language plpgsql set enable_seqscan = on as $$
begin
  return array(select oid from pg_class c where relreplident = 'i' and relkind = 'r'
    and not exists (select from pg_index where indrelid = c.oid and indisreplident));
end $$;

-- The tables whose stored values the command may have changed. Generated columns come out the same on the target.
create or replace function txferry.rewritten(pending jsonb[], since int8) returns oid[] language plpgsql as $$
declare
  body jsonb;
  rel oid;
  tables oid[] := '{}';
begin
  foreach body in array pending loop
    rel := (body ->> 'rewritten')::oid;
    if pg_relation_filenode(rel) = (body ->> 'file')::oid then
      perform txferry.stash(body); -- This is a command inside the rewrite.
    elsif (body ->> 'reason')::int & 5 <> 0 or (rel is not null and exists (
      select from pg_attribute a where attrelid = rel and attnum > 0 and attgenerated = '' and not attisdropped
        and {written a}))
    then
      tables := tables || rel;
    end if;
  end loop;
  return tables;
end $$;

-- `extensions` is their state from before a command on one.
create or replace function txferry.send_command(tag text, named int8[], family oid[], pending jsonb[], since int8,
  extensions jsonb) returns void language plpgsql as $$
declare
  drops jsonb := coalesce((select jsonb_agg(one) from unnest(pending) body,
    jsonb_array_elements(nullif(body -> 'drops', 'null')) one), '[]');
  dropped_relations oid[] := txferry.oids(array(select (one #>> '{drop,id}')::int8
    from jsonb_array_elements(drops) one), 0);
  reloads oid[] := txferry.rewritten(pending, since);
  ids int8[] := named;
  extra int8[] := '{}';
  entered oid[] := '{}';
  narrow boolean := false;
  replication txferry.replications;
  rel oid;
  moved record;
  scripted boolean := false;
  departed jsonb := '{}';
  script_ids int8[];
  script_reloads oid[];
  records jsonb[];
begin
  if tag ~ '^(GRANT|REVOKE|DROP OWNED|ALTER DEFAULT|IMPORT|(CREATE|ALTER) OPERATOR)' then
    ids := ids || txferry.written_anywhere(since);
  end if;
  if tag in ('GRANT', 'REVOKE') then
    perform txferry.report(format('%s on %s is not carried', tag, string_agg(name, ', ')), false)
    from (select o.oid::regprocedure::text from pg_proc o where o.oid < 16384 and o.proacl is not null and {written o}
          union all select o.oid::regclass::text from pg_class o where o.oid < 16384 and {written o}) built_in (name)
    having count(*) > 0;
  end if;
  if extensions is not null then
    select * into scripted, script_ids, script_reloads, departed from txferry.extension_changes(extensions);
    ids := ids || script_ids;
    if scripted then
      ids := ids || txferry.written_anywhere(since);
      family := family || txferry.oids(script_ids, 0);
      ids := ids || txferry.guard_identities(script_reloads, tag);
      perform txferry.hold_for_reload(script_reloads, extensions);
      reloads := reloads || script_reloads;
    end if;
  elsif tag in ('CREATE DOMAIN', 'ALTER DOMAIN') then
    ids := ids || array(select {pg_constraint} + oid::int8 from pg_constraint k
      where contypid = any (txferry.oids(named, {pg_type})) and {written k});
  end if;
  if family <> '{}' then
    ids := ids || txferry.written_around(family, since, false);
  end if;
  if tag in ('ALTER TABLE', 'ALTER VIEW') and current_query() ~* 'rename' then
    ids := ids || txferry.views_with_made_up_aliases(family, since);
  end if;
  -- DETACH CONCURRENTLY gives the partition a check in an earlier transaction, which fires no trigger.
  if tag = 'ALTER TABLE' and exists (select from pg_partitioned_table where partrelid = any (family)) then
    ids := ids || array(select {pg_constraint} + k.oid::int8 from pg_class c join pg_constraint k on k.conrelid = c.oid
      where c.oid = any (family) and not c.relispartition and k.contype = 'c' and {written c});
  end if;

  for replication in select * from txferry.replications where ready and (reach <> 'all' or scope -> 'exclude' <> '[]'
    or scope -> 'include' <> '[]') loop
    narrow := true;
    if tag = 'ALTER SCHEMA' then
      extra := array(select txferry.recorded_as(case when classid = 1259 then 0
        else classid::int8 << 32 end + objid::int8) from pg_depend
        where refclassid = 'pg_namespace'::regclass and refobjid = any (txferry.oids(named, {pg_namespace}))
          and classid <> 1259);
    end if;
    foreach rel in array family loop
      moved := txferry.follow_scope(replication, rel);
      if moved.entered and tag not like 'CREATE %' and tag <> 'SELECT INTO' then
        entered := entered || rel;
      elsif moved.unseen and tag not in ('CREATE TABLE', 'CREATE SCHEMA') then
        reloads := reloads || rel;
      end if;
    end loop;
    delete from txferry.members where relid = any (dropped_relations);
  end loop;
  if entered <> '{}' then
    for rel in select oid from pg_class where oid = any (entered) and relkind = 'r' and relpersistence = 'p' loop
      if {old snapshot} then
        raise '% entered a policy in a transaction whose snapshot may lack some of its rows', rel::regclass;
      end if;
      execute format('lock table only %s in share mode', rel::regclass);
    end loop;
    reloads := reloads || entered;
    ids := ids || txferry.written_around(entered, since, true);
    extra := extra || txferry.views_on(entered);
  end if;
  if reloads <> '{}' then
    ids := ids || reloads::int8[];
    reloads := array(select distinct c.oid from pg_class c where c.oid = any (reloads) and relkind = 'r'
      and txferry.publishes(null, c.oid)
      and pg_relation_is_publishable(c.oid)
      and coalesce((select bool_or({wants r.scope c.oid}) from txferry.replications r), true));
  end if;

  if drops <> '[]' then
    perform txferry.mark_identity(dropped, null) from unnest(dropped_relations) dropped;
  end if;
  records := array(
    select case
      when scripted then record || '{"sent": "scripted"}'
      when tag = 'COMMENT' then record || '{"sent": "commented"}'
      when tag = 'ALTER TYPE' and record #>> '{def,kind}' = 'enum' and exists (
          select from pg_enum e where enumtypid = ((record ->> 'id')::int8 & 4294967295)::oid and {written e})
        then jsonb_set(record, '{def,grew}', 'true')
      when tag in ('ALTER TABLE', 'ALTER INDEX') and record #>> '{def,kind}' = 'index'
        then jsonb_set(record, '{def,siblings}', (
          select jsonb_agg(relname) from pg_index join pg_class c on c.oid = indexrelid
            where indrelid = (record ->> 'parent')::oid))
      when tag in ('CREATE MATERIALIZED VIEW', 'REFRESH MATERIALIZED VIEW') and record #>> '{def,relkind}' = 'm'
        then jsonb_set(record, '{def,refresh}', jsonb_build_object('time_zone', current_setting('TimeZone'),
          'digest', case when record #> '{def,populated}' = 'true' then txferry.digest((record ->> 'id')::oid) end))
      when case when record #>> '{def,relkind}' = 'r' then {key unseen (record->>'id')::oid} end
        then jsonb_set(record, '{def,key_unseen}', 'true')
      else record end
    from txferry.records(ids, tag <> 'CREATE EXTENSION') whole, lateral (
      select case when scripted then whole else whole - 'untouched' end
        || jsonb_strip_nulls(jsonb_build_object('former_extension', departed -> (whole ->> 'id')))) sent (record));
  if narrow and tag <> 'COMMENT' then
    records := records || array(select txferry.context(records, array_remove(extra, null)));
  end if;
  if records = '{}' and drops = '[]' then
    return;
  end if;
  perform txferry.note(jsonb_build_object('command', drops || (
    select coalesce(jsonb_agg(jsonb_build_object('put', jsonb_build_object(
      'record', record, 'reloaded', (record ->> 'id')::int8 = any (reloads::int8[])))), '[]')
    from unnest(records) record)));
  foreach rel in array reloads loop
    perform txferry.send_rows(rel);
  end loop;
  if current_setting('txferry.depth', true) = '0' then
    perform set_config('txferry.since', current_setting('txferry.noted'), true);
  end if;
end $$;

create or replace function txferry.command_ended() returns event_trigger language plpgsql {trusted} as $$
declare
  since int8;
  named int8[];
  scripted oid[];
  extensions jsonb;
  unnamed boolean;
  strangers text;
  pending jsonb[];
  family oid[] := '{}';
begin
  begin
    perform set_config('txferry.depth', greatest(txferry.setting('txferry.depth', '^[0-9]{1,4}$')::int - 1, 0)::text,
      true);
    if txferry.is_busy() then
      return;
    end if;
    if tg_tag in ('CREATE EXTENSION', 'ALTER EXTENSION') then
      extensions := txferry.extension_command_ended();
    end if;
    since := coalesce(txferry.setting('txferry.since', '^[0-9]{1,10}$')::int8, -1);
    select array_agg(txferry.recorded_as(case when classid = 1259 then 0 else classid::int8 << 32 end + objid::int8))
        filter (where not in_extension and classid = any ({catalogs})),
      array_agg(objid) filter (where in_extension and classid = 1259),
      bool_or(objid is null and not in_extension),
      string_agg(object_type || ' ' || object_identity, ', ') filter (where not in_extension
        and (command_tag = 'SECURITY LABEL' or (command_tag <> 'REINDEX' and objid < 16384 and objid <> 2200)
          or (object_type = 'type' and exists (
            select from pg_type where oid = objid and (typtype = 'm' or (typelem <> 0 and typarray = 0))))
          or (classid <> all ({catalogs}) and object_type !~ '^(publication|subscription|operator|function)')))
    into named, scripted, unnamed, strangers
    from pg_event_trigger_ddl_commands() where coalesce(schema_name, '') !~ {not carried};
    if scripted is not null or (current_setting('txferry.extension_commands', true) <> ''
      and txferry.extension_commands() <> '{}')
    then
      perform txferry.guard_identities(coalesce(scripted, '{}'), tg_tag);
      return;
    end if;
    pending := txferry.unstash();
    if named is null and pending = '{}' and unnamed is not true and strangers is null and extensions is null then
      return;
    end if;
    if strangers is not null then
      perform txferry.report(format('%s of %s is not carried', tg_tag, strangers), false);
    end if;
    named := coalesce(named, '{}');
    if pending <> '{}' then
      named := named || array(
        select id::int8 from unnest(pending) body, jsonb_array_elements_text(nullif(body -> 'tables', 'null')) id
        union all select (body ->> 'rewritten')::int8 from unnest(pending) body);
      if exists (select from unnest(pending) body where body -> 'indexes' = 'true') then
        named := named || txferry.guard_identities(txferry.without_identity_index(), tg_tag);
      end if;
    end if;
    named := array_remove(named, null);
    if tg_tag = 'ALTER SCHEMA' and exists (select from txferry.replications
      where scope <> '{"include": [], "exclude": []}') then
      family := txferry.family(array(select objid::int8 from pg_depend where classid = 1259
        and refclassid = 'pg_namespace'::regclass and refobjid = any (txferry.oids(named, {pg_namespace}))), tg_tag,
          since);
    elsif tg_tag <> 'COMMENT' then
      family := txferry.family(named, tg_tag, since);
    end if;
    if tg_tag !~ '^(CREATE|ALTER) (INDEX|TRIGGER|VIEW|SEQUENCE)$' then
      named := named || txferry.guard_identities(family, tg_tag);
    end if;
  exception when others then
    perform txferry.failed(tg_tag, sqlerrm);
    return;
  end;
  -- A block of its own, so that a failure here leaves the identities in place.
  begin
    perform txferry.send_command(tg_tag, named, family, pending, since, extensions);
  exception when others then
    perform txferry.failed(tg_tag, sqlerrm);
  end;
end $$;
