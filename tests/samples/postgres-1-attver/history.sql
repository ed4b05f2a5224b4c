-- Dumped from PostgreSQL 15.20, so each column's record holds the server's option pg_attver.
create extension dblink;
create table item (id int primary key, n int, key dblink_pkey_results);
alter table item alter n set (n_distinct = 5);
create view item_view as select id from item;
insert into item values (1, 1, row(1, 'id'));
-- dump
create extension tablefunc;
alter table item add line tablefunc_crosstab_2;
create view later as table item;
insert into item (id) values (2);
-- dump
