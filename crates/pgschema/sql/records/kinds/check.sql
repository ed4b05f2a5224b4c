{# A check on a table, or on a domain that is neither temporary nor a member of an extension. -#}
select
  jsonb_build_object(
    'name', o.conname,
    'keyword', 'CONSTRAINT',
    'parent', case
      when o.contypid = 0 then o.conrelid::int8
      else {{ base("pg_type") }} + o.contypid::int8
    end,
    'def', jsonb_build_object(
      'kind', 'check',
      'sql', {{ printed("pg_get_constraintdef(o.oid)") }},
      'not_valid', not o.convalidated,
      'inherited', o.coninhcount,
      'borrowed', not o.conislocal)),
  0::oid, o.conrelid, null::int8[], null::int8[]
where o.contypid = 0 or (
  not pg_is_other_temp_schema(o.connamespace)
  and o.connamespace <> pg_my_temp_schema()
  and not exists (
    select from pg_depend where (classid, objid, deptype) = ('pg_type'::regclass, o.contypid, 'e')))
