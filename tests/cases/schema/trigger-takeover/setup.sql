-- modes live
create function first_way() returns trigger language plpgsql as 'begin return null; end';
create function second_way() returns trigger language plpgsql as 'begin return null; end';
create table visit (day int, door int) partition by range (day);
create table visit_early partition of visit for values from (0) to (10);
create table visit_late partition of visit for values from (10) to (20) partition by list (door);
create table visit_late_front partition of visit_late for values in (1);
create trigger count_it after insert on visit_early for each row execute function first_way();
create trigger count_it after update on visit_late for each row execute function first_way();
alter table visit_early disable trigger count_it;
comment on trigger count_it on visit_early is 'older than its origin';
