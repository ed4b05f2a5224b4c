{% from "macros/ids.sql" import base, recorded_catalogs %}
{% from "macros/scope.sql" import UNCARRIED_SCHEMAS, is_user_relation %}
{% from "macros/settings.sql" import entry_point %}
-- The four event triggers. They write nothing for temporary objects. An error of theirs does not
-- reach the user's statement: it becomes a control event.

-- On ddl_command_start: counts how deeply commands are nested. It must write nothing for DROP INDEX
-- CONCURRENTLY, which would then fail.
create or replace function txferry.command_started() returns event_trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  depth text := current_setting('txferry.depth', true);
begin
  perform set_config(
    'txferry.depth', case when depth ~ '^[0-9]{1,4}$' then depth::int + 1 else 1 end::text, true);
  if tg_tag in ('CREATE EXTENSION', 'ALTER EXTENSION') then
    perform txferry.extension_command_started(tg_tag);
  elsif tg_tag = 'ALTER PUBLICATION' then
    perform txferry.publication_command_started();
  elsif tg_tag = 'ALTER TYPE' then
    -- Altering an enum runs no user's code, which could change this setting.
    perform set_config(
      'txferry.label_updates', pg_stat_get_xact_tuples_updated('pg_enum'::regclass)::text, true);
  end if;
end $$;

-- On sql_drop: stashes what the command has dropped.
--   drops: a change for each dropped object that has a record.
--   tables: the tables that lost a column, a default or a constraint, if they are still there.
--   indexes: whether an index was dropped that may have been the identity of a table that remains.
create or replace function txferry.objects_dropped() returns event_trigger
language plpgsql {{ entry_point() }} as $$
declare
  found_here jsonb;
begin
  if txferry.is_busy() then
    return;
  end if;
  if tg_tag = 'ALTER PUBLICATION' then
    perform txferry.report_publication_drops();
  end if;
  select jsonb_build_object(
    'drops', jsonb_agg(
      jsonb_build_object('drop', jsonb_build_object(
        'id', txferry.object_id(classid, objid),
        'identity', case
          when classid in ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_cast'::regclass)
            then object_identity
          else ''
        end,
        'index', case when object_type = 'index' then address_names end))
      -- Parts come before their wholes, and schemas last, because the nullifier expects no event
      -- inside an object that has been dropped.
      order by
        object_type ~ '^(index|trigger|rule|policy|statistics object|user mapping)$|constraint'
          desc,
        object_type = 'schema'
    ) filter (where is_recorded),
    'tables', array_agg(
      distinct case when objsubid <> 0 then objid::int8 else (
        select c.oid::int8 from pg_class c join pg_namespace n on n.oid = c.relnamespace
        where (n.nspname, c.relname) = (address_names[1]::name, address_names[2]::name)
        limit 1) end
    ) filter (where objsubid <> 0 or object_type in ('default value', 'table constraint')),
    'indexes', bool_or(object_type = 'index' and (original or normal)))
  into found_here
  from pg_event_trigger_dropped_objects(), lateral (
    -- A column, a composite type's row in pg_class, an array type and a foreign key's trigger have
    -- no records of their own.
    select objsubid = 0 and classid = any ({{ recorded_catalogs() }})
      and object_type <> 'composite type'
      and not (object_type = 'type' and not original and not normal and object_identity like '%[]')
      and not (object_type = 'trigger' and address_names[3] like 'RI\_ConstraintTrigger\_%')
  ) kept (is_recorded)
  where not is_temporary and coalesce(schema_name, address_names[1], '') !~ {{ UNCARRIED_SCHEMAS }}
  having count(*) > 0;
  if found then
    perform txferry.stash(found_here);
  end if;
exception when others then
  perform txferry.failed(tg_tag, sqlerrm);
end $$;

-- On table_rewrite: stashes the table that is about to be rewritten, its present file, and why.
create or replace function txferry.table_rewriting() returns event_trigger
language plpgsql {{ entry_point() }} as $$
declare
  rel oid := pg_event_trigger_table_rewrite_oid();
begin
  if not txferry.is_busy()
    and exists (select from pg_class c where c.oid = rel and {{ is_user_relation("c") }})
  then
    perform txferry.stash(jsonb_build_object(
      'rewritten', rel::int8,
      'file', pg_relation_filenode(rel)::int8,
      'reason', pg_event_trigger_table_rewrite_reason()));
  end if;
exception when others then
  perform txferry.failed_on(tg_tag, sqlerrm, array[rel::int8]);
end $$;

-- What the server says of the command that has just ended. Each is null if there is none.
--   named: the ids of the objects that it names.
--   scripted: the relations that it names, if it is a part of an extension's script.
--   unnamed: true if it changed something without naming it, as GRANT does.
--   uncarried: the names of the objects whose change no record shows.
create or replace function txferry.command_objects(
  out named int8[], out scripted oid[], out unnamed boolean, out uncarried text)
