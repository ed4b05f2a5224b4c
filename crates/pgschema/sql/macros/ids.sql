{# An object's id is an int8. Its lower half is the object's OID. Its upper half is the OID of the
   object's catalog, or 0 for pg_class, so that a relation's id equals its OID. #}

{# What is added to an OID of this catalog to make an id. #}
{% macro base(catalog) -%}
{% if catalog == "pg_class" %}0::int8
{%- else %}('{{ catalog }}'::regclass::oid::int8 << 32){% endif %}
{%- endmacro %}

{# The OID in an id. #}
{% macro oid_of(id) -%}
({{ id }} & 4294967295)::oid
{%- endmacro %}

{# The OID of the catalog in an id. #}
{% macro catalog_of(id) -%}
coalesce(nullif({{ id }} >> 32, 0), 1259)::oid
{%- endmacro %}

{# The catalogs whose objects have records, as an array. #}
{% macro recorded_catalogs() -%}
array[
  {%- for catalog in catalogs %}'{{ catalog }}'::regclass{% if not loop.last %}, {% endif %}
  {%- endfor -%}
]::oid[]
{%- endmacro %}

{# A catalog's rows. Only a superuser may read pg_user_mapping, so its view is read instead. #}
{% macro rows_of(catalog) -%}
{% if catalog == "pg_user_mapping" -%}
(select umid as oid, '0'::xid as xmin, '0'::cid as cmin, '(0,0)'::tid as ctid, *
 from pg_user_mappings)
{%- else %}{{ catalog }}{% endif %}
{%- endmacro %}

{# A query for every object that users have made, which are those with an OID from 16384, and for
   the schema public, whose OID is 2200. #}
{% macro every_object() -%}
{% for catalog in catalogs %}
{% if not loop.first %}union all {% endif -%}
select '{{ catalog }}' as catalog, oid, {{ base(catalog) }} + oid::int8 as id, xmin, cmin
from {{ rows_of(catalog) }} o
where oid >= 16384{% if catalog == "pg_namespace" %} or oid = 2200{% endif %}
{%- endfor %}
{%- endmacro %}
