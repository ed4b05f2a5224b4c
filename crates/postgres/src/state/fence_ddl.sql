-- Schema changes pass the same gate, unless they are temporary, outside the policy, or txferry's own.
-- The body of txferry_covers comes as a quoted string, since it holds the names of schemas.
create function {schema}.txferry_covers(schema_name text) returns boolean language sql as {covers};

create function {schema}.txferry_guard_ddl() returns event_trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if current_setting('txferry.session', true) = 'on' then
    return;
  elsif tg_event = 'sql_drop' then
    perform from pg_event_trigger_dropped_objects()
    where not is_temporary and (original and {schema}.txferry_covers(schema_name) or address_names[3] = '{schema}');
  else
    perform from pg_event_trigger_ddl_commands()
    where schema_name is distinct from 'pg_temp' and ({schema}.txferry_covers(schema_name)
      or classid = 'pg_class'::regclass and exists (select from pg_trigger where tgrelid = objid and tgname = '{schema}'));
  end if;
  if found then
    perform {schema}.txferry_pass();
  end if;
end $$;

create event trigger {schema} on ddl_command_end execute function {schema}.txferry_guard_ddl();
create event trigger {schema}_drop on sql_drop execute function {schema}.txferry_guard_ddl();
alter event trigger {schema} enable always;
alter event trigger {schema}_drop enable always;
