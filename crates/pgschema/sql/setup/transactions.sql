-- The table in which the event triggers remember things within a transaction. functions/pending.sql
-- describes it.
--
-- An upgrade adds it, maybe as another role, and may not be able to run share.sql. So it gets its
-- owner, its guard and its reader here.
do $$
declare
  installer regrole := (select relowner from pg_class where oid = 'txferry.installed'::regclass);
begin
  if to_regclass('txferry.transactions') is not null then
    return;
  end if;
  create unlogged table txferry.transactions (
    xid xid8,
    started timestamptz,
    stashed jsonb[] not null default '{}',
    scripts tid[] not null default '{}',
    marks int8[] not null default '{}',
    retyped oid[],
    primary key (xid, started)
  );
  execute format('alter table txferry.transactions owner to %s', installer);
  create trigger txferry_only
    before insert or update or delete or truncate on txferry.transactions
    for each statement execute function txferry.refuse_others();
  create constraint trigger txferry_retyped after update of retyped on txferry.transactions
    initially deferred for each row execute function txferry.outwait_writers();
  alter table txferry.transactions
    enable always trigger txferry_only, enable always trigger txferry_retyped;
  grant select on txferry.transactions to pg_database_owner;
end $$;
