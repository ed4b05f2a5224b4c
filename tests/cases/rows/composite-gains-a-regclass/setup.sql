create type tagged as (n int);
create table holder (id int primary key, value tagged);
create table other (id int primary key);
