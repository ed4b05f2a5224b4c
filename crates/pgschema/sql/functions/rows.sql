{% from "macros/settings.sql" import VALUE_SETTINGS, set_clauses, users_path %}
-- Reads tables for the event triggers. Those run with the installer's rights, and so must call no
-- function of a user's. Values are printed by format(), which uses a type's output function and no
-- cast.

-- Whether planning a query on the table may call a user's function. The planner runs the constant
-- parts of the expressions of a table's indexes and statistics.
create or replace function txferry.planner_calls_users_code(rel oid) returns boolean
language plpgsql as $$
begin
  return exists (
    select from pg_depend part
    join pg_depend used on (used.classid, used.objid) = (part.classid, part.objid)
    left join pg_operator operator
      on (used.refclassid, used.refobjid) = ('pg_operator'::regclass, operator.oid)
    join pg_proc p on p.oid = coalesce(
      operator.oprcode, case when used.refclassid = 'pg_proc'::regclass then used.refobjid end)
    where (part.refclassid, part.refobjid) = ('pg_class'::regclass, rel)
      and part.classid in ('pg_class'::regclass, 'pg_statistic_ext'::regclass)
      and p.oid >= 16384
      and p.prolang not in (select oid from pg_language where lanname in ('c', 'internal'))
    union all
    select from pg_index i
    join pg_depend used on (used.classid, used.objid) = ('pg_class'::regclass, i.indexrelid)
    where i.indrelid = rel and i.indisexclusion
      and used.refclassid in ('pg_proc'::regclass, 'pg_operator'::regclass));
end $$;

-- Opens a cursor for a query of one text column on a table.
--
-- If the planner may call a user's function, the query runs as the table's owner, who gains nothing
-- by it, through a view that lends the right to read. Such functions may name objects without their
-- schema, so it has the users' search_path. It runs to its end here, before any row is sent, so
-- that messages which those functions emit are not taken for rows.
create or replace function txferry.open_rows(rel oid, query text) returns refcursor
language plpgsql
set constraint_exclusion = off set row_security = off set cursor_tuple_fraction = 1
{{ set_clauses(VALUE_SETTINGS) }} as $$
declare
  rows refcursor;
  reader text := format('txferry.as_owner_%s', pg_backend_pid());
begin
  if not txferry.planner_calls_users_code(rel) then
    open rows no scroll for execute query;
    return rows;
  end if;

  perform txferry.run(format($f$
    create view %1$s (line) as %3$s;
    grant select on %1$s to %2$s;
    create function %1$s() returns setof text language sql security definer
      begin atomic select line from %1$s; end;
    alter function %1$s owner to %2$s;
    select pg_catalog.set_config('search_path', %4$L, true);
    alter function %1$s() set search_path from current;
    select pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true) $f$,
    reader,
    (select relowner::regrole from pg_class where oid = rel order by age(xmin) limit 1),
    query,
    {{ users_path() }}));
  open rows scroll for execute format('select * from %s()', reader);
  move next in rows;
  if pg_catalog.current_setting('search_path') operator(pg_catalog.<>) 'pg_catalog, pg_temp' then
    raise 'a function in an index changed the search_path';
  end if;
  move prior in rows;
  perform txferry.run(format('drop function %1$s; drop view %1$s', reader));
  return rows;
end $$;

-- Sends a cursor's lines as the table's rows, in messages of about a megabyte, and closes it. A
-- null stands for a row that is too large.
create or replace function txferry.send_cursor(rel oid, rows refcursor) returns void
language plpgsql {{ set_clauses(VALUE_SETTINGS) }} as $$
declare
  line text;
  lines text[] := array[]::text[];
  bytes int8 := 0;
