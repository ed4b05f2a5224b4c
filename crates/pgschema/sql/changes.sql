-- Finds the objects that a command changed. An id is an OID with its catalog's OID in the upper half, or 0 for
-- pg_class.
--
-- Beyond the objects that the command names, only those are sent whose catalog rows it wrote. Any other object may be
-- in the hands of a concurrent transaction, whose change an outdated record would undo.

-- Whether a visible row is this transaction's, and newer than the command `since`.
create or replace function txferry.wrote(writer xid, command cid, since int8) returns boolean language plpgsql as $$
begin
  if command::text::int8 <= since then
    return false;
  elsif writer = pg_current_xact_id()::xid then
    return true;
  end if;
  begin
    return pg_xact_status((pg_current_xact_id()::text::int8
      + ((writer::text::int8 - pg_current_xact_id()::text::int8) & 4294967295))::text::xid8) = 'in progress';
  exception when invalid_parameter_value then
    return false; -- A frozen row, whose writer only seems to lie ahead.
  end;
end $$;

-- The catalog row that an object's record is made from.
create or replace function txferry.recorded_as(id int8) returns int8 language plpgsql stable as $$
begin
  if id >> 32 = {pg_constraint} >> 32 then
    return (select case when contype in ('p', 'u', 'x') then conindid::int8 when contype <> 'n' then id
                        when contypid = 0 then conrelid::int8 else {pg_type} + contypid::int8 end
            from pg_constraint where oid = (id & 4294967295)::oid limit 1);
  elsif id >> 32 = {pg_type} >> 32 then
    return coalesce((select nullif(typrelid, 0)::int8 from pg_type where oid = (id & 4294967295)::oid limit 1), id);
  end if;
  return id;
end $$;

create or replace function txferry.oids(ids int8[], base int8) returns oid[] language plpgsql immutable as $$
declare
  id int8;
  oids oid[] := '{}';
begin
  foreach id in array ids loop
    if id >> 32 = base >> 32 then
      oids := array_append(oids, (id - base)::oid);
    end if;
  end loop;
  return oids;
end $$;

-- The relations that the named objects are or belong to, with their descendants and typed tables.
create or replace function txferry.family(named int8[], tag text, since int8) returns oid[] language plpgsql as $$
declare
  relations oid[] := txferry.oids(named, 0);
  constraints oid[] := txferry.oids(named, {pg_constraint});
  triggers oid[] := txferry.oids(named, {pg_trigger});
  next oid[];
begin
  relations := array(
    select oid from pg_class where oid = any (relations) and relkind not in ('i', 'I')
    union all select indrelid from pg_index where indexrelid = any (relations)
    union all select conrelid from pg_constraint where oid = any (constraints) and conrelid <> 0
    union all select tgrelid from pg_trigger where oid = any (triggers)
    union all select typed.oid from pg_class c
      join pg_depend d on (d.refclassid, d.refobjid, d.classid) = ('pg_type'::regclass, c.reltype, 'pg_class'::regclass)
      join pg_class typed on typed.oid = d.objid and typed.reloftype = c.reltype
      where c.oid = any (relations) and c.relkind = 'c');
  -- Nothing leads from a table to the partition that it has just lost, or to a child that is newer than the snapshot.
  if tag = 'ALTER TABLE' and ({old snapshot} or exists (select from pg_partitioned_table
    where partrelid = any (relations))) then
    relations := relations || txferry.written_relations(since);
  end if;
  next := relations;
  while next <> '{}' loop
    next := array(select inhrelid from pg_inherits where inhparent = any (next));
    relations := relations || next;
  end loop;
  return array(select distinct unnest(relations));
end $$;

create or replace function txferry.written_relations(since int8) returns oid[] language plpgsql set enable_seqscan =
on as $$
begin
  return array(select oid from pg_class c where relkind in ('r', 'p', 'f') and {written c});
end $$;

-- What the command wrote of these relations, and of all that depends on them. With `whole`, their parts in any case.
create or replace function txferry.written_around(relations oid[], since int8, whole boolean) returns int8[]
language plpgsql as $$
begin
  return array(
    select c.oid::int8 from pg_class c
    where c.oid = any (relations) and (whole or {written c}
      or exists (select from pg_attribute a where a.attrelid = c.oid and a.attnum > 0 and {written a} offset 0)
      or exists (select from pg_inherits h where h.inhrelid = c.oid and {written h} offset 0)
      or exists (select from pg_constraint k where k.conrelid = c.oid and k.contype in ('p', 'n')
        and {written k} offset 0))
    union
    select c.oid::int8 from pg_index i join pg_class c on c.oid = i.indexrelid
    where i.indrelid = any (relations) and (whole or {written i} or {written c}
      or exists (select from pg_constraint k where (k.conrelid, k.conindid) = (i.indrelid, c.oid) and {written k} offset 0)
      or exists (select from pg_inherits h where h.inhrelid = c.oid and {written h} offset 0))
    union
    select case when d.classid = 1259 then 0 else d.classid::int8 << 32 end + d.objid::int8
    from (select distinct classid, objid from pg_depend where refclassid = 1259 and refobjid = any (relations)) d
    where case d.classid
      when 1259 then exists (
        select from pg_sequence s join pg_class c on c.oid = s.seqrelid
        where s.seqrelid = d.objid and (whole or {written s} or {written c}) offset 0)
      when 'pg_constraint'::regclass then exists (
        select from pg_constraint k where k.oid = d.objid and k.contype in ('c', 'f')
          -- A reload puts a NOT VALID check back from its text, which must follow a column's new name.
          and (whole or {written k} or (k.contype = 'c' and not k.convalidated and exists (
            select from pg_attribute a where a.attrelid = k.conrelid and {written a} offset 0))) offset 0)
      when 'pg_trigger'::regclass then exists (select from pg_trigger t where t.oid = d.objid
        and (whole or {written t}) offset 0)
      when 'pg_rewrite'::regclass then exists (select from pg_rewrite r where r.oid = d.objid
        and (whole or {written r}) offset 0)
      when 'pg_statistic_ext'::regclass then exists (
        select from pg_statistic_ext s where s.oid = d.objid and (whole or {written s}) offset 0)
      when 'pg_policy'::regclass then whole
      end);
