-- The tables of the schema txferry on the source. share.sql says who may read and write them.

-- The format of the records, and a digest of the text of the installed functions.
create table txferry.installed (format int primary key, digest text not null);

create table txferry.replications (
  name text primary key,
  scope jsonb not null,
  -- How its publication finds tables: 'all', 'schemas' or 'listed'.
  reach text not null,
  -- Whether its publication and its members have been made for this scope.
  ready boolean not null default false
);

-- The relations in the scope of each replication that does not take the whole database.
create table txferry.members (relid oid, name text, primary key (relid, name));

-- Control events. Each row is deleted at once, since it only has to reach the WAL.
create table txferry.notes (id bigint primary key, body text not null);

-- What one event trigger leaves for a later one of the same command. No row outlives the command.
create unlogged table txferry.pending (body jsonb not null);
