-- on usual
create schema partman;
create extension pg_partman schema partman;
create table reading (id int8 not null, value int) partition by range (id);
select partman.create_parent('public.reading', 'id', 'native', '100', p_premake => 2);
insert into reading select g, g from generate_series(1, 250) g;
create index part_config_by_type on partman.part_config (partition_type);
