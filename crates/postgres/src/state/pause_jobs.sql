-- The body of a DO block that keeps every job of pg_cron inactive on the target.
-- Each of its two steps is skipped if it has been done before.
declare
  former_role pg_catalog.text := pg_catalog.current_setting('session_replication_role');
begin
  if pg_catalog.to_regclass('txferry.target_paused_jobs') is null then
    -- The jobs that are active on the source.
    create table txferry.target_paused_jobs (jobid pg_catalog.int8 primary key);
    grant select on txferry.target_paused_jobs to pg_database_owner;

    create function txferry.target_pause_job() returns trigger language plpgsql
    security definer set search_path = pg_catalog, pg_temp as $$
    begin
      if new.active then
        insert into txferry.target_paused_jobs values (new.jobid) on conflict do nothing;
      else
        delete from txferry.target_paused_jobs where jobid = new.jobid;
      end if;
      new.active := false;
      return new;
    end $$;
    revoke all on function txferry.target_pause_job() from public;
  end if;

  if not exists (
    select from pg_catalog.pg_trigger
    where tgrelid = 'cron.job'::pg_catalog.regclass and tgname = 'txferry_pause'
  ) then
    create trigger txferry_pause before insert or update on cron.job
      for each row execute function txferry.target_pause_job();
    alter table cron.job enable always trigger txferry_pause;

    -- Writing the active jobs once more sends them through the new trigger, which pauses them.
    -- pg_cron learns of a change from a trigger of its own, which does not fire for a replica.
    set local session_replication_role = origin;
    update cron.job set active = true where active;
    perform pg_catalog.set_config('session_replication_role', former_role, true);
  end if;
end
