-- The write fence for rows. txferry fills in the name of the fence's schema, and the two keys of
-- its advisory lock, where their names stand in braces.
create schema {schema};

-- "sealed" is true once the fence has been made permanent. It is kept in a view's definition and
-- not in a table's row, so that a transaction with an old snapshot sees the newest value too.
create view {schema}.txferry_state as select false as sealed;

-- Returns if the fence lets writes through, and raises an error if not. A writer that is let
-- through holds the fence's lock in shared mode until its transaction ends.
create function {schema}.txferry_pass() returns void language plpgsql
set search_path = pg_catalog, pg_temp as $$
begin
  -- The view must be read after the lock is taken, and so in a statement of its own: opening the
  -- view is what makes an old transaction see its newest definition.
  if pg_try_advisory_xact_lock_shared({lock}) then
    if not (select sealed from {schema}.txferry_state) then
      return;
    end if;
  end if;
  raise 'writes are blocked by txferry cutover' using
    errcode = 'read_only_sql_transaction',
    hint = 'Connect to the new server. `txferry cutover --undo` lifts the block.';
end $$;
