{# A digest of what the server's printing functions look up outside the caller's snapshot: names,
   columns and definitions. #}
{% from "macros/ids.sql" import every_object %}
{% from "macros/scope.sql" import UNCARRIED_SCHEMAS %}
with lasting as (
  select * from pg_namespace where nspname !~ {{ UNCARRIED_SCHEMAS }}
), relations as (
  select * from pg_class where oid >= 16384 and relnamespace in (select oid from lasting)
)
select count(*) || ':' || coalesce(sum(hashtextextended(line, 0)), 0)
from (
  select row(oid, nspname)::text from lasting
  union all
  select row(oid, relname, relnamespace, reloptions)::text from relations
  union all
  select row(attrelid, attnum, attname, atttypid, atttypmod, attcollation)::text from pg_attribute
  where attnum > 0 and attrelid in (select oid from relations)
  union all
  select row(oid, typname, typnamespace)::text from pg_type
  where oid >= 16384 and typnamespace in (select oid from lasting)
  union all
  select row(oid, xmin)::text from pg_proc
  where oid >= 16384 and pronamespace in (select oid from lasting)
  union all
  select row(oid, xmin)::text from pg_constraint
  where oid >= 16384 and connamespace in (select oid from lasting)
  union all
  select row(oid, xmin)::text from pg_trigger where tgrelid in (select oid from relations)
  union all
  select row(oid, xmin)::text from pg_rewrite where ev_class in (select oid from relations)
  union all
  select row(oid, enumlabel)::text from pg_enum
  union all
  select row(id, xmin)::text from ({{ every_object() }}) o
  where catalog not in (
    'pg_class', 'pg_namespace', 'pg_type', 'pg_proc', 'pg_constraint', 'pg_trigger', 'pg_rewrite',
    'pg_policy', 'pg_event_trigger')
) lines (line)
