-- Whatever needs a temporary object goes with it, and no trigger tells of that when the session ends.
create temp table scratch (a int);
create domain scratches as scratch[];
create function first_of(scratches) returns int language sql return $1[1].a;
create function pg_temp.lucky() returns int language sql volatile return (random() * 100)::int;
alter table account add luck int default pg_temp.lucky();
insert into account (id) values (2);
discard temp;
