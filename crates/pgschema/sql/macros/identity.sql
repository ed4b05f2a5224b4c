{# Replica identities, by the letters of pg_class.relreplident: 'd' for the primary key, 'i' for an
   index, 'f' for the full row and 'n' for nothing. #}

{# Whether the key of a unique index, given as its row of pg_index, always finds one row and is sent
   in full. Stored generated columns are sent from PostgreSQL 18, and virtual ones never. #}
{% macro is_usable_key(index) -%}
({{ index }}.indisvalid and {{ index }}.indimmediate and not exists (
  select from pg_attribute
  where attrelid = {{ index }}.indrelid
    and attnum = any ({{ index }}.indkey[0:{{ index }}.indnkeyatts - 1])
    and attgenerated {% if version >= 18 %}= 'v'{% else %}<> ''{% endif %}))
{%- endmacro %}

{# The identity under which a table can be published, or null if there is none. It is the user's
   choice, `own`, if that works. FULL does not work with a virtual generated column. #}
{% macro workable_identity(table, own) -%}
(select case
    when {{ own }} = 'd' and has_key then 'd'
    when {{ own }} = 'i' and has_index then 'i'
    when not exists (
      select from pg_attribute
      where attrelid = {{ table }} and attgenerated = 'v' and not attisdropped) then 'f'
    when has_key then 'd'
  end::"char"
  from (
    select bool_or(i.indisprimary), bool_or(i.indisreplident)
    from pg_index i where i.indrelid = {{ table }} and {{ is_usable_key("i") }}
  ) indexes (has_key, has_index))
{%- endmacro %}

{# A subquery with one row if txferry has changed the table's identity: the user's identity (own),
   txferry's (ours), and the user's index (own_index). txferry.mark_identity stores them. #}
{% macro changed_identity(table) -%}
(select
    substr(e.enumlabel, 1, 1)::"char" as own,
    substr(e.enumlabel, 2, 1)::"char" as ours,
    nullif(substr(e.enumlabel, 3), '')::oid as own_index
  from pg_type mark join pg_enum e on e.enumtypid = mark.oid
  where mark.typname = ('identity_' || {{ table }})::name
    and mark.typnamespace = to_regnamespace('txferry')
  limit 1)
{%- endmacro %}
