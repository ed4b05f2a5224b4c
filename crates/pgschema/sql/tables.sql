-- What the source keeps. owner.sql says who may read it and write it.

create table txferry.installed (format int primary key, digest text not null);

create table txferry.replications (
  name text primary key,
  scope jsonb not null,
  -- How its publication finds tables: 'all', 'schemas' or 'listed'.
  reach text not null,
  ready boolean not null default false
);

-- The relations in the scope of each replication that has a narrow one.
create table txferry.members (relid oid, name text, primary key (relid, name));

-- Each row is deleted as soon as it is inserted: it only has to reach the WAL.
create table txferry.notes (id bigint primary key, body text not null);

-- What one trigger leaves for a later one of the same command. No row outlives the command.
create unlogged table txferry.pending (body jsonb not null);
