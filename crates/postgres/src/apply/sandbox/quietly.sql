-- Runs the statements in `ddl` without the event triggers of the database's users. No other session
-- sees one disabled. Of two sessions that alter one trigger, one would fail, so they take turns.
declare
  hook record;
  restore text := '';
begin
  for hook in
    select evtname, evtenabled from pg_event_trigger
    where evtname !~ '^txferry' and pg_has_role(evtowner, 'usage')
      and evtenabled::text in (
        'A', case current_setting('session_replication_role') when 'replica' then 'R' else 'O' end)
  loop
    perform pg_advisory_xact_lock({turns}, 0);
    execute format('alter event trigger %I disable', hook.evtname);
    restore := restore || format('alter event trigger %I enable %s;', hook.evtname,
      case hook.evtenabled when 'A' then 'always' when 'R' then 'replica' end);
  end loop;
  execute ddl;
  execute restore;
end;
