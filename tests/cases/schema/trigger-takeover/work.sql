-- CREATE OR REPLACE on a partitioned table turns the partitions' own triggers of that name into its copies.
create or replace trigger count_it after insert on visit for each row execute function second_way();
insert into visit values (1, 1), (11, 1);

-- The same, two levels down, where the trigger that is taken over is new too.
create trigger log_it after delete on visit_late_front for each row execute function first_way();
create or replace trigger log_it after delete on visit for each row execute function first_way();
alter table visit_late_front disable trigger log_it;

-- The copies go with their origin, and the name is free again.
create trigger tell_it after insert on visit_early for each row execute function first_way();
create or replace trigger tell_it after insert on visit for each row execute function second_way();
drop trigger tell_it on visit;
create trigger tell_it after update on visit_early for each row execute function second_way();
