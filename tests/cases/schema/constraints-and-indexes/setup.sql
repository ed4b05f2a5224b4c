-- modes live
create extension btree_gist;
create table room (id int, name text not null, floor int, constraint room_key primary key (id) with (fillfactor = 80));
create table stay (id int not null, room int, guest text, during int4range);
insert into room values (1, 'a', 1), (2, 'b', 1);
insert into stay values (1, 1, 'x', '[1,2)'), (2, 9, 'x', '[2,3)');
create view rooms as select id, name from room group by id;
create view first_room as select 1 as n;
create function first_n() returns setof first_room language sql as 'select 1';
create or replace view first_room as select n from first_n();
create index old_one on stay (guest);
create index other_one on stay (during);
create table chosen (a int not null, b int not null, c int);
create unique index by_a on chosen (a);
create unique index by_b on chosen (b);
alter table chosen replica identity using index by_a;
insert into chosen values (1, 1, 1), (2, 2, 2);
