-- What a target remembers, in format 1. Replications share these tables, and the last one to leave drops them.
create schema if not exists txferry;

create table txferry.target_format (version int not null);
insert into txferry.target_format values (1);

create table txferry.target_replications (
  name text primary key,
  setup text not null,
  copied boolean not null default false
);

-- Written in the transaction that loads the data which it describes.
create table txferry.target_progress (
  name text primary key,
  position int8 not null default 0,
  resume int8 not null default 0,
  last_event_id int8 not null default 0,
  replay_from int8 not null default 1,
  current_at_micros int8 not null default 0,
  events_read int8 not null default 0,
  events_nullified int8 not null default 0,
  decodes_cut_short int8 not null default 0
);

-- The source's catalog records, as of the position. The database's owner can read them, so they hold no secret.
create table txferry.target_records (
  name text,
  id int8,
  record text not null,
  primary key (name, id)
);

-- Tables whose changes are ignored until they have been copied anew.
create table txferry.target_stale (
  name text,
  id int8,
  primary key (name, id)
);

create table txferry.target_txn_map (
  name text,
  source_txn int8,
  policy text not null,
  target_txn xid8 not null,
  opened_at timestamptz not null default now(),
  bytes int8 not null,
  primary key (name, source_txn)
);

-- Digests of keyless rows that are about to be deleted. Empty at every commit.
create unlogged table txferry.target_scratch (digest bytea not null);
