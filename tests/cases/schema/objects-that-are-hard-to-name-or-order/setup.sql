-- unrestorable
-- modes batch
create procedure tally(a int, b int, c out int) language sql as 'select 1';
create procedure tally(a int, b int, c int) language sql as 'select 1';
create view hen as select 1 as n;
create view egg as select n from hen;
create or replace view hen as select n from egg;
-- The validator is newer than an option that it would refuse.
create foreign data wrapper lenient;
create server odd foreign data wrapper lenient options (unheard_of 'x');
alter foreign data wrapper lenient validator postgresql_fdw_validator;
