create index on item using ivfflat (embedding) with (lists = 2);
update item set embedding = embedding + '[0.5,0,0]' where id % 2 = 0;
delete from item where embedding <-> '[7,1,2]' < 1;
create table keyless (v vector);
insert into keyless values ('[1]'), ('[1]'), ('[1,2]');
delete from keyless where ctid = '(0,1)';
alter table item alter half type vector(3) using half::vector;
create materialized view centre as select avg(embedding) from item;
