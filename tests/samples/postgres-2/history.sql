create extension hstore;
create extension dblink;
create table queue (id int primary key, tags hstore, query tsquery);
alter extension hstore add table queue;
create index on queue using gin (tags);
insert into queue values (1, 'a=>1', '');
create server away foreign data wrapper dblink_fdw;
create user mapping for public server away options (user 'guest');
-- dump
create extension unaccent;
alter function unaccent(text) immutable;
alter extension hstore drop table queue;
-- dump
alter table queue add note text default 'n';
update queue set tags = 'b=>2';
-- dump
