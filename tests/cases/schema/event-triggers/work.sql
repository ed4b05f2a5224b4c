-- The log's rows arrive like any others, so the trigger must not write them again on the target.
create table made (id int primary key, n int);
alter table kept add note text;
alter table made alter n type text;
create view seen as table made;
-- No event tells that a trigger is enabled again, so the grant must not tell that it is disabled.
begin;
alter event trigger logs_always disable;
grant select on kept to public;
alter event trigger logs_always enable always;
commit;
