-- Puts back the checks that lift_checks.sql has dropped, children's before their parents'. The
-- statement `ddl` for the check `k` may run a user's code, so the renderer fills in how it is run.
declare
  lifted pg_catalog.jsonb := pg_catalog.current_setting({setting});
  id pg_catalog.text;
  k record;
  ddl pg_catalog.text;
begin
  for id in select pg_catalog.jsonb_array_elements_text(lifted -> 'dropped') loop
    select * into k from pg_catalog.jsonb_to_record(lifted -> 'saved' -> id) saved (
      conrelid pg_catalog.oid,
      contypid pg_catalog.oid,
      conname pg_catalog.name,
      whole pg_catalog.text,
      definition pg_catalog.text);
    ddl := pg_catalog.format(
      'ALTER %s ADD CONSTRAINT %I %s NOT VALID', k.whole, k.conname, k.definition);
    {run}
  end loop;
  for k in
    select saved.*
    from pg_catalog.jsonb_each(lifted -> 'saved'), pg_catalog.jsonb_to_record(value) saved (
      conrelid pg_catalog.oid,
      contypid pg_catalog.oid,
      conname pg_catalog.name,
      convalidated boolean,
      conislocal boolean,
      whole pg_catalog.text,
      comment pg_catalog.text)
  loop
    if k.comment is not null then
      execute pg_catalog.format('COMMENT ON CONSTRAINT %I ON %s IS %L',
        k.conname, pg_catalog.regexp_replace(k.whole, '^TABLE ', ''), k.comment);
    end if;
    if pg_catalog.has_table_privilege('pg_catalog.pg_constraint', 'UPDATE') then
      update pg_catalog.pg_constraint set convalidated = k.convalidated, conislocal = k.conislocal
      where (conrelid, contypid, conname) = (k.conrelid, k.contypid, k.conname);
    elsif k.convalidated then
      begin
        ddl := pg_catalog.format('ALTER %s VALIDATE CONSTRAINT %I', k.whole, k.conname);
        {run}
      exception when others then
        null; -- It stays NOT VALID, which `verify` names.
      end;
    end if;
  end loop;
end
