-- modes live
-- unrestorable
create function owners_only(n int) returns int language plpgsql immutable as $$
begin
  -- Planning a query of the table calls it too, as whoever asks.
  if current_user <> 'pg_monitor' and current_query() ~* '(create|alter) index' then
    raise 'called by %', current_user;
  end if;
  return n;
end $$;
create table copied (n int) partition by range (n);
create table copied_low partition of copied for values from (0) to (10);
create table streamed (n int) partition by range (n);
create table streamed_low partition of streamed for values from (0) to (10);
alter table copied owner to pg_monitor;
alter table copied_low owner to pg_monitor;
alter table streamed owner to pg_monitor;
alter table streamed_low owner to pg_monitor;
create index on copied ((n + owners_only(1)));