begin
  perform txferry.note(jsonb_build_object('rows_begin', jsonb_build_object('table', rel::int8)));
  loop
    fetch rows into line;
    if line is null and found then
      raise program_limit_exceeded;
    end if;
    if bytes > 0 and (line is null or bytes + octet_length(line) > 1000000) then
      perform pg_logical_emit_message(true, 'txferry',
        convert_to(array_to_string(lines, E'\n') || E'\n', {{ portable_encoding }}));
      lines := array[]::text[];
      bytes := 0;
    end if;
    exit when line is null;
    lines := array_append(lines, line);
    bytes := bytes + octet_length(line) + 1;
  end loop;
  close rows;
  perform txferry.note(jsonb_build_object('rows_end', jsonb_build_object('table', rel::int8)));
end $$;

-- An SQL expression that prints a row `t` of the table as COPY does, without its generated columns.
--
-- Printing takes about six times a row's size in memory, so it gives null for one of over 64 MB.
-- That is told without reading the values, and only text and bytea tell their uncompressed size.
create or replace function txferry.copy_line(rel oid) returns text
language plpgsql as $$
declare
  shape oid := rel;
  twin text := format('txferry.twin_%s', pg_backend_pid());
  fields text;
  size text;
begin
  -- An old snapshot may not show the table's columns as they are now, but it shows those of a copy.
  if txferry.has_old_snapshot() then
    perform txferry.run(
      format('create unlogged table %s (like %s including generated)', twin, rel::regclass));
    shape := twin::regclass;
  end if;
  select string_agg(
    format($f$case when num_nulls(t.%I) = 1 then E'\\N' else %s end$f$, attname, case
      -- Booleans, numbers, dates, timestamps and UUIDs hold nothing that must be escaped.
      when atttypid in (16, 20, 21, 23, 700, 701, 1082, 1114, 1184, 1700, 2950) then printed
      else format($f$replace(replace(replace(replace(%s,
        E'\\', E'\\\\'), E'\n', E'\\n'), E'\r', E'\\r'), E'\t', E'\\t')$f$, printed)
    end),
    ', ' order by attnum),
    string_agg(format(' + coalesce(%s(t.%I), 0)',
      case when atttypid in (17, 25, 1043) then 'octet_length' else 'pg_column_size' end,
      attname), '') filter (where attlen = -1)
  into fields, size
  from pg_attribute, format($f$format('%%s', t.%I) collate "C"$f$, attname) printed
  where attrelid = shape and attnum > 0 and not attisdropped and attgenerated = '';
  if shape <> rel then
    perform txferry.run(format('drop table %s', twin));
  end if;
  return format(
    $f$case when 0::int8 %s <= 64000000 then array_to_string(array[%s]::text[], E'\t') end$f$,
    size, fields);
end $$;

-- Sends all of a table's rows in COPY's text format. Row security that is forced on the table's
-- owner is lifted meanwhile. If a row is too large, none is sent, and the table is read again.
create or replace function txferry.send_rows(rel oid) returns void
language plpgsql as $$
declare
  forced boolean := row_security_active(rel)
    and (select bool_or(relforcerowsecurity) from pg_class where oid = rel);
  line text := txferry.copy_line(rel);
begin
  if forced then
    perform txferry.run(format('alter table only %s no force row level security', rel::regclass));
  end if;
  perform txferry.send_cursor(rel,
    txferry.open_rows(rel, format('select %s from only %s t', line, rel::regclass)));
  if forced then
    perform txferry.run(format('alter table only %s force row level security', rel::regclass));
  end if;
exception when program_limit_exceeded then
  perform txferry.report_objects(
    format('a row of %s is too large to send with a statement', rel::regclass), array[rel::int8]);
end $$;

-- A digest of a materialized view's rows, with which the target compares its own refresh.
create or replace function txferry.digest(view oid) returns text
language plpgsql {{ set_clauses(VALUE_SETTINGS) }} as $$
declare
  rows refcursor := txferry.open_rows(
    view, replace({{ digest_query }}, '{view}', view::regclass::text));
  digest text;
begin
  fetch rows into digest;
  close rows;
  return digest;
end $$;
