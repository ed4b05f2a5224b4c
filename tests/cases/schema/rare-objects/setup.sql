-- unrestorable
-- modes plain
create extension postgres_fdw;
create extension seg version '1.1';
create collation folded (locale = 'C');
create type grade as enum ('a', 'b');
create function rank_of(grade) returns int language sql immutable as $$ select case $1 when 'a' then 1 else 2 end $$;
create cast (grade as int) with function rank_of as assignment;
create function near(int, int) returns boolean language sql immutable as 'select abs($1) = abs($2)';
create function far(int, int) returns boolean language sql immutable as 'select abs($1) <> abs($2)';
create operator ~= (function = near, leftarg = int, rightarg = int, commutator = ~=, negator = ~<>);
create operator ~<> (function = far, leftarg = int, rightarg = int, negator = ~=);
create text search dictionary stems (template = snowball, language = english, stopwords = english);
create text search configuration prose (copy = english);
create table essay (id int primary key, title text collate folded, body text, grade grade);
create index on essay using gin (to_tsvector('prose', body));
insert into essay values (1, 'A', 'running dogs', 'a');
create function announce() returns event_trigger language plpgsql as 'begin end';
create event trigger announce on ddl_command_end when tag in ('CREATE TABLE', 'DROP TABLE') execute function announce();
