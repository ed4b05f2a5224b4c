-- Keeps publications and replica identities right. All of it runs with search_path = pg_catalog, pg_temp.
--
-- Any user can set a txferry.* setting. So one is read only through a pattern, and holds nothing that must be believed:
-- at most the place of a row in txferry.pending.

create or replace function txferry.setting(name text, pattern text) returns text language plpgsql stable as $$
begin
  return case when current_setting(name, true) ~ pattern then current_setting(name, true) end;
end $$;

create or replace function txferry.refuse_others() returns trigger language plpgsql
set search_path = pg_catalog, pg_temp as $$
begin
  if not pg_has_role((select relowner from pg_class where oid = tg_relid limit 1), 'usage') then
    raise 'only txferry writes to the table txferry.%', tg_table_name using errcode = 'insufficient_privilege';
  end if;
  return null;
end $$;

-- Rows are found by ctid, which takes no predicate lock that could fail a SERIALIZABLE transaction.
create or replace function txferry.note(note jsonb) returns void language plpgsql set enable_seqscan = off as $$
declare
  place tid;
  command text;
begin
  insert into txferry.notes values (pg_current_xact_id()::text::int8, jsonb_build_object('format', {format}, 'note',
    note)::text)
    returning ctid, cmin::text into place, command;
  delete from txferry.notes where ctid = place;
  perform set_config('txferry.noted', command, true);
end $$;

create or replace function txferry.report(message text, stops_load boolean) returns void language plpgsql as $$
begin
  perform txferry.note(jsonb_build_object('unsupported', jsonb_build_object('message', message, 'stops_load',
    stops_load)));
end $$;

-- Runs DDL of txferry's own, which its event triggers pass over, and which does not fire the user's ordinary ones.
create or replace function txferry.run(ddl text) returns void language plpgsql set enable_seqscan = off as $$
declare
  place tid;
  is_quiet boolean := false;
begin
  insert into txferry.pending values ('"busy"') returning ctid into place;
  perform set_config('txferry.busy', place::text, true);
  if current_setting('session_replication_role') = 'origin'
    and exists (select from pg_event_trigger where evtenabled = 'O')
  then
    begin
      set local session_replication_role = replica;
      is_quiet := true;
    exception when insufficient_privilege then
      null;
    end;
  end if;
  execute ddl;
  if is_quiet then
    set local session_replication_role = origin;
  end if;
  perform set_config('txferry.busy', '', true);
  delete from txferry.pending where ctid = place;
end $$;

create or replace function txferry.is_busy() returns boolean language plpgsql set enable_seqscan = off as $$
declare
  place tid := txferry.setting('txferry.busy', '^\([0-9]{1,9},[0-9]{1,4}\)$');
begin
  if place is null then
    return false;
  end if;
  return exists (select from txferry.pending where ctid = place and body = '"busy"');
end $$;

-- Whether one replication's publication holds the table, or with null whether any of txferry's does.
create or replace function txferry.publishes(replication text, rel oid) returns boolean language plpgsql stable as $$
begin
  return exists (
    select from pg_publication p
    where coalesce(p.pubname = 'txferry_' || replication, p.pubname like 'txferry\_%') and (p.puballtables
      or exists (select from pg_publication_rel where prpubid = p.oid and prrelid = rel)
      {since 15}or exists (
        select from pg_publication_namespace, pg_class c
        where pnpubid = p.oid and c.relnamespace = pnnspid
          and c.oid = any (rel || array(select relid::oid from pg_partition_ancestors(rel)))){else}{end}));
end $$;

-- The identity that the table must have, if that is not the one it has; '?' if none works. A published table without
-- one refuses UPDATE and DELETE. One that txferry no longer publishes gets its own back.
create or replace function txferry.identity_due(rel oid, out due "char", out own "char", out own_index oid)
language plpgsql stable as $$
declare
  present "char";
  changed boolean;
  logged boolean;
