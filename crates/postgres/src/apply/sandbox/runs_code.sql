-- Whether a statement on the table $1, with its partitions if $2, may run code that its owner $3
-- has chosen. $4 says whether it writes. A statement that only reads still has the planner compute
-- the constant parts of indexes, statistics and partition keys, and of partitions' checks.
--
-- The server records no dependency on a built-in function, so this searches the stored expressions.
with recursive
tables (id) as (
  select $1::oid
  union all
  select inhrelid from pg_inherits join tables on inhparent = id where $2::bool),
reached (kind, id, tree) as (
  select own.* from tables t, lateral (
    select 'expression', 0::oid, concat(indexprs, indpred) collate "C" from pg_index
    where indrelid = t.id and (indexprs is not null or indpred is not null)
    union all
    select 'expression', 0, stxexprs::text from pg_statistic_ext where stxrelid = t.id
    union all
    select 'expression', 0, partexprs::text
    from pg_partition_ancestors(t.id) join pg_partitioned_table on partrelid = relid
    union all
    select 'expression', 0, conbin::text from pg_constraint
    where conrelid = t.id and contype = 'c' and ($4::bool or $2)
    union all
    select 'expression', 0, adbin::text
    from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
    where adrelid = t.id and attgenerated <> '' and $4
    union all
    select 'type', atttypid, null from pg_attribute
    where attrelid = t.id and attnum > 0 and atttypid >= 16384 and $4
    union all
    select 'expression', 0, tgqual::text from pg_trigger
    where tgrelid = t.id and tgenabled in ('A', 'R') and $4
    union all
    select 'function', tgfoid, null
    from pg_trigger join pg_proc p on p.oid = tgfoid join pg_roles r on r.oid = proowner
    where tgrelid = t.id and tgenabled in ('A', 'R') and $4
      and not rolsuper and rolname <> current_user
    union all
    select 'expression', 0, ev_action::text from pg_rewrite
    where ev_class = t.id and ev_enabled in ('A', 'R') and $4) own
  union
  select next.* from reached r, lateral (
    select 'function', case when m[1] = 'opno' then (select oprcode::oid from pg_operator
                                                     where oid = m[2]::oid)
                            else m[2]::oid end, null
    from regexp_matches(r.tree, ':(funcid|opno) (\d+)', 'g') m
    union all
    select 'type', m[1]::oid, null
    from regexp_matches(r.tree, ':\w*(?:type|typeid|typid) (\d{5,10})', 'g') m
    union all
    select 'expression', 0, concat(prosqlbody, proargdefaults) from pg_proc
    where r.kind = 'function' and oid = r.id
    union all
    select * from (
      select 'type', unnest(array[typbasetype, typelem]), null from pg_type where oid = r.id
      union all
      select 'type', atttypid, null from pg_type t join pg_attribute on attrelid = typrelid
      where t.oid = r.id and attnum > 0
      union all
      select 'type', rngtypid, null from pg_range where rngmultitypid = r.id
      union all
      select 'type', rngsubtype, null from pg_range where rngtypid = r.id
      union all
      select 'function', rngsubdiff::oid, null from pg_range where rngtypid = r.id
      union all
      select 'expression', 0, conbin::text from pg_constraint where contypid = r.id
      union all
      -- Some built-in functions look for such a cast of their argument.
      select 'function', castfunc, null from pg_cast
      where castsource = r.id and casttarget = any ('{text, json, jsonb}'::regtype[])) parts
    where r.kind = 'type' and r.id >= 16384) next)
select exists (select from reached where tree ~ ':rtable \(')
  or exists (
    select from reached
    join pg_proc p on kind = 'function' and p.oid = id
    join pg_language l on l.oid = prolang
    join pg_roles r on r.oid = proowner
    where not (
      (rolsuper or rolname = current_user)
      and has_function_privilege($3::oid, p.oid, 'execute')
      -- What any other body calls cannot be known.
      and (lanname in ('c', 'internal') or prosqlbody is not null)
      -- These run queries, look into other objects, or tell more to a privileged role.
      and proname !~ '_to_xml|^pg_(?!column_size|typeof)|^current_setting|^satisfies_hash'
      and not 'cstring'::regtype = any (proargtypes)
      and (provolatile <> 'v' or proname in ('random', 'clock_timestamp', 'gen_random_uuid'))))
