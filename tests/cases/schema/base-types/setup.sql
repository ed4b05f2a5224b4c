create type label;
create function label_in(cstring, oid, int) returns label language internal immutable strict as 'varcharin';
create function label_out(label) returns cstring language internal immutable strict as 'varcharout';
create type label (input = label_in, output = label_out, alignment = int4, storage = main);
create domain short_label as label;
create table parcel (id int primary key, mark label, marks label[]);
insert into parcel values (1, 'a', '{b}');
