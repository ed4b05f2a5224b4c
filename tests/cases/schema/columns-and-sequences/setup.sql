-- modes dump
create table kit (id serial primary key, a int, b text, gone int, c varchar(5) collate "C" default 'c', at timestamp);
alter table kit drop column gone;
insert into kit (a, b, at) select g, 'b' || g, '2020-01-01' from generate_series(1, 4) g;
create table part (id int generated always as identity (start 5 cache 2) primary key, kit int references kit, n int not null);
insert into part (kit, n) values (1, 1), (2, -2);
alter table part add constraint counted check (n > 0) not valid;
create index on kit (c) include (a) with (fillfactor = 70);
create statistics kit_shape on a, c from kit;
create table lost_index (a int not null, b int);
create unique index lost on lost_index (a);
alter table lost_index replica identity using index lost;
drop index lost;
insert into lost_index values (1, 1);