language plpgsql as $$
begin
  select
    array_agg(txferry.recorded_as(txferry.object_id(classid, objid)))
      filter (where not in_extension and classid = any ({{ recorded_catalogs() }})),
    array_agg(objid) filter (where in_extension and classid = 'pg_class'::regclass),
    bool_or(objid is null and not in_extension),
    string_agg(object_type || ' ' || object_identity, ', ') filter (where not in_extension and (
      command_tag = 'SECURITY LABEL'
      -- The object is built in, and is not the schema public.
      or (command_tag <> 'REINDEX' and objid < 16384 and objid <> 2200)
      -- The object is a multirange or an array, which the server makes for another type.
      or (object_type = 'type' and exists (
        select from pg_type
        where oid = objid and (typtype = 'm' or (typelem <> 0 and typarray = 0))))
      or (classid <> all ({{ recorded_catalogs() }})
        and object_type !~ '^(publication|subscription|operator|function)')))
  into named, scripted, unnamed, uncarried
  from pg_event_trigger_ddl_commands()
  where coalesce(schema_name, '') !~ {{ UNCARRIED_SCHEMAS }};
end $$;

-- The tables that the earlier triggers have stashed as having lost a part or been rewritten. The
-- array may hold nulls.
create or replace function txferry.stashed_tables(pending jsonb[]) returns int8[]
language plpgsql as $$
begin
  return array(
    select id::int8
    from unnest(pending) body, jsonb_array_elements_text(nullif(body -> 'tables', 'null')) id
    union all
    select (body ->> 'rewritten')::int8 from unnest(pending) body);
end $$;

-- The relations that a command may have changed. Renaming a schema can move all of its relations
-- into a narrow scope or out of one.
create or replace function txferry.command_family(tag text, named int8[], since int8) returns oid[]
language plpgsql as $$
begin
  if tag = 'ALTER SCHEMA'
    and exists (select from txferry.replications where scope <> '{"include": [], "exclude": []}')
  then
    named := array(
      select objid::int8 from pg_depend
      where classid = 'pg_class'::regclass and refclassid = 'pg_namespace'::regclass
        and refobjid = any (txferry.oids(named, {{ base("pg_namespace") }})));
  elsif tag = 'COMMENT' then
    return array[]::oid[];
  end if;
  return txferry.family(named, tag, since);
end $$;

-- On ddl_command_end: gives the command's tables identities that work, and then sends what it
-- changed. These are two blocks, so that a failure to send leaves the identities in place.
create or replace function txferry.command_ended() returns event_trigger
language plpgsql {{ entry_point() }} as $$
declare
  depth int;
  callers text;
  height int;
  extensions jsonb;
  since int8;
  objects record;
  pending jsonb[];
  named int8[];
  family oid[];
begin
  begin
    depth := txferry.setting('txferry.depth', '^[0-9]{1,4}$')::int;
    perform set_config('txferry.depth', greatest(depth - 1, 0)::text, true);
    if txferry.is_busy() then
      return;
    end if;
    objects := txferry.command_objects();
    -- The command may have called a user's function, which may have changed the settings.
    if num_nonnulls(objects.named, objects.scripted, nullif(objects.unnamed, false)) > 0
      or tg_tag ~ '(EXTENSION|PUBLICATION)$'
    then
      perform txferry.own_place();
    end if;
    if tg_tag in ('CREATE EXTENSION', 'ALTER EXTENSION') then
      extensions := txferry.extension_command_ended();
    end if;

    -- Nothing is sent during an extension's script, but the script may update its new tables.
    if objects.scripted is not null or txferry.extension_commands() <> '{}' then
      perform txferry.guard_identities(coalesce(objects.scripted, '{}'), tg_tag);
      return;
    end if;

    pending := txferry.unstash();
    if tg_tag in ('CREATE PUBLICATION', 'ALTER PUBLICATION') then
      perform txferry.report_publication_changes(tg_tag, pending);
    end if;
    if objects.named is null and objects.unnamed is not true and objects.uncarried is null
      and pending = '{}' and extensions is null
    then
      return;
    end if;
    if objects.uncarried is not null then
      perform txferry.report(format('%s of %s is not carried', tg_tag, objects.uncarried), false);
    end if;

    get diagnostics callers = pg_context;
    height := octet_length(callers) - octet_length(replace(callers, E'\n', ''));
    since := txferry.sent_until(height);
    named := coalesce(objects.named, '{}');
    if pending <> '{}' then
      named := named || txferry.stashed_tables(pending);
      if txferry.has_old_snapshot() then
        named := named || txferry.reveal_keyless();
      end if;
      if exists (select from unnest(pending) body where body -> 'indexes' = 'true') then
        named := named || txferry.guard_identities(txferry.without_identity_index(), tg_tag);
      end if;
    end if;
    named := array_remove(named, null);
    family := txferry.command_family(tg_tag, named, since);
    if tg_tag !~ '^(CREATE|ALTER) (INDEX|TRIGGER|VIEW|SEQUENCE)$' then
      named := named || txferry.guard_identities(family, tg_tag);
    end if;
  exception when others then
    -- The user's own limit has ended a wait. Going on could leave a table that refuses UPDATE.
    if sqlstate in ('55P03', '40P01') and family is not null then
      raise;
    end if;
    perform txferry.failed(tg_tag, sqlerrm);
    return;
  end;

  begin
    perform txferry.send_command(tg_tag, named, family, pending, since, extensions);
    -- The next command inside the same outer one may need what that one has made.
    if coalesce(depth, 1) <= 1 then
      perform txferry.mark_sent(height);
    end if;
  exception when others then
    perform txferry.failed_on(
      tg_tag, sqlerrm, txferry.objects_to_read_again(tg_tag, named, family, pending, since));
  end;
end $$;
