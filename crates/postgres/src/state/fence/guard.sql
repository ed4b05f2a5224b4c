-- The function of the trigger on each table. It runs with its owner's rights, since writers have
-- none on this schema.
create or replace function {schema}.txferry_guard() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  -- txferry may write to the target of a way back. Any user can make this setting, so it counts
  -- only for a login that could drop the fence anyway.
  if current_setting('txferry.session', true) = 'on'
    and pg_has_role(session_user, current_user, 'member')
    and to_regclass('{schema}.txferry_way_back') is not null
  then
    return null;
  end if;
  perform {schema}.txferry_pass();
  return null;
end $$;
