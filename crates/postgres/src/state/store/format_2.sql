-- Turns format 1 into format 2. A new target runs both scripts.
-- The database may publish all its tables, as a backup of a source does.
alter table txferry.target_format replica identity full;
update txferry.target_format set version = 2;

alter table txferry.target_replications
  -- The target had objects before the copy began, so an unfinished copy is never undone.
  add adopted boolean not null default false,
  -- False when an unfinished copy has given up its slot, whose name another replication may take.
  add has_slot boolean not null default true,
  -- The object that the target last refused, which `skip` takes even if the source has dropped it.
  add refused text;

-- The state of each object that does not follow the stream.
alter table txferry.target_stale
  add state text not null default 'wanted' check (state in ('wanted', 'stale', 'aside')),
  add object text,
  add cause text;

create table txferry.target_skips (
  name text,
  object text,
  primary key (name, object)
);

-- What `resync` has asked for. A request is removed when it is done, and stays if it has failed.
create table txferry.target_requests (
  name text,
  object text,
  ticket xid8 not null default pg_catalog.pg_current_xact_id(),
  failure text,
  help text,
  primary key (name, object)
);

-- The pages of a source table that are copied. Written in the transaction that copies them.
create table txferry.target_ranges (
  name text,
  id int8,
  first_page int8,
  end_page int8,
  bytes int8 not null,
  primary key (name, id, first_page)
);
