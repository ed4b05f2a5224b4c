{# The settings under which txferry's SQL runs, whatever the user's session has set. #}

{# The clauses of a function that users' statements reach. It runs with its owner's rights, finds
   nothing of a user's by an unqualified name, and plans each query once, on the catalogs' indexes.
   The functions that it calls inherit all of this. #}
{% macro entry_point() -%}
security definer
set search_path = pg_catalog, pg_temp
set jit = off
set plan_cache_mode = force_generic_plan
set standard_conforming_strings = on
set enable_seqscan = off
set enable_indexscan = on
set enable_tidscan = on
set enable_nestloop = on
set max_parallel_workers_per_gather = 0
set client_min_messages = error
set plpgsql.extra_errors = 'none'
{%- endmacro %}

{# Under these, a value is printed alike in every session. #}
{% set VALUE_SETTINGS = [
  "datestyle = 'ISO, MDY'",
  "intervalstyle = postgres",
  "extra_float_digits = 3",
  "bytea_output = hex",
  "lc_monetary = 'C'",
  "timezone = 'UTC'",
  "xmlbinary = base64",
] %}

{# Under these, a definition is printed alike in every session, and any version can read it. #}
{% set DEFINITION_SETTINGS = VALUE_SETTINGS + [
  "quote_all_identifiers = on",
  "standard_conforming_strings = on",
] %}

{# A function's SET clauses. #}
{% macro set_clauses(settings) -%}
{% for setting in settings %}set {{ setting }} {% endfor %}
{%- endmacro %}

{# The search_path under which users' functions find what they name without its schema. It starts
   with the session's default. An application may set its own, so then come the schemas of the
   functions that run when rows are written or a view is refreshed, and those of extensions. #}
{% macro users_path() -%}
(with called (schema) as (
  select p.pronamespace
  from pg_depend d
  join pg_proc p on p.oid = d.refobjid
  join pg_language l on l.oid = p.prolang
  where d.refclassid = 'pg_proc'::regclass and d.refobjid >= 16384
    and l.lanname not in ('c', 'internal') and p.prosqlbody is null
    and case d.classid
      when 'pg_attrdef'::regclass then exists (
        select from pg_attrdef e join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
        where e.oid = d.objid and attgenerated <> '' offset 0)
      when 'pg_rewrite'::regclass then exists (
        select from pg_rewrite r join pg_class c on c.oid = ev_class
        where r.oid = d.objid and relkind = 'm' offset 0)
      else d.classid in (
        'pg_class'::regclass, 'pg_constraint'::regclass, 'pg_statistic_ext'::regclass)
    end)
select concat_ws(', ', nullif(reset_val, ''), (
    select string_agg(quote_ident(nspname), ', ' order by nspname)
    from pg_namespace
    where oid in (
        table called union select extnamespace from pg_extension where exists (table called))
      and nspname !~ '^pg_'
      and quote_ident(nspname) <> all (regexp_split_to_array(reset_val, ' *, *'))))
from pg_settings where name = 'search_path')
{%- endmacro %}
