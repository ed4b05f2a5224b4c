-- Turns format 2 into format 3.
update txferry.target_format set version = 3;

-- The last of the source's commits that the target may hold. The source must still have it.
alter table txferry.target_progress
  add last_commit int8 not null default 0,
  add last_commit_micros int8 not null default 0;

alter table txferry.target_replications
  -- Why `run` has last stopped, as JSON.
  add halt text,
  -- Set when the target is the application's. It holds what the target was like then, as JSON.
  add cutover text;

-- Without event triggers: the version of each table and materialized view that the target follows.
create table txferry.target_stamps (
  name text,
  id int8,
  stamp int8 not null,
  primary key (name, id)
);
