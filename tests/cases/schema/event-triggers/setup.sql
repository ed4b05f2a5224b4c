create table ddl_log (tag text, identity text);
create function log_ddl() returns event_trigger language plpgsql as $$ begin
  insert into ddl_log select command_tag, object_identity from pg_event_trigger_ddl_commands() where schema_name = 'public';
end $$;
create table kept (id int primary key);
create event trigger logs_always on ddl_command_end execute function log_ddl();
alter event trigger logs_always enable always;
