{# Which schemas and relations are replicated. #}

{# A pattern for the names of the schemas that are never replicated. #}
{% set UNCARRIED_SCHEMAS = "'^(txferry(_cutover_.*)?|information_schema|pg_toast.*|pg_temp.*)$'" %}

{# Whether a row of pg_class is a user's relation, in a schema that can be replicated. #}
{% macro is_user_relation(class) -%}
({{ class }}.oid >= 16384 and (
  select nspname !~ {{ UNCARRIED_SCHEMAS }}
  from pg_namespace where oid = {{ class }}.relnamespace limit 1))
{%- endmacro %}

{# Whether a policy in the scope's list, 'include' or 'exclude', matches the relation with this OID
   or a table that it is a partition of. #}
{% macro matches(scope, list, relation) -%}
exists (
  select
  from (
    select {{ relation }} union select relid::oid from pg_partition_ancestors({{ relation }})
  ) lineage (oid)
  join pg_class named on named.oid = lineage.oid
  join pg_namespace home on home.oid = named.relnamespace,
  jsonb_array_elements(({{ scope }} -> '{{ list }}')) policy
  where policy ->> 'db' = home.nspname and coalesce(policy ->> 'table' = named.relname, true))
{%- endmacro %}

{# Whether the scope includes the relation with this OID, and does not exclude it. #}
{% macro is_in_scope(scope, relation) -%}
(({{ scope }} -> 'include' = '[]' or {{ matches(scope, "include", relation) }})
  and not {{ matches(scope, "exclude", relation) }})
{%- endmacro %}
