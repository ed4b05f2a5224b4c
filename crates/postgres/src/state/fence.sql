-- What a write on the source has to pass. While the gate is open this only takes a shared lock.
create schema {schema};
create view {schema}.txferry_state as select false as sealed;

create function {schema}.txferry_pass() returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  -- In this order: opening the view is what makes an old transaction see its newest definition.
  if pg_try_advisory_xact_lock_shared({lock}) then
    if not (select sealed from {schema}.txferry_state) then
      return;
    end if;
  end if;
  raise 'writes are blocked by txferry cutover' using errcode = 'read_only_sql_transaction',
    hint = 'Connect to the new server. `txferry cutover --undo` lifts the block.';
end $$;

create function {schema}.txferry_guard() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform {schema}.txferry_pass();
  return null;
end $$;
