{% from "macros/ids.sql" import base, every_object %}
-- Finds the objects that a command changed.
--
-- Beyond the objects that the command names, only those are sent whose catalog rows it wrote. A
-- concurrent transaction may be changing any other object, and an outdated record would undo that.
--
-- `since` is the number of this transaction's last command whose changes have been sent, or -1.
-- `offset 0` keeps a subquery as it is written, so that it looks up its rows through an index.

-- Whether a visible row was written by this transaction or one of its subtransactions, after the
-- command `since`. No other transaction's rows are visible while it is in progress.
create or replace function txferry.wrote(writer xid, command cid, since int8) returns boolean
language plpgsql as $$
begin
  if command::text::int8 <= since then
    return false;
  elsif writer = pg_current_xact_id()::xid then
    return true;
  end if;
  begin
    -- A subtransaction's id comes after its parent's, which gives the writer's epoch.
    return pg_xact_status((
      pg_current_xact_id()::text::int8
      + ((writer::text::int8 - pg_current_xact_id()::text::int8) & 4294967295)
    )::text::xid8) = 'in progress';
  exception when invalid_parameter_value then
    return false; -- The row is frozen, and its writer only seems to lie in the future.
  end;
end $$;

-- The same, for a row's xmin and cmin. The planner puts this body in place of the call, so that the
-- many old rows cost only the first test.
create or replace function txferry.is_written(writer xid, command cid, since int8) returns boolean
language sql
return age(writer) <= 0 and txferry.wrote(writer, command, since);

-- The tables whose rows of pg_class the command wrote.
create or replace function txferry.written_relations(since int8) returns oid[]
language plpgsql set enable_seqscan = on as $$
begin
  return array(
    select oid from pg_class c
    where relkind in ('r', 'p', 'f') and txferry.is_written(c.xmin, c.cmin, since));
end $$;

-- The tables of which the command wrote a column or a part. This reads whole catalogs.
create or replace function txferry.relations_with_written_parts(since int8) returns oid[]
language plpgsql set enable_seqscan = on as $$
begin
  return array(
    select attrelid from pg_attribute a
    where attinhcount > 0 and txferry.is_written(a.xmin, a.cmin, since)
    union
    select indrelid from pg_index i where txferry.is_written(i.xmin, i.cmin, since)
    union
    select conrelid from pg_constraint k
    where conrelid <> 0 and txferry.is_written(k.xmin, k.cmin, since)
    union
    select tgrelid from pg_trigger t
    where tgparentid <> 0 and txferry.is_written(t.xmin, t.cmin, since));
end $$;

-- The relations that the named objects are or belong to, with their typed tables and descendants.
create or replace function txferry.family(named int8[], tag text, since int8) returns oid[]
language plpgsql as $$
declare
  relations oid[] := txferry.oids(named, 0);
  constraints oid[] := txferry.oids(named, {{ base("pg_constraint") }});
  triggers oid[] := txferry.oids(named, {{ base("pg_trigger") }});
  next oid[];
begin
  relations := array(
    select oid from pg_class where oid = any (relations) and relkind not in ('i', 'I')
    union all
    select indrelid from pg_index where indexrelid = any (relations)
    union all
    select conrelid from pg_constraint where oid = any (constraints) and conrelid <> 0
    union all
    select tgrelid from pg_trigger where oid = any (triggers)
    union all
    select typed.oid from pg_class c
    join pg_depend d on (d.refclassid, d.refobjid, d.classid)
      = ('pg_type'::regclass, c.reltype, 'pg_class'::regclass)
    join pg_class typed on typed.oid = d.objid and typed.reloftype = c.reltype
    where c.oid = any (relations) and c.relkind = 'c');
  -- No catalog leads from a table to the partition that it has just lost, or to a child that is
  -- newer than the snapshot.
  if tag = 'ALTER TABLE' and (txferry.has_old_snapshot()
    or exists (select from pg_partitioned_table where partrelid = any (relations)))
  then
    relations := relations || txferry.written_relations(since);
  end if;
  if txferry.has_old_snapshot() and exists (
    select from pg_class
    where oid = any (relations) and (relhassubclass or txferry.is_gone(xmax)))
  then
    relations := relations || txferry.relations_with_written_parts(since);
  end if;
  next := relations;
  while next <> '{}' loop
    next := array(select inhrelid from pg_inherits where inhparent = any (next));
    relations := relations || next;
  end loop;
  return array(select distinct unnest(relations));
