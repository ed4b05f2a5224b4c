{# What the queries in records/ share. #}
{% from "macros/ids.sql" import base, catalog_of, oid_of %}

{# The last three columns of a kind whose objects are no part of a table, and have no pieces and no
   defaults. records/record.sql describes the columns. #}
{% set STANDS_ALONE = "0::oid, null::int8[], null::int8[]" %}

{# The quoted name of an object in the schema with this OID. #}
{% macro qualified(schema, name) -%}
format('%s.%I', {{ schema }}::regnamespace, {{ name }})
{%- endmacro %}

{# The quoted name of the function with this OID, without its arguments. Null for the OID 0. #}
{% macro routine(oid) -%}
(select {{ qualified("p.pronamespace", "p.proname") }}
  from pg_proc p where p.oid = {{ oid }} limit 1)
{%- endmacro %}

{# The name of the operator with this OID. Null for the OID 0. #}
{% macro operator(oid) -%}
(select format('OPERATOR(%s.%s)', p.oprnamespace::regnamespace, p.oprname)
  from pg_operator p where p.oid = {{ oid }} limit 1)
{%- endmacro %}

{# An object's privileges, or null if they are the default for its type and owner. #}
{% macro privileges(acl, type, owner) -%}
nullif({{ acl }}, acldefault('{{ type }}', {{ owner }}))::text[]
{%- endmacro %}

{# An array of storage options, without those that a server sets for itself. #}
{% macro users_options(options) -%}
(select array_agg(option) from unnest({{ options }}) option where option !~ '^pg_')
{%- endmacro %}

{# A query for the operators and functions of all operator families, each with what it depends on.
   `item` is the SQL that adds one, and `slot` the SQL that drops it. #}
{% macro family_members() -%}
select {{ base("pg_amop") }} + m.oid::int8 as id, m.amopfamily as family, d.refclassid, d.refobjid,
  format('OPERATOR %s (%s, %s)',
    amopstrategy, amoplefttype::regtype, amoprighttype::regtype) as slot,
  concat('OPERATOR ', amopstrategy, ' ', amopopr::regoperator, (
    select ' FOR ORDER BY ' || {{ qualified("opfnamespace", "opfname") }}
    from pg_opfamily where oid = amopsortfamily limit 1)) as item
from pg_amop m join pg_depend d on (d.classid, d.objid) = ('pg_amop'::regclass, m.oid)
union all
select {{ base("pg_amproc") }} + m.oid::int8, m.amprocfamily, d.refclassid, d.refobjid,
  slot, slot || ' ' || amproc::regprocedure::text
from pg_amproc m join pg_depend d on (d.classid, d.objid) = ('pg_amproc'::regclass, m.oid),
  format('FUNCTION %s (%s, %s)', amprocnum, amproclefttype::regtype, amprocrighttype::regtype) slot
{%- endmacro %}

{# Whether the values of a type, given as its row of pg_type, cannot travel in binary form. #}
{% macro is_text_only(type) -%}
({{ type }}.typsend = 0 or {{ type }}.typreceive = 0
  {#- These hold OIDs, or cannot always read their own binary form. #}
  or ({{ type }}.oid < 16384 and (
    {{ type }}.typname like 'reg%' or {{ type }}.typname in ('tsquery', 'int2vector', 'oidvector')))
  {#- Another version of an extension can give its composite types other attributes. #}
  or ({{ type }}.typtype = 'c' and exists (
    select from pg_depend
    where (classid, objid, deptype) = ('pg_type'::regclass, {{ type }}.oid, 'e') offset 0)))
{%- endmacro %}

{# Whether an object with one of these ids needs a temporary object. If so, it is dropped when that
   object's session ends, and no event trigger fires. #}
{% macro needs_temporary_object(ids) -%}
exists (
  with recursive above (classid, objid) as (
    select {{ catalog_of("id") }}, {{ oid_of("id") }} from unnest({{ ids }}) id
    union
    select d.refclassid, d.refobjid
    from above, lateral (
      select * from pg_depend
      where (classid, objid, objsubid) = (above.classid, above.objid, 0) offset 0) d
    where d.refobjid >= 16384)
  select from above
  where classid = 'pg_namespace'::regclass
    and (objid = pg_my_temp_schema() or pg_is_other_temp_schema(objid)))
{%- endmacro %}
