create table account (id int primary key, n int);
insert into account values (1, 1);
