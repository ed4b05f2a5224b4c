-- modes streamed
create function noop() returns trigger language plpgsql as 'begin return new; end';
create table port (id int primary key, name text) partition by hash (id);
create table port_0 partition of port for values with (modulus 2, remainder 0);
create table port_1 partition of port for values with (modulus 2, remainder 1);
insert into port select g, 'port' from generate_series(1, 4) g;
create table trip (day int, kind text, port int references port, cargo varchar(5), primary key (day, kind), check (day > 0))
  partition by range (day);
create table trip_a partition of trip (cargo default 'sand') for values from (1) to (10) partition by list (kind);
create table trip_a_in partition of trip_a for values in ('in');
create table trip_a_rest partition of trip_a default;
create table trip_b (cargo varchar(5), port int constraint own_name references port, kind text not null, day int not null,
  constraint trip_day_check check (day > 0));
create index by_cargo_b on trip_b (cargo);
alter table trip attach partition trip_b for values from (10) to (20);
create index by_cargo on trip (cargo);
create index half_built on only trip (port);
create trigger each_trip before insert on trip for each row execute function noop();
alter table trip_b disable trigger each_trip;
insert into trip values (1, 'in', 1, 'a'), (2, 'out', 2, 'b'), (11, 'in', 3, 'c');
create table bill (id int primary key, day int, kind text, foreign key (day, kind) references trip);
insert into bill values (1, 1, 'in');