end $$;

-- What the command wrote of these relations and of all that depends on them. With `whole`, all of
-- these whether it wrote them or not.
create or replace function txferry.written_around(relations oid[], since int8, whole boolean)
returns int8[] language plpgsql as $$
begin
  return array(
    -- The relations themselves, whose records hold their columns, parents, keys and NOT NULLs.
    select c.oid::int8 from pg_class c
    where c.oid = any (relations) and (
      whole
      or txferry.is_written(c.xmin, c.cmin, since)
      or exists (
        select from pg_attribute a
        where a.attrelid = c.oid and a.attnum > 0
          and txferry.is_written(a.xmin, a.cmin, since) offset 0)
      or exists (
        select from pg_inherits h
        where h.inhrelid = c.oid and txferry.is_written(h.xmin, h.cmin, since) offset 0)
      or exists (
        select from pg_constraint k
        where k.conrelid = c.oid and k.contype in ('p', 'n')
          and txferry.is_written(k.xmin, k.cmin, since) offset 0))
    union
    -- Their indexes, whose records hold their constraints and parents.
    select c.oid::int8 from pg_index i join pg_class c on c.oid = i.indexrelid
    where i.indrelid = any (relations) and (
      whole
      or txferry.is_written(i.xmin, i.cmin, since)
      or txferry.is_written(c.xmin, c.cmin, since)
      or exists (
        select from pg_constraint k
        where (k.conrelid, k.conindid) = (i.indrelid, c.oid)
          and txferry.is_written(k.xmin, k.cmin, since) offset 0)
      or exists (
        select from pg_inherits h
        where h.inhrelid = c.oid and txferry.is_written(h.xmin, h.cmin, since) offset 0))
    union
    -- Their sequences, checks, foreign keys, triggers, rules, statistics and policies.
    select txferry.object_id(d.classid, d.objid)
    from (
      select distinct classid, objid from pg_depend
      where refclassid = 'pg_class'::regclass and refobjid = any (relations)) d
    where case d.classid
      when 'pg_class'::regclass then exists (
        select from pg_sequence s join pg_class c on c.oid = s.seqrelid
        where s.seqrelid = d.objid and (
          whole
          or txferry.is_written(s.xmin, s.cmin, since)
          or txferry.is_written(c.xmin, c.cmin, since)) offset 0)
      when 'pg_constraint'::regclass then exists (
        select from pg_constraint k
        where k.oid = d.objid and k.contype in ('c', 'f') and (
          whole
          or txferry.is_written(k.xmin, k.cmin, since)
          -- A table sync puts a NOT VALID check back from its text, so that text must follow a
          -- column's new name.
          or (k.contype = 'c' and not k.convalidated and exists (
            select from pg_attribute a
            where a.attrelid = k.conrelid and txferry.is_written(a.xmin, a.cmin, since) offset 0))
        ) offset 0)
      when 'pg_trigger'::regclass then exists (
        select from pg_trigger t
        where t.oid = d.objid and (whole or txferry.is_written(t.xmin, t.cmin, since)) offset 0)
      when 'pg_rewrite'::regclass then exists (
        select from pg_rewrite r
        where r.oid = d.objid and (whole or txferry.is_written(r.xmin, r.cmin, since)) offset 0)
      when 'pg_statistic_ext'::regclass then exists (
        select from pg_statistic_ext s
        where s.oid = d.objid and (whole or txferry.is_written(s.xmin, s.cmin, since)) offset 0)
      when 'pg_policy'::regclass then whole
    end);
end $$;

-- All that the command wrote. This reads the catalogs through, so it is kept for commands that do
-- not name what they change, such as GRANT.
create or replace function txferry.written_anywhere(since int8) returns int8[]
language plpgsql set enable_seqscan = on as $$
declare
  ids int8[];
