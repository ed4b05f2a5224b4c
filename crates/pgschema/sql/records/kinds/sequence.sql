{# A sequence. `d` is its dependency on the column that owns it, which is internal ('i') if that is
   an identity column. -#}
select
  jsonb_build_object(
    'name', o.relname,
    'keyword', 'SEQUENCE',
    'owner', pg_get_userbyid(o.relowner),
    'acl', {{ privileges("o.relacl", "s", "o.relowner") }},
    'def', jsonb_build_object(
      'kind', 'sequence',
      'type_name', format_type(s.seqtypid, null),
      'parameters', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE',
        s.seqincrement, s.seqmin, s.seqmax, s.seqstart, s.seqcache,
        case when not s.seqcycle then 'NO ' end),
      'unlogged', o.relpersistence = 'u',
      'owned_by', case when d.refobjid is not null then array[d.refobjid::int8, d.refobjsubid] end,
      'identity', d.deptype = 'i'))
  || case
    when d.deptype = 'i' then jsonb_build_object('needs', array[d.refobjid::int8])
    else '{}'
  end,
  o.relnamespace, {{ STANDS_ALONE }}
from pg_sequence s
left join lateral (
  select * from pg_depend
  where (classid, objid, refclassid) = ('pg_class'::regclass, o.oid, 'pg_class'::regclass)
    and deptype in ('a', 'i')
  order by age(xmin) limit 1) d on true
where s.seqrelid = o.oid
order by age(s.xmin) limit 1
