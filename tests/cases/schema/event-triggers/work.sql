-- The log's rows arrive like any others, so the trigger must not write them again on the target.
create table made (id int primary key, n int);
alter table kept add note text;
alter table made alter n type text;
create view seen as table made;
