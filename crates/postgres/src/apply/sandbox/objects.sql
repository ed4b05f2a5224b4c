-- The objects of a sandbox, whose schema is called {home} here. See mod.rs for how they work.
create schema {home};

create function {home}.quietly(ddl text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
{quietly}
$$;

-- The statement that takes back what default privileges have granted on a new object.
create function {home}.sealing(object text) returns text
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  return format('revoke all on %s from public%s;', object, (
    select string_agg(distinct ', ' || grantee::regrole, '')
    from pg_default_acl, aclexplode(defaclacl)
    where pg_get_userbyid(defaclrole) = current_user and grantee not in (0, defaclrole)));
end $$;

-- Makes the door of a role: a function that runs a statement with that role's rights, and in which
-- no other role can be taken up. The role could alter it, so each use looks at it again.
create function {home}.admit(runner regrole) returns text
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  door text := '{home}.door_' || runner::oid;
  signature text := door || '(text, refcursor)';
  is_sound boolean := (
    select prosecdef and proowner = runner from pg_proc where oid = to_regprocedure(signature));
begin
  if not is_sound then
    raise 'code of the role % has altered txferry''s function %', runner, door;
  elsif is_sound is null then
    perform {home}.quietly(format(
      'create function %1$s(statement text, lines refcursor) returns int8
       language plpgsql security definer as %2$L; %3$s
       grant usage, create on schema {home} to %4$s;
       alter function %5$s owner to %4$s;
       revoke create on schema {home} from %4$s',
      door,
      'declare
         written pg_catalog.int8 := 0;
       begin
         perform pg_catalog.set_config(
           ''search_path'', pg_catalog.current_setting(''txferry.users_path''), true);
         if lines is null then
           execute statement;
           get diagnostics written = row_count;
         else
           open lines no scroll for execute statement;
         end if;
         return written;
       end',
      {home}.sealing('function ' || signature), runner, signature));
  end if;
  return door;
end $$;

-- Does the task that `run` has left. A user's code may have changed the search_path by the time
-- that the door returns, so nothing after that looks up a name.
create function {home}.enter() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  task text[] := nullif(current_setting('txferry.task', true), '');
  answer refcursor := 'txferry_answer';
  written int8;
begin
  if task is not null then
    execute format('select %s($1, $2)', task[1]) into written using task[2], task[3]::refcursor;
    open answer for select written;
  end if;
  return false;
end $$;

-- ANALYZE of this table calls `enter` once, in a security-restricted operation.
create function {home}.gate(boolean) returns boolean
language plpgsql immutable as 'begin return {home}.enter(); end';
create unlogged table {home}.cell (is_there boolean) using heap;
alter table {home}.cell alter is_there set statistics 0;
create index on {home}.cell (is_there) where {home}.gate(is_there);
select pg_catalog.set_config('txferry.task', '', true);
insert into {home}.cell values (true);

-- How many rows this transaction has written to the catalogs that decide what a statement runs.
create function {home}.catalog_writes() returns numeric
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  return pg_stat_get_xact_tuples_updated('pg_namespace'::regclass)
    + sum(pg_stat_get_xact_tuples_inserted(id) + pg_stat_get_xact_tuples_updated(id))
  from unnest('{pg_class, pg_depend, pg_proc, pg_rewrite, pg_trigger, pg_type}'::regclass[]) id;
end $$;

-- Runs a statement as `runner`, and returns its number of rows. With `lines`, it opens a cursor of
-- that name instead. The role is lent what it lacks to look into the schemas `seen`, and to create
-- an object in the schema `filled`.
create function {home}.run(
  runner regrole, statement text, seen regnamespace[],
  is_ddl boolean default false, filled regnamespace default null, lines text default null)
returns int8 language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  door text := {home}.admit(runner);
  answer refcursor := 'txferry_answer';
  lend text;
  take_back text;
  catalog_writes numeric;
  written int8;
begin
  select string_agg(format('grant %s on schema %s to %s;', privilege, id, runner), ''),
         string_agg(format('revoke %s on schema %s from %s;', privilege, id, runner), '')
  into lend, take_back
  from (select unnest(seen), 'usage' union select filled, 'create') needed (id, privilege)
  where not has_schema_privilege(runner, id, privilege);
  if lend is not null then
    perform pg_advisory_xact_lock({turns}, 0);
    perform {home}.quietly(lend);
  end if;
  catalog_writes := {home}.catalog_writes();
  perform set_config('txferry.task', array[door, statement, lines]::text, true);
  analyze {home}.cell;
  perform set_config('txferry.task', '', true);
  fetch answer into written;
  close answer;
  if not is_ddl and {home}.catalog_writes() <> catalog_writes then
    raise 'code of the role % has tried to change the target''s schema', runner
      using errcode = 'insufficient_privilege';
  end if;
  if lend is not null then
    perform {home}.quietly(take_back);
  end if;
  return written;
end $$;

-- A view through which `runner` reaches a table's rows as txferry's role would, whatever the
-- table's privileges and policies. Functions still run as the role that uses the view.
create function {home}.view_of(runner regrole, rel regclass, with_partitions boolean) returns text
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  view text := format('{home}.rows_%s_%s_%s', runner::oid, rel::oid, with_partitions);
begin
  if to_regclass(view) is null then
    perform {home}.quietly(format(
      'create view %1$s as select *, tableoid, ctid, xmax from %2$s %3$s; %4$s
       grant select, insert, update, delete on %1$s to %5$s',
      view, case when not with_partitions then 'only' end, rel, {home}.sealing(view), runner));
  end if;
  return view;
end $$;

create function {home}.delete_all(runner regrole, rel regclass) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  view text := {home}.view_of(runner, rel, false);
begin
  perform {home}.run(runner, 'delete from ' || view, '{}');
  perform {home}.quietly('drop view ' || view);
end $$;

-- A type that reads the same text and the same bytes as `original`, and has no domain's checks
-- anywhere within it.
create function {home}.unchecked(original regtype) returns regtype
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  twin text := '{home}.type_' || original::oid;
  t pg_type;
  part regtype;
  definition text;
begin
  if to_regtype(twin) is not null then
    return to_regtype(twin);
  end if;
  select * into t from pg_type where oid = original;
  if t.typtype = 'd' then
    definition := format('create domain %s as %s',
      twin, format_type({home}.unchecked(t.typbasetype), -1));
  elsif t.typsubscript = 'array_subscript_handler'::regproc then
    part := {home}.unchecked(t.typelem);
    return case when part <> t.typelem then (select typarray from pg_type where oid = part)
                else original::oid end;
  elsif t.typtype = 'm' then
    part := {home}.unchecked((select rngtypid from pg_range where rngmultitypid = original));
    return (select rngmultitypid from pg_range where rngtypid = part);
  elsif t.typtype = 'r' then
    select format('create type %s as range (subtype = %s, subtype_opclass = %s.%I%s)',
      twin, format_type(subtype, -1), opcnamespace::regnamespace, opcname,
      ', collation = ' || nullif(rngcollation, 0)::regcollation)
    into definition
    from pg_range join pg_opclass c on c.oid = rngsubopc, {home}.unchecked(rngsubtype) subtype
    where rngtypid = original and subtype <> rngsubtype;
  elsif t.typtype = 'c' then
    select format('create type %s as (%s)', twin,
      string_agg(format('%I %s', attname, format_type(field, -1)), ', ' order by attnum))
    into definition
    from (select attname, attnum, atttypid, {home}.unchecked(atttypid) as field from pg_attribute
          where attrelid = t.typrelid and attnum > 0 and not attisdropped) fields
    having bool_or(field <> atttypid);
  end if;
  if definition is null then
    return original;
  end if;
  perform {home}.quietly(definition);
  return to_regtype(twin);
end $$;

-- A table that takes values of these types by COPY without running any code, and a query that gives
-- them their real types, as the columns c0, c1 and so on.
create function {home}.stage(runner regrole, types regtype[], out stage text, out query text)
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  wanted regtype;
  base regtype;
  staged regtype;
  columns text[] := '{}';
  casts text[] := '{}';
begin
  stage := format('{home}.stage_%s_%s',
    runner::oid, left(encode(sha256(textsend(types::oid[]::text)), 'hex'), 32));
  foreach wanted in array types loop
    base := wanted;
    while (select typtype = 'd' from pg_type where oid = base) loop
      base := (select typbasetype from pg_type where oid = base);
    end loop;
    staged := {home}.unchecked(base);
    -- The value goes through its text. A user may have made a cast from `text` that does more.
    casts := casts || format('c%1$s%2$s::%3$s as c%1$s', cardinality(columns),
      case when staged <> base then '::pg_catalog.bpchar' end, format_type(wanted, -1));
    columns := columns || format('c%s %s', cardinality(columns), format_type(staged, -1));
  end loop;
  query := format('select %s from %s', array_to_string(casts, ', '), stage);
  if to_regclass(stage) is null then
    perform {home}.quietly(format(
      'create unlogged table %1$s (%2$s) using heap; %3$s grant select on %1$s to %4$s',
      stage, array_to_string(columns, ', '), {home}.sealing(stage), runner));
  end if;
end $$;

-- Empties a stage. TRUNCATE takes longer than deleting a few rows.
create function {home}.clear(stage regclass) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  execute case when pg_table_size(stage) > 128 * 1024 then 'truncate ' else 'delete from ' end
    || stage;
end $$;

do $$ begin
  execute {home}.sealing('schema {home}') || {home}.sealing('{home}.cell');
end $$
