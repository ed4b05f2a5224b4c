{# A table, a foreign table, a view, a materialized view or a composite type. -#}
select
  jsonb_build_object(
    'name', o.relname,
    'keyword', case o.relkind
      when 'f' then 'FOREIGN TABLE'
      when 'v' then 'VIEW'
      when 'm' then 'MATERIALIZED VIEW'
      when 'c' then 'TYPE'
      else 'TABLE'
    end,
    'owner', pg_get_userbyid(o.relowner),
    'acl', {{ privileges("o.relacl", "r", "o.relowner") }},
    'storage', {{ users_options("o.reloptions") }} || (
      select array_agg('toast.' || option)
      from pg_class toast, unnest({{ users_options("toast.reloptions") }}) option
      where toast.oid = o.reltoastrelid),
    'options', (
      select ftoptions from pg_foreign_table where ftrelid = o.oid order by age(xmin) limit 1),
    'def', jsonb_build_object(
      'kind', 'relation',
      'relkind', o.relkind,
      'unlogged', o.relpersistence = 'u',
      'columns', columns.list,
      'key', (
        select i.indkey[0:i.indnkeyatts - 1] from pg_index i
        where i.indrelid = o.oid
          and case o.relreplident when 'i' then i.indisreplident else i.indisprimary end
          and {{ is_usable_key("i") }}
        order by age(i.xmin) limit 1),
      {#- The target gets the identity that the user chose, and not one that txferry has set. #}
      'identity', coalesce(
        (select own from {{ changed_identity("o.oid") }} known where ours = o.relreplident),
        o.relreplident),
      'full_for_nothing', exists (
        select from {{ changed_identity("o.oid") }} known where own = 'n' and o.relreplident = 'f'),
      'parents', (
        select array_agg(inhparent::int8 order by inhseqno)
        from pg_inherits where inhrelid = o.oid and {{ still_inherits }}),
      'bound', {{ printed("pg_get_expr(o.relpartbound, o.oid)") }},
      'partition_key', case when {{ prints }} and o.relkind = 'p' then pg_get_partkeydef(o.oid) end,
      'of_type', {{ base("pg_type") }} + nullif(o.reloftype, 0)::int8,
      'method', (select amname from pg_am where oid = o.relam and amname <> 'heap'),
      'server', (
        select srvname from pg_foreign_table, pg_foreign_server s
        where ftrelid = o.oid and s.oid = ftserver limit 1),
      'row_security', o.relrowsecurity,
      'force_row_security', o.relforcerowsecurity,
      'query', case when {{ prints }} and o.relkind in ('v', 'm') then pg_get_viewdef(o.oid) end,
      'populated', o.relkind = 'm' and o.relispopulated))
  {#- A composite type takes its id, its privileges and its comment from its row in pg_type. #}
  || case when o.relkind <> 'c' then '{}' else (
    select jsonb_build_object(
      'id', {{ base("pg_type") }} + t.oid::int8,
      'acl', {{ privileges("t.typacl", "T", "t.typowner") }},
      'comment', obj_description(t.oid, 'pg_type'))
    from pg_type t where t.oid = o.reltype order by age(t.xmin) limit 1) end,
  o.relnamespace,
  0::oid,
  columns.generated || array(
    select {{ base("pg_rewrite") }} + oid::int8
    from pg_rewrite where ev_class = o.oid and rulename = '_RETURN'),
  columns.defaults
from (
  select
    jsonb_agg(body order by attnum),
    array_agg(expression) filter (where generated and expression is not null),
    array_agg(expression) filter (where not generated and expression is not null)
  from (
{% include "records/columns.sql" %}
  ) each_column (attnum, expression, generated, body)
) columns (list, generated, defaults)
