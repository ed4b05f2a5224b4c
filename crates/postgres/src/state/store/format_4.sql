-- Turns format 3 into format 4.
update txferry.target_format set version = 4;

-- 'begun' while a cutover makes this database the source of a way back, and 'done' once it is.
alter table txferry.target_replications add reversal text check (reversal in ('begun', 'done'));

-- The roles that txferry has made on this server. It alters and drops no others.
create table txferry.target_roles (
  name text,
  role oid,
  -- A role that someone else has renamed is no longer txferry's.
  role_name text not null,
  -- The source's identifier and the OID there, by which a renamed role is known.
  origin text,
  primary key (name, role)
);

-- What each further connection of --apply-jobs has last committed, as JSON. It is written with
-- those rows, and counts until the position has reached the batch's last commit.
create table txferry.target_lanes (
  name text,
  lane int,
  lane_end text not null,
  primary key (name, lane)
);
