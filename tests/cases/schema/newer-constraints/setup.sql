-- needs 18
-- modes live
create extension btree_gist;
create table boat (id int constraint has_id not null, name text, size int, crew int constraint own not null no inherit);
create table yacht (sails int) inherits (boat);
insert into boat values (1, null, 1, 1);
insert into yacht values (2, 'b', 2, null, 1);
alter table boat add constraint has_name not null name not valid;
create table lease (boat int4range, during daterange, primary key (boat, during without overlaps));
create table log (id int generated always as identity, day int) partition by list (day);
create table log_1 partition of log for values in (1);
insert into log (day) values (1);
