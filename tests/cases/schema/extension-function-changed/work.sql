begin;
create extension citext;
alter function citext_hash(citext) cost 7;
comment on function citext_hash(citext) is 'slower than it looks';
commit;
insert into word values ('Étude');
