-- Lets the database's owner dump the source's tables, which hold nothing that the catalogs do not show anyone.
--
-- pg_dump refuses a table with row security. So it is a trigger that keeps other writers out, even pg_write_all_data.
do $$
declare
  name text;
begin
  drop policy if exists readable on txferry.replications;
  foreach name in array array['installed', 'replications', 'members', 'notes', 'pending'] loop
    execute format('create or replace trigger txferry_only before insert or update or delete or truncate on txferry.%1$s
        for each statement execute function txferry.refuse_others();
      alter table txferry.%1$s enable always trigger txferry_only, disable row level security;
      grant select on txferry.%1$s to pg_database_owner', name);
  end loop;
  grant usage on schema txferry to pg_database_owner;
end $$;
