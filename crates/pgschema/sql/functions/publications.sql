{% from "macros/scope.sql" import UNCARRIED_SCHEMAS, is_published %}
{% from "macros/settings.sql" import entry_point %}
-- Watches txferry's publications for other people's changes, and takes tables out of them.

-- Whether the transaction's snapshot may be older than the present command, and so may not show
-- what other transactions have committed.
create or replace function txferry.has_old_snapshot() returns boolean
language sql stable
return current_setting('transaction_isolation') <> 'read committed';

-- Whether a visible row, given by its xmax, has been deleted by a transaction that has committed
-- since the snapshot.
create or replace function txferry.is_gone(deleter xid) returns boolean
language plpgsql as $$
begin
  if deleter = '0' or not txferry.has_old_snapshot() then
    return false;
  end if;
  -- The deleter lies within 2^31 of this transaction, which gives its epoch.
  return pg_xact_status((
    pg_current_xact_id()::text::int8 - 2147483648
    + ((deleter::text::int8 - pg_current_xact_id()::text::int8 + 2147483648) & 4294967295)
  )::text::xid8) is not distinct from 'committed';
exception when invalid_parameter_value then
  return false; -- The deleter aborted long ago, and only seems to lie in the future.
end $$;

-- Whether one replication's publication holds the table. With null, whether any of txferry's does.
create or replace function txferry.publishes(replication text, rel oid) returns boolean
language plpgsql stable as $$
begin
  return exists (
    select from pg_publication p
    where coalesce(p.pubname = 'txferry_' || replication, p.pubname like 'txferry\_%')
      and {{ is_published("p", "rel") }});
end $$;

-- Stops the load of the replication whose publication may have let changes go unsent.
create or replace function txferry.report_publication(publication text, what text) returns void
language plpgsql as $$
begin
  perform txferry.note(jsonb_build_object('unsupported', jsonb_build_object(
    'message', format('the publication %s %s, so changes may be missing', publication, what),
    'stops_load', true,
    'replication', substr(publication, 9))));
end $$;

-- The row of each of txferry's publications by its name, without the owner.
create or replace function txferry.publication_rows() returns jsonb
language plpgsql as $$
begin
  return (
    select coalesce(jsonb_object_agg(pubname, to_jsonb(p) - 'pubowner'), '{}')
    from pg_publication p where pubname like 'txferry\_%');
end $$;

-- Stashes those rows before an ALTER PUBLICATION, so that a change of owner can be told from the
-- others.
create or replace function txferry.publication_command_started() returns void
language plpgsql {{ entry_point() }} as $$
begin
  if not txferry.is_busy() and not txferry.has_old_snapshot() then
    perform txferry.stash(jsonb_build_object('publications', txferry.publication_rows()));
  end if;
exception when others then
  perform txferry.failed('ALTER PUBLICATION', sqlerrm);
end $$;

-- Reports the publications of txferry's that the command has taken tables or schemas from.
create or replace function txferry.report_publication_drops() returns void
language plpgsql as $$
begin
  perform txferry.report_publication(publication, 'was altered')
  from (select distinct address_args[1] from pg_event_trigger_dropped_objects()) lost (publication)
  where publication like 'txferry\_%';
end $$;

-- Reports the publications of txferry's that the command has changed in any other way.
--
-- A control event travels through the publication itself. So none can tell that it has been dropped
-- or renamed, or has ceased to send inserts. It is the command that undoes this which is reported,
-- and until then txferry finds the fault in the catalogs.
create or replace function txferry.report_publication_changes(tag text, pending jsonb[])
returns void language plpgsql as $$
declare
  before jsonb := (
    select body -> 'publications' from unnest(pending) body where body ? 'publications' limit 1);
begin
  perform txferry.report_publication(
    publication, case tag when 'CREATE PUBLICATION' then 'was made anew' else 'was altered' end)
  from (
    select coalesce(object_args[1], object_names[1]), bool_or(object_type <> 'publication')
    from pg_event_trigger_ddl_commands(), pg_identify_object_as_address(classid, objid, 0)
    where object_type like 'publication%'
    group by 1
  ) changed (publication, has_new_parts)
  where publication like 'txferry\_%' and case tag
    when 'CREATE PUBLICATION' then exists (
      select from txferry.replications where ready and name = substr(publication, 9))
    else has_new_parts
      or coalesce(before -> publication <> txferry.publication_rows() -> publication, true)
  end;
