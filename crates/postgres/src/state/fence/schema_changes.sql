-- The write fence for schema changes. It lets through those that are txferry's own, that concern
-- temporary objects, or that lie outside the replication's policy.

-- Whether the policy includes a whole schema. txferry fills in the body as a quoted string, since
-- it holds the names of the user's schemas.
create function {schema}.txferry_covers(schema_name text) returns boolean language sql
as {covers};

-- The function of both event triggers.
create function {schema}.txferry_guard_ddl() returns event_trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  is_fenced boolean;
begin
  -- Any user can make this setting, so it counts only for a login that could drop the fence anyway.
  if current_setting('txferry.session', true) = 'on'
    and pg_has_role(session_user, current_user, 'member')
  then
    return;
  end if;

  -- A policy may include single tables too. Those are known by the fence's trigger on them, which
  -- has the same name as this schema.
  if tg_event = 'sql_drop' then
    is_fenced := exists (
      select from pg_event_trigger_dropped_objects() as dropped
      where not dropped.is_temporary
        and (
          (dropped.original and {schema}.txferry_covers(dropped.schema_name))
          -- A trigger's address is its table's schema, its table and its own name.
          or dropped.address_names[3] = '{schema}'));
  else
    is_fenced := exists (
      select from pg_event_trigger_ddl_commands() as command
      where command.schema_name is distinct from 'pg_temp'
        and (
          {schema}.txferry_covers(command.schema_name)
          or (command.classid = 'pg_class'::regclass and exists (
            select from pg_trigger where tgrelid = command.objid and tgname = '{schema}'))));
  end if;

  if is_fenced then
    perform {schema}.txferry_pass();
  end if;
end $$;

create event trigger {schema} on ddl_command_end
  execute function {schema}.txferry_guard_ddl();
create event trigger {schema}_drop on sql_drop
  execute function {schema}.txferry_guard_ddl();
alter event trigger {schema} enable always;
alter event trigger {schema}_drop enable always;
