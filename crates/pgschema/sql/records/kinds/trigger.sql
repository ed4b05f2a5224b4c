{# A trigger, unless it enforces a key or calls a function in a schema that is not replicated, as
   those of the write fence do. -#}
select
  jsonb_build_object(
    'name', o.tgname,
    'keyword', 'TRIGGER',
    'parent', o.tgrelid::int8,
    'from', {{ base("pg_trigger") }} + nullif(o.tgparentid, 0)::int8,
    'def', jsonb_build_object(
      'kind', 'hook',
      'sql', {{ printed("pg_get_triggerdef(o.oid)") }},
      'enabled', o.tgenabled,
      'on_truncate', o.tgtype & 32 <> 0,
      'shape', hashtextextended(
        row(o.tgfoid, o.tgtype, o.tgattr, o.tgargs, o.tgqual, o.tgoldtable, o.tgnewtable)::text,
        0)::text)),
  0::oid, o.tgrelid, null::int8[], null::int8[]
where (o.tgconstraint = 0
    or exists (select from pg_constraint where oid = o.tgconstraint and contype = 't'))
  and not exists (
    select from pg_proc p join pg_namespace n on n.oid = pronamespace
    where p.oid = o.tgfoid and nspname ~ {{ UNCARRIED_SCHEMAS }})
