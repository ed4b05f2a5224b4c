{# Which schemas and relations are replicated. #}

{# A pattern for the names of the schemas that are never replicated. #}
{% set UNCARRIED_SCHEMAS =
  "'^(txferry(_cutover_.*|_sandbox_.*)?|information_schema|pg_toast.*|pg_temp.*)$'" %}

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

{# Whether the present role may alter a relation, given as its row of pg_class. #}
{% macro is_owned(class) -%}
pg_has_role({{ class }}.relowner, 'usage')
{%- endmacro %}

{# Whether a relation belongs to an extension, and the present role may not alter it. On a hosted
   server such a table is the provider's, and it is not carried. #}
{% macro is_providers(class) -%}
(not {{ is_owned(class) }} and exists (
  select from pg_depend
  where (classid, objid, deptype) = ('pg_class'::regclass, {{ class }}.oid, 'e') offset 0))
{%- endmacro %}

{# Whether a publication, given as its row of pg_publication, holds the table with this OID. #}
{% macro is_published(publication, table) -%}
({{ publication }}.puballtables
  or exists (
    select from pg_publication_rel where prpubid = {{ publication }}.oid and prrelid = {{ table }})
  {%- if version >= 15 %}
  or exists (
    select from pg_publication_namespace, pg_class holder
    where pnpubid = {{ publication }}.oid and holder.relnamespace = pnnspid
      and holder.oid = any (
        {{ table }} || array(select relid::oid from pg_partition_ancestors({{ table }}))))
  {%- endif %})
{%- endmacro %}
