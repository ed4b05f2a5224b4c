-- ICU collations, one of them nondeterministic, in the first copy and in later changes.
create schema tools;
alter collation folded set schema tools;
alter table essay add column code text collate numbers, add column luck float8 default random();
insert into essay values (2, 'b', 'item 10');
