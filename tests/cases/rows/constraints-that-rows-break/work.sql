-- Each check held when its row was written, in that session.
set app.tenant = 2;
insert into tenant_row values (2, 2), (12, 2);
update tenant_row set tenant = 2 where id = 1;
insert into ticket values (2, now() + interval '1 ms');
alter table sale add token uuid default gen_random_uuid();
delete from tenant_row where id = 11;
alter table tenant_row add token uuid default gen_random_uuid();
alter table tenant_row add constraint later check (tenant <= current_setting('app.tenant')::int) not valid;
alter table tenant_row validate constraint later;
select pg_sleep(0.02);
