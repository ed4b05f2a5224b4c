-- modes streamed
create table till (id int primary key, n int);
create table trail (id serial primary key, what text);
create function mark() returns trigger language plpgsql as $$ begin insert into public.trail (what) values (tg_name); return new; end $$;
create trigger always_row before insert or update on till for each row execute function mark();
create trigger replica_row after insert or delete on till for each row execute function mark();
create trigger always_statement after insert or truncate on till execute function mark();
alter table till enable always trigger always_row, enable replica trigger replica_row, enable always trigger always_statement;
create rule always_rule as on update to till do also insert into trail (what) values ('rule');
alter table till enable always rule always_rule;
insert into till values (1, 1);