begin
  ids := array(
    select txferry.recorded_as(id) from ({{ every_object() }}) o
    where txferry.is_written(o.xmin, o.cmin, since)
    union all
    select {{ base("pg_opfamily") }} + amopfamily::int8 from pg_amop o
    where txferry.is_written(o.xmin, o.cmin, since)
    union all
    select {{ base("pg_opfamily") }} + amprocfamily::int8 from pg_amproc o
    where txferry.is_written(o.xmin, o.cmin, since));
  -- pg_attribute is large, so it is read only if this transaction may have updated it.
  if pg_stat_get_xact_tuples_updated('pg_attribute'::regclass) > 0
    or not current_setting('track_counts')::boolean
  then
    ids := ids || array(
      select attrelid::int8 from pg_attribute o
      where attnum > 0 and txferry.is_written(o.xmin, o.cmin, since));
  end if;
  return array_remove(ids, null);
end $$;

-- The constraints of the named domains that the command wrote.
create or replace function txferry.written_domain_constraints(named int8[], since int8)
returns int8[] language plpgsql as $$
begin
  return array(
    select {{ base("pg_constraint") }} + oid::int8 from pg_constraint k
    where contypid = any (txferry.oids(named, {{ base("pg_type") }}))
      and txferry.is_written(k.xmin, k.cmin, since));
end $$;

-- The checks of those of the relations that the command may have detached. DETACH CONCURRENTLY
-- gives the partition a check in an earlier transaction, which fires no trigger.
create or replace function txferry.checks_of_detached(relations oid[], since int8) returns int8[]
language plpgsql as $$
begin
  return array(
    select {{ base("pg_constraint") }} + k.oid::int8
    from pg_class c join pg_constraint k on k.conrelid = c.oid
    where c.oid = any (relations) and not c.relispartition and k.contype = 'c'
      and txferry.is_written(c.xmin, c.cmin, since));
end $$;

-- The views that are built on these relations, however indirectly, with their parts.
create or replace function txferry.views_on(relations oid[]) returns int8[]
language plpgsql as $$
begin
  return txferry.written_around(array(
    with recursive above (oid) as (
      select unnest(relations)
      union
      select r.ev_class from above
      join pg_depend d on (d.refclassid, d.refobjid, d.classid)
        = ('pg_class'::regclass, above.oid, 'pg_rewrite'::regclass)
      join pg_rewrite r on r.oid = d.objid and r.rulename = '_RETURN')
    select oid from above), 0, true);
end $$;

-- The views on these relations that name two relations alike. The server prints such a view with an
-- alias that it makes up from the name, and the target's view then has that alias for good. So
-- these views must be sent again after a rename.
create or replace function txferry.views_with_made_up_aliases(relations oid[], since int8)
returns int8[] language plpgsql as $$
begin
  return array(
    select distinct r.ev_class::int8 from pg_class c
    join pg_depend d on (d.refclassid, d.refobjid, d.classid)
      = ('pg_class'::regclass, c.oid, 'pg_rewrite'::regclass)
    join pg_rewrite r on r.oid = d.objid and r.rulename = '_RETURN'
    where c.oid = any (relations) and txferry.is_written(c.xmin, c.cmin, since)
      and (select relkind = 'v' from pg_class where oid = r.ev_class limit 1)
      and exists (
        select from regexp_matches(
          r.ev_action::text, ':alias <> :eref .ALIAS :aliasname (\S+) [^}]*} :rtekind 0 ', 'g') name
        group by name having count(*) > 1));
end $$;

-- The tables whose stored values the command may have changed, of the rewritten ones that have been
-- stashed. Generated columns do not count, since they come out the same on the target.
create or replace function txferry.rewritten(pending jsonb[], since int8) returns oid[]
language plpgsql as $$
declare
  body jsonb;
  rel oid;
  tables oid[] := array[]::oid[];
begin
  foreach body in array pending loop
    rel := (body ->> 'rewritten')::oid;
    if pg_relation_filenode(rel) = (body ->> 'file')::oid then
      -- The table still has its old file, so this command runs inside the rewrite.
      perform txferry.stash(body);
    -- The reason's bits 1 and 4 stand for a change of persistence and of a column's type.
    elsif (body ->> 'reason')::int & 5 <> 0 or (rel is not null and exists (
      select from pg_attribute a
      where attrelid = rel and attnum > 0 and attgenerated = '' and not attisdropped
        and txferry.is_written(a.xmin, a.cmin, since)))
    then
      tables := tables || rel;
    end if;
  end loop;
  return tables;
end $$;
