-- modes plain
create table animal (id int primary key, name text, constraint named check (name <> ''));
create table pet (owner text, name text) inherits (animal);
create table tagged (tag int default 1);
create table dog (tricks int) inherits (pet, tagged);
alter table animal add column legs int not null default 4;
create table stray (legs bigint not null, name text, id int not null, constraint named check (name <> ''));
insert into animal values (1, 'a');
insert into pet (id, name) values (2, 'b');
insert into dog (id, name, tricks) values (-3, 'c', 2);
insert into stray values (3, 'd', 4);
alter table animal add constraint positive check (id > 0) not valid;
alter table pet validate constraint named;
alter table only animal add constraint mine check (id < 100) no inherit;
