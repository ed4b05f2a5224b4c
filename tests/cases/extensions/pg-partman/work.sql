-- pg_partman makes and drops partitions from functions, and keeps the user's settings in its own tables.
update partman.part_config set retention = '200', retention_keep_table = false;
select partman.run_maintenance();
insert into reading select g, g from generate_series(251, 450) g;
select partman.run_maintenance();
create table visit (at timestamptz not null) partition by range (at);
select partman.create_parent('public.visit', 'at', 'native', 'daily', p_premake => 1);
insert into visit values (now());
drop index partman.part_config_by_type;
