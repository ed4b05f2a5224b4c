-- About what share of the table $1 a search for one of its rows reads, through its best index.
select greatest(coalesce(min(
    case when i.indisunique and not exists (
           select from pg_attribute
           where attrelid = c.oid and attnum = any (i.indkey) and not attnotnull) then 0
         when s.attname is not null then greatest(
           s.most_common_freqs[1] ^ 2,
           s.null_frac ^ 2,
           1 / greatest(n_distinct, -n_distinct * c.reltuples, 1))
         when i.indisunique then 0
         -- This is the planner's own guess.
         else 0.005 end), 1), 1e-12)
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
join pg_index i on i.indrelid = c.oid and i.indpred is null and i.indisvalid
join pg_attribute a on a.attrelid = c.oid and a.attnum = i.indkey[0]
left join pg_stats s on (s.schemaname, s.tablename, s.attname) = (n.nspname, c.relname, a.attname)
where c.oid = $1::oid
