create table search (id int primary key, query tsquery, columns int2vector, types oidvector, rel regclass);
insert into search values (1, plainto_tsquery('english', 'the'), '', '', 'search_pkey');
-- These name an index of a partitioned table and a view that needs a key, which a first copy makes late.
create table parted (id int primary key, n int) partition by list (id);
create view by_key as select id, n from parted group by id;
create domain relation as regclass;
create table watched (one relation, many regclass[]);
insert into watched values ('parted_pkey', '{by_key,search_pkey}');
