{# A part of kinds/relation.sql. For each column of the relation `o`, it yields the column's number,
   the id of its default or generation expression, whether it is generated, and its JSON. -#}
select distinct on (a.attnum)
  a.attnum,
  {{ base("pg_attrdef") }} + d.oid::int8,
  a.attgenerated <> '',
  case when a.attisdropped then jsonb_build_object('attnum', a.attnum, 'dropped', true)
  else jsonb_build_object(
    'attnum', a.attnum,
    'stamps', array[hashtext(a.xmin::text || a.ctid::text
      {#- Renaming or validating a NOT NULL constraint leaves the column's own row as it is. #}
      {%- if version >= 18 %} || coalesce(case when a.attnotnull then (
        select k.xmin::text || k.ctid::text from pg_constraint k
        where conrelid = o.oid and contype = 'n' and conkey[1] = a.attnum
        order by age(xmin) limit 1) end, '')
      {%- endif %})],
    'outdated', nullif({{ is_replaced("a") }}, false),
    'name', a.attname,
    'type_name', format_type(a.atttypid, a.atttypmod),
    'type_key', array[a.atttypid::int8, a.atttypmod, a.attcollation::int8],
    'collation', nullif(a.attcollation, t.typcollation)::regcollation::text,
    'text_only', case
      when t.typtype = 'b' and t.typelem = 0 then nullif({{ is_text_only("t") }}, false)
      {#- A domain, an array, a composite or a range goes as text if any type inside it must. #}
      else (
        with recursive inside (oid) as (
          select t.oid
          union
          select part
          from inside,
            lateral (select * from pg_type where oid = inside.oid offset 0) whole,
            lateral (
              select whole.typbasetype
              union all
              select whole.typelem
              union all
              select atttypid from pg_attribute where attrelid = whole.typrelid and attnum > 0
              union all
              select rngsubtype from pg_range where whole.oid in (rngtypid, rngmultitypid)
            ) parts (part)
          where part <> 0)
        select nullif(bool_or({{ is_text_only("t") }}), false)
        from inside, lateral (select * from pg_type where oid = inside.oid offset 0) t)
    end,
    'expression', case
      when d.oid is null or not {{ prints }} then null
      when a.attgenerated <> '' or not {{ needs_temporary_object("d.ids") }}
        then pg_get_expr(d.adbin, o.oid)
    end,
    'expression_oid', d.oid::int8,
    'expression_unseen', nullif(a.atthasdef and d.oid is null, false),
    'generated', nullif(a.attgenerated, ''),
    'identity', nullif(a.attidentity, ''),
    'missing', case when a.atthasmissing then array_to_string(a.attmissingval, '') end,
    'not_null', case when a.attnotnull then coalesce(
      {%- if version >= 18 %}
      (select jsonb_build_object(
          'name', conname,
          'outdated', nullif({{ is_replaced("k") }}, false),
          'not_valid', not convalidated,
          'no_inherit', connoinherit,
          'inherited', coninhcount,
          'borrowed', not conislocal,
          'comment', obj_description(oid, 'pg_constraint'))
        from pg_constraint k where conrelid = o.oid and contype = 'n' and conkey[1] = a.attnum
        order by age(xmin) limit 1),
      {%- endif %}
      '{}'::jsonb) end,
    'inherited', nullif(a.attinhcount, 0),
    'borrowed', nullif(not a.attislocal, false),
    'statistics', nullif(a.attstattarget, -1),
    'type_storage', t.typstorage,
    'storage_mode', nullif(a.attstorage, t.typstorage),
    'compression', nullif(a.attcompression, ''),
    'storage', {{ users_options("a.attoptions") }},
    'options', a.attfdwoptions,
    'acl', a.attacl::text[],
    'comment', (
      select description from pg_description
      where (objoid, classoid, objsubid) = (o.oid, 'pg_class'::regclass, a.attnum)
      order by age(xmin) limit 1))
  end
from pg_attribute a
left join lateral (select * from pg_type where oid = a.atttypid limit 1) t on true
left join lateral (
  select *, array[{{ base("pg_attrdef") }} + oid::int8] as ids from pg_attrdef
  where (adrelid, adnum) = (o.oid, a.attnum) and a.atthasdef
  order by age(xmin) limit 1) d on true
where a.attrelid = o.oid and a.attnum > 0
order by a.attnum, age(a.xmin)