end $$;
{% if version >= 18 %}
-- Takes a table out of a publication that holds it through its schema, or holds all tables. The
-- publication goes on holding the other schemas, and lists the table's neighbours. That needs a
-- lock on each of them, which is not waited for long.
--
-- While the server decodes a transaction that overlaps this one, it may find such a table in
-- neither the former publication nor the new. So the loader is told to compare them all.
create or replace function txferry.list_neighbours(publication name, rel oid) returns void
language plpgsql set lock_timeout = '500ms' as $$
declare
  former pg_publication := (select p from pg_publication p where pubname = publication);
  held oid[] := array(select relid from pg_get_publication_tables(publication::text));
  homes text[] := array(
    select distinct (pg_identify_object('pg_class'::regclass, relid, 0)).schema
    from (select rel union select relid::oid from pg_partition_ancestors(rel)) lineage (relid));
  moved oid[];
  names text;
begin
  if not (former.pubinsert and former.pubupdate and former.pubdelete and former.pubtruncate)
    or former.pubviaroot or former.pubgencols <> 's'
  then
    raise 'it has been altered';
  end if;
  if former.puballtables then
    perform txferry.run(format('drop publication %1$I; create publication %1$I '
      'for table txferry.notes with (publish_generated_columns = stored)', publication));
    select string_agg(quote_ident(nspname), ', ') into names from pg_namespace
    where nspname !~ '^pg_' and nspname !~ {{ UNCARRIED_SCHEMAS }}
      and quote_ident(nspname) <> all (homes);
    if names is not null then
      perform txferry.run(
        format('alter publication %I add tables in schema %s', publication, names));
    end if;
  else
    select string_agg(pnnspid::regnamespace::text, ', ') into names from pg_publication_namespace
    where pnpubid = former.oid and pnnspid::regnamespace::text = any (homes);
    perform txferry.run(
      format('alter publication %I drop tables in schema %s', publication, names));
  end if;
  moved := array(
    select relid from unnest(held) relid
    where relid <> rel and relid::regclass::text not like 'txferry.%'
    except
    select relid from pg_get_publication_tables(publication::text));
  if moved <> '{}' then
    perform txferry.run(format('alter publication %I add table %s', publication, (
      select string_agg('only ' || relid::regclass, ', ') from unnest(moved) relid)));
  end if;
  update txferry.replications set reach = 'listed' where name = substr(publication, 9);

  if former.puballtables then
    moved := array(
      select relid from unnest(held) relid
      where relid <> rel and relid::regclass::text not like 'txferry.%');
  end if;
  if moved <> '{}' then
    perform txferry.report_objects(
      format('the publication %s was remade without %s', publication, rel::regclass),
      moved::int8[]);
  end if;
end $$;
{% endif %}
-- Takes a table that cannot be given an identity out of txferry's publications, so that the
-- application's updates and deletes go on working. A publication that cannot let go of it ceases
-- to publish those, and its load stops.
create or replace function txferry.give_up_on_identity(rel oid) returns void
language plpgsql as $$
declare
  publication record;
begin
  for publication in
    select oid, pubname as name from pg_publication p
    where pubname like 'txferry\_%' and (pubupdate or pubdelete) and {{ is_published("p", "rel") }}
  loop
    begin
      if exists (select from pg_publication_rel where (prrelid, prpubid) = (rel, publication.oid))
      then
        perform txferry.run(
          format('alter publication %I drop table only %s', publication.name, rel::regclass));
      end if;
      if txferry.publishes(substr(publication.name, 9), rel) then
        {%- if version >= 18 %}
        perform txferry.list_neighbours(publication.name, rel);
        {%- else %}
        raise 'it holds whole schemas';
        {%- endif %}
      end if;
    exception when others then
      perform txferry.run(
        format($f$alter publication %I set (publish = 'insert, truncate')$f$, publication.name));
      perform txferry.report_publication(publication.name, format(
        'no longer sends updates and deletes, since %s can have no replica identity and could not '
        'be left out (%s)', rel::regclass, sqlerrm));
    end;
  end loop;
end $$;
