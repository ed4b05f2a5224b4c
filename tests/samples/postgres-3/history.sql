create table orders (id serial primary key, note text);
create table secrets (token text);
insert into orders (note) values ('first'), ('second');
insert into secrets values ('left out');
-- dump --exclude public.secrets --lock-policy
alter table orders add price numeric default 1.5;
update orders set note = 'changed' where id = 1;
-- dump
drop table secrets;
insert into orders (note) values ('third');
-- dump
