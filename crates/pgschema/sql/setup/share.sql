-- Lets the database's owner dump txferry's tables, which hold nothing that the catalogs do not show
-- to everyone.
--
-- Other writers are kept out by a trigger, which holds even for pg_write_all_data. Row security
-- would do that too, but pg_dump refuses a table that has it, so it is turned off where an earlier
-- release turned it on.
do $$
declare
  name text;
begin
  drop policy if exists readable on txferry.replications;
  foreach name in array
    array['installed', 'replications', 'members', 'notes', 'pending', 'transactions']
  loop
    execute format('
      create or replace trigger txferry_only
        before insert or update or delete or truncate on txferry.%1$s
        for each statement execute function txferry.refuse_others();
      alter table txferry.%1$s enable always trigger txferry_only, disable row level security;
      grant select on txferry.%1$s to pg_database_owner', name);
  end loop;
  grant usage on schema txferry to pg_database_owner;
end $$;
