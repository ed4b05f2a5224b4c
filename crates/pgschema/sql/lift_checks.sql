-- Drops some checks on the target, and keeps in a setting what restore_checks.sql needs to know of
-- them.
declare
  oids pg_catalog.oid[] := array(
    select oid from pg_catalog.pg_constraint where (conrelid, contypid, conname) in ({checks}));
  saved pg_catalog.jsonb;
  dropped pg_catalog.oid[] := '{}';
  next record;
begin
  select pg_catalog.jsonb_object_agg(oid::pg_catalog.text, pg_catalog.to_jsonb(k)) into saved from (
    select oid, conrelid, contypid, conname, convalidated, conislocal,
      case when contypid = 0 then 'TABLE ' || conrelid::pg_catalog.regclass
           else 'DOMAIN ' || contypid::pg_catalog.regtype end as whole,
      pg_catalog.regexp_replace(
        pg_catalog.pg_get_constraintdef(oid), ' NOT VALID$', '') as definition,
      pg_catalog.obj_description(oid, 'pg_constraint') as comment
    from pg_catalog.pg_constraint where oid = any (oids)) k;
  -- Dropping a parent's check takes its copies with it, except those that are a child's own too.
  loop
    select oid, conname into next from pg_catalog.pg_constraint
    where oid = any (oids) and coninhcount = 0 limit 1;
    exit when not found;
    execute pg_catalog.format('ALTER %s DROP CONSTRAINT %I',
      saved -> next.oid::pg_catalog.text ->> 'whole', next.conname);
    dropped := pg_catalog.array_prepend(next.oid, dropped);
  end loop;
  perform pg_catalog.set_config(
    {setting},
    pg_catalog.jsonb_build_object(
      'saved', coalesce(saved, '{}'),
      'dropped', dropped::pg_catalog.text[])::pg_catalog.text,
    true);
end