end $$;

-- Reads the catalogs through, for commands that do not name all that they change, such as GRANT.
create or replace function txferry.written_anywhere(since int8) returns int8[] language plpgsql set enable_seqscan =
on as $$
declare
  ids int8[];
begin
  ids := array(
    select txferry.recorded_as(id) from ({every object}) o where {written o}
    union all select {pg_opfamily} + amopfamily::int8 from pg_amop o where {written o}
    union all select {pg_opfamily} + amprocfamily::int8 from pg_amproc o where {written o});
  if pg_stat_get_xact_tuples_updated('pg_attribute'::regclass) > 0 or not current_setting('track_counts')::boolean then
    ids := ids || array(select attrelid::int8 from pg_attribute o where attnum > 0 and {written o});
  end if;
  return array_remove(ids, null);
end $$;

create or replace function txferry.records(ids int8[], all_members boolean) returns setof jsonb
language plpgsql {settings} {quoting} as $records$
declare
  catalogs int8[] := array(select distinct id >> 32 from unnest(ids) id);
  wanted oid[];
begin
{records}
end $records$;

-- The records that a narrow scope may lack: all that these need, but for tables other than their parents.
create or replace function txferry.context(records jsonb[], extra int8[]) returns setof jsonb language plpgsql as $$
declare
  seen int8[] := array(select (record ->> 'id')::int8 from unnest(records) record);
  ids int8[];
begin
  loop
    ids := array(
      select (record ->> 'schema')::int8 from unnest(records) record
      union select id::int8 from unnest(records) record, jsonb_array_elements_text(
        coalesce(record -> 'needs', '[]') || coalesce(record -> 'uses', '[]')
          || coalesce(record #> '{def,parents}', '[]')) id
      where record #>> '{def,kind}' <> 'foreign_key' and id is distinct from record ->> 'parent'
        and (id::int8 > 4294967295 or record #>> '{def,relkind}' in ('r', 'p', 'f')
          or exists (select from pg_sequence where seqrelid = (id::int8 & 4294967295)::oid))
      union select {pg_constraint} + k.oid::int8 from unnest(records) record, pg_constraint k
      where record ->> 'keyword' = 'DOMAIN' and k.contypid = ((record ->> 'id')::int8 & 4294967295)::oid
      union select unnest(extra)
      except select unnest(seen || null::int8));
    exit when ids = '{}';
    seen := seen || ids;
    records := array(select txferry.records(array(select txferry.recorded_as(id) from unnest(ids) id), false));
    return query select record || '{"sent": "context"}' from unnest(records) record;
  end loop;
end $$;

-- The views that are built on these relations, however indirectly, with their parts.
create or replace function txferry.views_on(relations oid[]) returns int8[] language plpgsql as $$
begin
  return txferry.written_around(array(
    with recursive above (oid) as (
      select unnest(relations)
      union
      select r.ev_class from above
      join pg_depend d on (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, above.oid,
        'pg_rewrite'::regclass)
      join pg_rewrite r on r.oid = d.objid and r.rulename = '_RETURN')
    select oid from above), 0, true);
end $$;

-- The views on these relations that name two relations alike. The server prints such a view with an alias that it makes
-- up from the name, and that the target's view then has for good. So they must be sent again after a rename.
create or replace function txferry.views_with_made_up_aliases(relations oid[], since int8) returns int8[]
language plpgsql as $$
begin
  return array(
    select distinct r.ev_class::int8 from pg_class c
    join pg_depend d on (d.refclassid, d.refobjid, d.classid) = (1259, c.oid, 'pg_rewrite'::regclass)
    join pg_rewrite r on r.oid = d.objid and r.rulename = '_RETURN'
    where c.oid = any (relations) and {written c} and (select relkind = 'v' from pg_class where oid = r.ev_class limit 1)
      and exists (
        select from regexp_matches(r.ev_action::text, ':alias <> :eref .ALIAS :aliasname (\S+) [^}]*} :rtekind 0 ', 'g') name
        group by name having count(*) > 1));
end $$;

-- Sends every record again, for the changes that fire no trigger.
create or replace function txferry.resend() returns void language plpgsql {trusted} as $$
begin
  perform txferry.note(jsonb_build_object('command', (
    select coalesce(jsonb_agg(jsonb_build_object('put', jsonb_build_object('record', record || jsonb_build_object(
      'sent', case when record ->> 'keyword' = 'EVENT TRIGGER' then 'commented' else 'again' end)))), '[]')
    from txferry.records(array(select id from ({every object}) o), false) record)));
end $$;
