-- The tables of the schema txferry on the source, but for the one in transactions.sql. share.sql
-- says who may read and write them.

-- The format of the records, and a digest of the text of the installed functions.
create table if not exists txferry.installed (format int primary key, digest text not null);

create table if not exists txferry.replications (
  name text primary key,
  scope jsonb not null,
  -- How its publication finds tables: 'all', 'schemas' or 'listed'.
  reach text not null,
  -- Whether its publication and its members have been made for this scope.
  ready boolean not null default false
);

-- The relations in the scope of each replication that does not take the whole database.
create table if not exists txferry.members (relid oid, name text, primary key (relid, name));

-- Control events. Each row is deleted at once, since it only has to reach the WAL.
create table if not exists txferry.notes (id bigint primary key, body text not null);

-- Marks the DDL that is txferry's own, and the commands on extensions that are under way. No row
-- outlives its command.
create unlogged table if not exists txferry.pending (body jsonb not null);