begin
  select c.relreplident, coalesce(known.own, c.relreplident), known.own_index, known.own is not null,
    c.relpersistence = 'p'
    into present, own, own_index, changed, logged
  from pg_class c left join {changed identity rel} known on known.ours = c.relreplident
  where c.oid = rel and c.relkind = 'r' and {user relation} order by age(c.xmin) limit 1;
  due := {workable identity rel own};
  if present is null or (due = own and not changed) or ({key unseen rel}) then
    due := null;
  elsif not logged then
    due := case when changed then own end;
  elsif txferry.publishes(null, rel)
    or exists (select from txferry.replications r where r.reach = 'all' or r.scope -> 'include' = '[]'
      or {covers (r.scope->'include') rel})
  then
    due := nullif(coalesce(due, '?'), present);
  elsif changed and not exists (
    select from pg_publication p, pg_get_publication_tables(p.pubname::text) listed
    where (p.pubupdate or p.pubdelete)
      and listed.relid = any (rel || array(select relid::oid from pg_partition_ancestors(rel))))
  then
    due := own;
  else
    due := null;
  end if;
end $$;

-- A changed identity is remembered as an enum, txferry.identity_OID, whose label holds the user's identity, txferry's,
-- and the user's index. Reading a table instead could fail a SERIALIZABLE transaction; reading the catalogs cannot.
create or replace function txferry.mark_identity(rel oid, label text) returns void language plpgsql as $$
begin
  if to_regtype('txferry.identity_' || rel) is not null then
    perform txferry.run('drop type txferry.identity_' || rel);
  end if;
  if label is not null then
    perform txferry.run(format('create type txferry.identity_%1$s as enum (%2$L);'
      'revoke all on type txferry.identity_%1$s from public', rel, label));
  end if;
end $$;

create or replace function txferry.fix_identity(rel oid) returns "char" language plpgsql as $$
declare
  it record := txferry.identity_due(rel);
  index_name name;
begin
  if it.due is null or it.due = '?' then
    if exists (select from {changed identity rel} known where not exists (select from pg_class where oid = rel
      and relreplident = ours)) then
      perform txferry.mark_identity(rel, null);
    end if;
    return it.due;
  end if;
  perform txferry.mark_identity(rel, case when it.due <> it.own then
    concat(it.own, it.due, coalesce(it.own_index, (select max(indexrelid) from pg_index where indrelid = rel
      and indisreplident))) end);
  select relname into index_name from pg_class where oid = it.own_index;
  perform txferry.run(format('alter table only %s replica identity %s', rel::regclass, case
    when it.due = 'f' then 'full' when it.due = 'd' then 'default'
    when it.due = 'i' and index_name is not null then format('using index %I', index_name) else 'nothing' end));
  -- No DDL leads back to the identity of an index that has been dropped. NOTHING acts the same.
  if it.due = 'i' and index_name is null and has_table_privilege('pg_class', 'update') then
    update pg_class set relreplident = 'i' where oid = rel;
  end if;
  return it.due;
end $$;

-- Brings one replication's publication and members up to date for a relation.
-- `entered`: it is new to the scope. `unseen`: it is a table whose rows have not been published until now.
create or replace function txferry.follow_scope(replication txferry.replications, rel oid, out entered boolean,
out unseen boolean)
language plpgsql as $$
declare
  wanted boolean := {wants replication.scope rel};
  publication text := quote_ident('txferry_' || replication.name);
  it record;
begin
  select c.relkind = 'r' and c.relpersistence = 'p' as publishable, n.nspname into it
  from pg_class c join pg_namespace n on n.oid = c.relnamespace where c.oid = rel;
  entered := false;
  unseen := wanted and it.publishable and not txferry.publishes(replication.name, rel);
  if not wanted then
    delete from txferry.members where (relid, name) = (rel, replication.name);
  elsif replication.scope <> '{"include": [], "exclude": []}' then
    insert into txferry.members values (rel, replication.name) on conflict do nothing;
    entered := found;
  end if;
  if unseen and replication.reach = 'schemas'
    and replication.scope -> 'include' @> jsonb_build_array(jsonb_build_object('db', it.nspname, 'table', null))
  then
    perform txferry.run(format('alter publication %s add tables in schema %I', publication, it.nspname));
  elsif unseen then
    perform txferry.run(format('alter publication %s add table only %s', publication, rel::regclass));
  elsif not wanted and exists (
    select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
    where r.prrelid = rel and p.pubname = 'txferry_' || replication.name)
  then
    perform txferry.run(format('alter publication %s drop table only %s', publication, rel::regclass));
    perform txferry.fix_identity(rel);
  end if;
end $$;
