-- What a loader must know of each column of the table $1, to find the table's rows.
select a.attname,
       format_type(a.atttypid, -1),
       equality.operator,
       -- A domain over an enum has no operators. And a user could make one for a domain of theirs,
       -- in the schema of an extension's.
       case when equality.input = 'anyenum'::regtype or equality.input >= 16384
            then format_type(equality.input, -1) end as compared_as,
       equality.leads_an_index,
       a.atttypid = any ('{int2, int4, int8, text, varchar, uuid, date, timestamp, timestamptz,
                           bool, numeric}'::regtype[]) as has_built_in_equality,
       a.atttypid,
       format_type(a.atttypid, a.atttypmod),
       a.attrelid,
       exists (select from pg_index
               where (indisunique or indisexclusion)
                 and indrelid in (select a.attrelid
                                  union select relid from pg_partition_tree(a.attrelid)))
         as table_refuses_twins,
       -- Only for a base type, an enum or a range: unnest would take an array or a row apart.
       (select format_type(typarray, -1) from pg_type
        where oid = a.atttypid and typarray <> 0 and typtype in ('b', 'e', 'r')) as array_type,
       equality.is_unique,
       -- Of a table with several such indexes. An expression, a predicate or a generated column may
       -- read any column.
       (select count(*) > 1
               and bool_or(a.attnum = any (indkey) or indexprs is not null or indpred is not null
                           or exists (select from pg_attribute g
                                      where g.attrelid = indrelid and g.attnum = any (indkey)
                                        and g.attgenerated <> ''))
        from pg_index where (indisunique or indisexclusion) and indrelid = a.attrelid) as is_guarded
from pg_attribute a
left join lateral (
  -- The equality of the best B-tree index that has the column. Strategy 3 is "equal".
  select format('operator(%s.%s)', o.oprnamespace::regnamespace, o.oprname) as operator,
         c.opcintype as input,
         k.place = 1 and i.indpred is null as leads_an_index,
         i.indisunique and i.indisvalid and i.indnkeyatts = 1 and k.place = 1 and i.indpred is null
           and i.indcollation[0] = a.attcollation as is_unique
  from pg_index i,
       unnest(i.indkey::int2[], i.indclass::oid[]) with ordinality as k(attnum, class, place)
  join pg_opclass c on c.oid = k.class
  join pg_amop p on p.amopfamily = c.opcfamily
                and p.amoplefttype = c.opcintype and p.amoprighttype = c.opcintype
  join pg_operator o on o.oid = p.amopopr
  where i.indrelid = a.attrelid and k.attnum = a.attnum and p.amopstrategy = 3
    and c.opcmethod = (select oid from pg_am where amname = 'btree')
  order by i.indisreplident desc, i.indisprimary desc, c.opcdefault desc, k.place
  limit 1
) equality on true
where a.attrelid = to_regclass($1) and a.attnum > 0 and not a.attisdropped
