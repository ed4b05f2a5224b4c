-- Puts the fence's trigger on each table that a way back makes.
create or replace function {schema}.txferry_cover() returns event_trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  made regclass;
begin
  if current_setting('txferry.session', true) is distinct from 'on'
    or not pg_has_role(session_user, current_user, 'member')
    or to_regclass('{schema}.txferry_way_back') is null
  then
    return;
  end if;
  for made in
    select distinct c.oid
    from pg_event_trigger_ddl_commands() as command join pg_class c on c.oid = command.objid
    where command.classid = 'pg_class'::regclass and c.relkind in ('r', 'p')
      and c.relpersistence <> 't' and command.schema_name !~ '^txferry($|_sandbox_)'
      and not exists (select from pg_trigger where tgrelid = c.oid and tgname = '{schema}')
  loop
    execute format('
      create trigger {schema} before insert or update or delete or truncate on %1$s
        for each statement execute function {schema}.txferry_guard();
      alter table only %1$s enable always trigger {schema}', made);
  end loop;
end $$;

drop event trigger if exists {schema}_new;
create event trigger {schema}_new on ddl_command_end
  when tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')
  execute function {schema}.txferry_cover();
alter event trigger {schema}_new enable always;
