-- modes live
-- never skipped: it drops what the skipped objects need on the target.
create schema kinds;
create function kinds.is_sane(n numeric) returns boolean language sql immutable return n < 1000;
create domain price as numeric(8, 2) default 1 not null constraint positive check (value >= 0) check (kinds.is_sane(value));
create domain code as text collate "C";
create domain cheap as price check (value < 10);
alter domain cheap drop default;
create type address as (street text, zip int, tags code[]);
create type span as range (subtype = float8, subtype_diff = float8mi, multirange_type_name = spans);
create type mood as enum ('low', 'high');
create table shop (id int primary key, cost price, costs price[], home address, hours span, label code, mood mood);
insert into shop values (1, 2, '{3}', ('a', 1, '{x}'), '[1,2)', 'too long a label', 'low');
alter domain code add constraint short check (length(value) < 5) not valid;
create type pair as (a int, b text);
create table pairs of pair (a primary key, b default 'b');
insert into pairs values (1, 'one');
create type word;
create function word_in(cstring) returns word language internal immutable strict as 'textin';
create function word_out(word) returns cstring language internal immutable strict as 'textout';
create type word (input = word_in, output = word_out, like = text);
create table words (id int primary key, word word);
insert into words values (1, 'first');
comment on constraint positive on domain price is 'no refunds';
comment on column address.zip is 'digits';
