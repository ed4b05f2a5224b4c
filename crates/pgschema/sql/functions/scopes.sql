{% from "macros/ids.sql" import base %}
{% from "macros/scope.sql" import is_in_scope, is_owned, is_providers, is_user_relation %}
-- Keeps the publications and txferry.members right as relations enter and leave the scopes. A scope
-- is narrow if it is less than the whole database.

-- Brings one replication's publication and members up to date for a relation.
--   entered: the relation is new to the scope.
--   unseen: it is a table whose rows have not been published until now. One that this role does
--     not own, or cannot give an identity, stays unpublished.
create or replace function txferry.follow_scope(
  replication txferry.replications, rel oid, out entered boolean, out unseen boolean)
language plpgsql as $$
declare
  wanted boolean := {{ is_in_scope("replication.scope", "rel") }};
  publication text := quote_ident('txferry_' || replication.name);
  it record;
begin
  select c.relkind = 'r' and c.relpersistence = 'p' and {{ is_owned("c") }} as publishable,
    n.nspname
  into it
  from pg_class c join pg_namespace n on n.oid = c.relnamespace where c.oid = rel;
  entered := false;
  unseen := wanted and it.publishable and not txferry.publishes(replication.name, rel);
  if unseen then
    unseen := txferry.fix_identity(rel) is distinct from '?';
  end if;

  if not wanted then
    delete from txferry.members where (relid, name) = (rel, replication.name);
  elsif replication.scope <> '{"include": [], "exclude": []}' then
    insert into txferry.members values (rel, replication.name) on conflict do nothing;
    entered := found;
  end if;

  if unseen and replication.reach = 'schemas'
    and replication.scope -> 'include'
      @> jsonb_build_array(jsonb_build_object('db', it.nspname, 'table', null))
  then
    perform txferry.run(
      format('alter publication %s add tables in schema %I', publication, it.nspname));
  elsif unseen then
    perform txferry.run(
      format('alter publication %s add table only %s', publication, rel::regclass));
  elsif not wanted and exists (
    select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
    where r.prrelid = rel and p.pubname = 'txferry_' || replication.name)
  then
    perform txferry.run(
      format('alter publication %s drop table only %s', publication, rel::regclass));
    perform txferry.fix_identity(rel);
  end if;
end $$;

-- Brings every replication up to date for the relations that a command has changed or dropped.
--   narrow: some replication has a narrow scope, or a publication that lists its tables.
--   entered: the relations that existed before the command, and are new to a scope.
--   unseen: the other tables that may hold rows which were never published.
create or replace function txferry.follow_scopes(
  tag text, family oid[], dropped oid[], out narrow boolean, out entered oid[], out unseen oid[])
language plpgsql as $$
declare
  replication txferry.replications;
  rel oid;
  moved record;
begin
  narrow := false;
  entered := array[]::oid[];
  unseen := array[]::oid[];
  for replication in
    select * from txferry.replications
    where ready and (reach <> 'all' or scope -> 'exclude' <> '[]' or scope -> 'include' <> '[]')
  loop
    narrow := true;
    foreach rel in array family loop
      moved := txferry.follow_scope(replication, rel);
      if moved.entered and tag not like 'CREATE %' and tag <> 'SELECT INTO' then
        entered := entered || rel;
      elsif moved.unseen and tag not in ('CREATE TABLE', 'CREATE SCHEMA') then
        unseen := unseen || rel;
      end if;
    end loop;
    delete from txferry.members where relid = any (dropped);
  end loop;
end $$;

-- Reports those of the relations that are tables in some scope, and cannot be published.
create or replace function txferry.report_unpublished(relations oid[]) returns void
language plpgsql as $$
declare
  it record;
begin
  for it in
    select c.oid, {{ is_owned("c") }} as owned from pg_class c
    where c.oid = any (relations) and c.relkind = 'r' and c.relpersistence = 'p'
      and (not {{ is_owned("c") }} or exists (
        select from pg_attribute where attrelid = c.oid and attgenerated = 'v' offset 0))
      and {{ is_user_relation("c") }} and not {{ is_providers("c") }}
  loop
    -- The command may have brought the table's whole schema into a publication.
    if (txferry.identity_due(it.oid)).due = '?' then
      perform txferry.give_up_on_identity(it.oid);
    end if;
    if exists (
      select from txferry.replications r
      where ready and not txferry.publishes(r.name, it.oid)
        and {{ is_in_scope("r.scope", "it.oid") }})
    then
      perform txferry.report_objects(
        format('%s is not replicated until %s', it.oid::regclass, case
          when it.owned then 'it has a primary key, which its virtual generated column requires'
          else format('it belongs to a role that %I is a member of', current_user)
        end),
        array[it.oid::int8]);
    end if;
  end loop;
end $$;

-- Keeps other transactions from writing to tables that have entered a scope and are about to be
-- sent whole, since those writes would be lost.
create or replace function txferry.hold_entered(entered oid[]) returns void
language plpgsql as $$
declare
  rel oid;
begin
  for rel in
    select oid from pg_class c
    where oid = any (entered) and relkind = 'r' and relpersistence = 'p' and {{ is_owned("c") }}
  loop
    if txferry.has_old_snapshot() then
      raise '% entered a policy in a transaction whose snapshot may lack some of its rows',
        rel::regclass;
    end if;
    execute format('lock table only %s in share mode', rel::regclass);
  end loop;
end $$;

-- Those of the relations that are published tables, and in the scope of some replication.
create or replace function txferry.replicated_tables(relations oid[]) returns oid[]
language plpgsql as $$
begin
  return array(
    select distinct c.oid from pg_class c
    where c.oid = any (relations) and relkind = 'r'
      and txferry.publishes(null, c.oid)
      and pg_relation_is_publishable(c.oid)
      and coalesce(
        (select bool_or({{ is_in_scope("r.scope", "c.oid") }}) from txferry.replications r), true));
end $$;

-- The objects other than relations in the named schemas. A rename can bring them into a scope.
create or replace function txferry.objects_in_schemas(named int8[]) returns int8[]
language plpgsql as $$
begin
  return array(
    select txferry.recorded_as(txferry.object_id(classid, objid)) from pg_depend
    where refclassid = 'pg_namespace'::regclass
      and refobjid = any (txferry.oids(named, {{ base("pg_namespace") }}))
      and classid <> 'pg_class'::regclass);
end $$;
