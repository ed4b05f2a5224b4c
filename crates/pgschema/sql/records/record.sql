{# The query for the records of one kind of object. Its template gives it:

     kind         the kind's catalog, its filter on the catalog's row `o`, and its file in kinds/
     oids         SQL for the array of the wanted objects' OIDs
     all_members  SQL for whether all members of extensions are wanted. If not, a member has a
                  record only if it is a relation or a schema, or may have changed since its script
     prints       SQL for whether definitions are printed. The server locks the tables that a
                  definition names while it prints it
     in_trigger   whether the functions of the schema txferry may be called

   A file in kinds/ describes the row `o`, can use the macros that are imported here, and yields:

     body         the fields of the record that are particular to the kind
     namespace    the OID of its schema, or 0
     whole        the OID of the table that it is a part of, or 0
     pieces       the ids of the objects whose dependencies count as its own
     defaults     the ids of its columns' defaults

   Under REPEATABLE READ a transaction can see both its own version of a catalog row and an older
   one. The newest counts, so these queries order by age(xmin) and take the first row. #}
{%- from "macros/identity.sql" import changed_identity, is_usable_key %}
{%- from "macros/ids.sql" import base, catalog_of, oid_of, rows_of %}
{%- from "macros/records.sql" import STANDS_ALONE, family_members, is_text_only,
      needs_temporary_object, operator, privileges, qualified, routine, users_options %}
{%- from "macros/scope.sql" import UNCARRIED_SCHEMAS, is_providers, is_user_relation %}
{%- macro printed(definition) %}case when {{ prints }} then {{ definition }} end{% endmacro %}
{#- A condition on a row of pg_inherits. An old snapshot shows links that have been cut since. #}
{%- set still_inherits = "not txferry.is_gone(xmax)" if in_trigger else "true" %}
{#- Whether an old snapshot shows this row although another transaction has replaced it. #}
{%- macro is_replaced(row) %}
{%- if in_trigger and kind.catalog != "pg_user_mapping" -%}
({{ row }}.xmax <> '0' and txferry.is_gone({{ row }}.xmax))
{%- else %}false{% endif %}
{%- endmacro %}
{%- set class = "'" ~ kind.catalog ~ "'::regclass::oid" %}
{%- set id = base(kind.catalog) ~ " + o.oid::int8" %}
select distinct on (o.oid) jsonb_strip_nulls(
  jsonb_build_object(
    'format', {{ format }},
    'id', {{ id }},
    'stamps', array[hashtext(o.xmin::text || o.ctid::text)],
    'outdated', nullif({{ is_replaced("o") }}, false),
    'unprinted', nullif(not {{ prints }}, false),
    'schema', {{ base("pg_namespace") }} + nullif(k.namespace, 0)::int8,
    'schema_name', n.nspname,
    'comment', (
      select description from pg_description
      where (objoid, classoid, objsubid) = (o.oid, {{ class }}, 0)
      order by age(xmin) limit 1),
    'extension', member.extension,
    'regranted', nullif(member.regranted, false),
    'untouched', nullif(member.unwritten and not member.regranted, false),
    'needs', nullif(array_remove(needed.needs || member.extension, null), '{}'),
    'uses', needed.uses)
  || k.body
  || coalesce(tied.clauses, '{}'))
from {{ rows_of(kind.catalog) }} o
cross join lateral (
{% include kind.path %}
) k (body, namespace, whole, pieces, defaults)
left join pg_namespace n on n.oid = k.namespace
{#- A composite type is read from pg_class, but its privileges and its membership of an extension
    are those of its row in pg_type. Only such a type's body has an id. #}
cross join lateral (
  select
    case when k.body ? 'id' then 'pg_type'::regclass::oid else {{ class }} end,
    coalesce((k.body ->> 'id')::int8 & 4294967295, o.oid::int8)::oid,
    k.pieces || ({{ id }})
) own (classid, objid, ids)
left join lateral (
{% include "records/membership.sql" %}
) member (extension, regranted, unwritten) on true
{#- Each DEPENDS ON EXTENSION becomes one more clause of the object. #}
cross join lateral (
  select case when count(*) > 0 then jsonb_build_object('clauses',
    coalesce(nullif(k.body -> 'clauses', 'null'), '[]') || jsonb_agg(
      jsonb_build_object('key', tie, 'set', tie, 'unset', 'NO ' || tie, 'late', true)
      order by tie)) end
  from pg_depend d, lateral (
    select format('DEPENDS ON EXTENSION %I', extname)
    from pg_extension where oid = d.refobjid limit 1) ties (tie)
  where (d.classid, d.objid, d.deptype) = ({{ class }}, o.oid, 'x')
) tied (clauses)
cross join lateral (
{% include "records/dependencies.sql" %}
) needed (needs, uses)
where o.oid = any ({{ oids }})
  and (o.oid >= 16384 or {{ id }} = {{ base("pg_namespace") }} + 2200)
  and ({{ kind.filter }})
  and coalesce(n.nspname !~ {{ UNCARRIED_SCHEMAS }}, true)
  and (k.whole = 0 or (
    select bool_and({{ is_user_relation("c") }}
      and not (c.relkind in ('r', 'p') and {{ is_providers("c") }}))
    from pg_class c where c.oid = k.whole))
  {%- if kind.catalog == "pg_class" %}
  and not (o.relkind in ('r', 'p', 'S') and {{ is_providers("o") }})
  {%- endif %}
  and (k.body ->> 'keyword' = 'TABLE' or not {{ needs_temporary_object("own.ids") }})
  and (member.extension is null or {{ all_members }} or member.regranted or not member.unwritten
    or {{ class }} in ('pg_class'::regclass, 'pg_namespace'::regclass))
order by o.oid, age(o.xmin)
