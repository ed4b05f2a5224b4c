-- modes dump
create schema club authorization pg_monitor;
create table club.member (id serial primary key, name text, fee int);
alter table club.member owner to pg_monitor;
grant usage on schema club to pg_signal_backend, public;
grant select (name), update (name, fee) on club.member to pg_read_all_stats;
grant select, insert on club.member to pg_signal_backend with grant option;
set role pg_signal_backend;
grant select on club.member to pg_read_all_settings;
reset role;
revoke truncate on club.member from pg_monitor;
insert into club.member (name) values ('a');
create extension pg_trgm;
revoke execute on function similarity from public;
alter default privileges revoke execute on functions from public;
alter default privileges for role pg_monitor in schema club grant select on tables to pg_stat_scan_tables;
grant create on schema public to pg_monitor;
comment on schema public is null;
