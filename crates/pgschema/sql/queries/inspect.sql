{# The objects that `inspect` reports, each under the name of its problem. $1 is the scope. $2 says
   whether the role publishes whole schemas, which then publishes their excluded tables too. #}
{% from "macros/identity.sql" import workable_identity %}
{% from "macros/scope.sql" import is_in_scope, is_owned, is_providers, is_user_relation, matches %}
with relations as (
  select c.*, c.oid::regclass::text as name, {{ is_providers("c") }} as is_providers,
    -- A sequence that belongs to a table is carried with it.
    {{ is_in_scope("$1::jsonb", "whole.oid") }} as is_in_scope
  from pg_class c, lateral (
    select coalesce((
      select refobjid from pg_depend
      where c.relkind = 'S' and (classid, objid, refclassid) = (c.tableoid, c.oid, c.tableoid)
        and deptype in ('a', 'i')
      limit 1), c.oid)) whole (oid)
  where c.relkind in ('r', 'S') and {{ is_user_relation("c") }}
), carried as (
  select * from relations where is_in_scope and not is_providers
), tables as (
  select *, is_in_scope and not is_providers as wanted from relations where relkind = 'r'
), published as (
  select *, {{ workable_identity("tables.oid", "tables.relreplident") }} as workable
  from tables
  where relpersistence = 'p' and (wanted or ($2 and (
    $1::jsonb -> 'include' = '[]' or {{ matches("$1::jsonb", "include", "tables.oid") }})))
)
select 'no identity', name from published where wanted and workable is null
union all
select 'not owned', name from published where wanted and not {{ is_owned("published") }}
union all
select 'providers', name from tables where is_in_scope and is_providers
union all
select 'unreadable', name from carried where not has_table_privilege(oid, 'select')
union all
select distinct 'no usage', relnamespace::regnamespace::text from carried
where not has_schema_privilege(relnamespace, 'usage')
union all
select 'row security', name from tables where wanted and row_security_active(oid)
union all
select 'keyless', name from published where workable <> relreplident
union all
select 'unlogged', name from tables where wanted and relpersistence = 'u'
union all
select 'no create', current_database()::text
where not has_database_privilege(current_database(), 'create')
union all
select 'large objects', count(*)::text from pg_largeobject_metadata having count(*) > 0
union all
select 'publications', pubname::text from pg_publication where pubname not like 'txferry\_%'
union all
select 'publishes all', pubname::text from pg_publication
where pubname not like 'txferry\_%' and puballtables
union all
select 'subscriptions', subname::text from pg_subscription
where subdbid = (select oid from pg_database where datname = current_database())
union all
select distinct 'labels', provider from pg_seclabel
union all
select distinct 'tablespaces', spcname::text
from pg_tablespace s join tables on wanted and reltablespace = s.oid
union all
select 'event triggers', evtname::text from pg_event_trigger where evtname !~ '^txferry'
union all
select 'extension tables', name
from tables join pg_depend on (classid, objid, deptype) = ('pg_class'::regclass, tables.oid, 'e')
where wanted
union all
select 'built-in privileges', (pg_identify_object(classid, oid, 0)).identity
from (
  select tableoid, oid, proacl from pg_proc
  where oid < 16384 and pronamespace = 'pg_catalog'::regnamespace
  union all
  select tableoid, oid, relacl from pg_class
  where oid < 16384 and relnamespace = 'pg_catalog'::regnamespace
) built_in (classid, oid, acl)
where acl::text is distinct from (
  select initprivs::text from pg_init_privs where (objoid, classoid, objsubid) = (oid, classid, 0))
order by 1, 2
