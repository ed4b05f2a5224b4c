-- The name and the type of each column of the table $1, and the schemas that a statement on that
-- column may name: those of its type, and of its indexes' operators.
select attname, atttypid, concat_ws(',', typnamespace, (
    select string_agg(distinct oprnamespace::text, ',')
    from pg_index
    join pg_opclass c on c.oid = any (indclass)
    join pg_amop on amopfamily = opcfamily and amopstrategy = 3
    join pg_operator o on o.oid = amopopr
    where indrelid = attrelid and attnum = any (indkey)))
from pg_attribute join pg_type t on t.oid = atttypid
where attrelid = $1::oid and attnum > 0
