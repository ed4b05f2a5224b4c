-- From 15.20 on, the server keeps an option of its own on every column. The user's options must still arrive.
alter table item add p pair, alter n type bigint;
alter table item alter n reset (n_distinct), alter id set (n_distinct = -1);
create or replace view item_view as select id, p from item;
alter type pair add attribute c date;
insert into item values (2, 2, row(1, 'x', '2026-01-01'));
