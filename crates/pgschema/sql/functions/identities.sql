{% from "macros/identity.sql" import changed_identity, workable_identity %}
{% from "macros/scope.sql" import is_in_scope, is_owned, is_user_relation, matches %}
-- Keeps replica identities right. A published table without one refuses UPDATE and DELETE, so
-- txferry gives it one, and gives it its own back when it is no longer published.

-- Whether the table has an identity index, or an identity set by txferry, that an old snapshot does
-- not show. Null if the snapshot is not old.
create or replace function txferry.has_unseen_key(rel oid) returns boolean
language plpgsql stable as $$
begin
  if not txferry.has_old_snapshot() then
    return null;
  end if;
  return exists (
      select from pg_get_replica_identity_index(rel) newest
      where newest is not null and not exists (
        select from pg_index where indexrelid = newest and not txferry.is_gone(xmax)))
    or (to_regtype('txferry.identity_' || rel) is not null
      and not exists {{ changed_identity("rel") }});
end $$;

-- What a table's identity must become.
--   due: null if it is right as it is, and '?' if no identity works or this role cannot set one.
--   own, own_index: the identity that the user chose, and its index if txferry has replaced it.
create or replace function txferry.identity_due(
  rel oid, out due "char", out own "char", out own_index oid)
language plpgsql stable as $$
declare
  present "char";
  changed boolean;
  logged boolean;
  owned boolean;
begin
  select c.relreplident, coalesce(known.own, c.relreplident), known.own_index,
    known.own is not null, c.relpersistence = 'p', {{ is_owned("c") }}
  into present, own, own_index, changed, logged, owned
  from pg_class c left join {{ changed_identity("rel") }} known on known.ours = c.relreplident
  where c.oid = rel and c.relkind = 'r' and {{ is_user_relation("c") }}
  order by age(c.xmin) limit 1;
  due := {{ workable_identity("rel", "own") }};

  if present is null or (due = own and not changed) or txferry.has_unseen_key(rel) then
    due := null;
  elsif not logged then
    due := case when changed and owned then own end;
  elsif txferry.publishes(null, rel) or exists (
    select from txferry.replications r
    where case r.reach
      when 'all' then true
      when 'schemas' then {{ matches("r.scope", "include", "rel") }}
      else {{ is_in_scope("r.scope", "rel") }}
    end)
  then
    -- The table is published, or is about to be.
    due := case when due = present then null when owned then coalesce(due, '?') else '?' end;
  elsif changed and owned and not exists (
    select from pg_publication p, pg_get_publication_tables(p.pubname::text) listed
    where (p.pubupdate or p.pubdelete)
      and listed.relid = any (rel || array(select relid::oid from pg_partition_ancestors(rel))))
  then
    -- No publication needs txferry's identity any more, not even one of the user's.
    due := own;
  else
    due := null;
  end if;
end $$;

-- Remembers that txferry has changed a table's identity, or with a null label forgets it. The mark
-- is an enum, txferry.identity_OID, whose one label holds the user's identity, txferry's, and the
-- user's index. Reading a table instead could fail a SERIALIZABLE transaction, and reading the
-- catalogs cannot.
create or replace function txferry.mark_identity(rel oid, label text) returns void
language plpgsql as $$
begin
  if to_regtype('txferry.identity_' || rel) is not null then
    perform txferry.run('drop type txferry.identity_' || rel);
  end if;
  if label is not null then
    perform txferry.run(format('create type txferry.identity_%1$s as enum (%2$L);'
      'revoke all on type txferry.identity_%1$s from public', rel, label));
  end if;
end $$;

-- Gives a table the identity that is due, and returns that as txferry.identity_due does.
create or replace function txferry.fix_identity(rel oid) returns "char"
language plpgsql as $$
declare
  it record := txferry.identity_due(rel);
  index_name name;
begin
  if it.due is null or it.due = '?' then
    -- A mark is out of date once the user has set another identity.
    if exists (
      select from {{ changed_identity("rel") }} known
      where not exists (select from pg_class where oid = rel and relreplident = ours))
    then
      perform txferry.mark_identity(rel, null);
    end if;
    return it.due;
  end if;

  perform txferry.mark_identity(rel, case when it.due <> it.own then concat(
    it.own,
    it.due,
    coalesce(it.own_index, (
      select max(indexrelid) from pg_index where indrelid = rel and indisreplident))) end);
  select relname into index_name from pg_class where oid = it.own_index;
  perform txferry.run(format('alter table only %s replica identity %s', rel::regclass, case
    when it.due = 'f' then 'full'
    when it.due = 'd' then 'default'
    when it.due = 'i' and index_name is not null then format('using index %I', index_name)
    else 'nothing'
  end));
  -- No DDL restores an identity whose index has been dropped, so the catalog is written directly.
  -- A role that may not do so leaves NOTHING, which acts the same.
  if it.due = 'i' and index_name is null and has_table_privilege('pg_class', 'update') then
    update pg_class set relreplident = 'i' where oid = rel;
  end if;
  return it.due;
end $$;

-- Whether one of these statements sets REPLICA IDENTITY FULL and names the table.
create or replace function txferry.asks_for_full_identity(statements text, rel oid) returns boolean
language plpgsql as $$
begin
  return exists (
    select from regexp_split_to_table(statements, ';') statement, pg_class c
    where c.oid = rel
      and statement ~* 'replica\s+identity\s+full'
      and replace(statement, '""', '"')
        ~* ('(^|\W)' || regexp_replace(c.relname, '(\W)', '\\\1', 'g') || '\W'));
end $$;

-- Gives the tables identities that work after a command, and returns those that it changed.
create or replace function txferry.guard_identities(tables oid[], tag text) returns int8[]
language plpgsql as $$
declare
  rel oid;
  due "char";
  callers text;
  changed int8[] := array[]::int8[];
begin
  foreach rel in array tables loop
    -- An old snapshot shows tables that have been dropped since, which have no name any more.
    continue when rel::regclass::text = rel::text;
    -- If the user asks for the FULL that txferry has set, it becomes the user's own. That changes
    -- no catalog, so only the text of the statement tells of it.
    if tag = 'ALTER TABLE'
      and exists (select from {{ changed_identity("rel") }} known where ours = 'f')
    then
      get diagnostics callers = pg_context;
      if txferry.asks_for_full_identity(concat(current_query(), ';', callers), rel) then
        perform txferry.mark_identity(rel, null);
      end if;
    end if;
    -- GRANT locks no table. An open one holds the table's row of pg_class, and when it commits,
    -- the update that has waited for it fails.
    for attempt in 1..3 loop
      begin
        due := txferry.fix_identity(rel);
        exit;
      exception when internal_error then
        if attempt = 3 then
          raise;
        end if;
      end;
    end loop;
    if due = '?' then
      perform txferry.give_up_on_identity(rel);
    elsif due is not null then
      changed := changed || rel::int8;
    end if;
  end loop;
  return changed;
end $$;

-- The tables that are newer than an old snapshot, that this transaction has locked, and that have
-- no identity index. The command may have dropped their key. Resetting an option that no table has
-- rewrites each one's row of pg_class, which the snapshot then shows.
create or replace function txferry.reveal_keyless() returns int8[]
language plpgsql as $$
declare
  rel oid;
  revealed int8[] := array[]::int8[];
begin
  for rel in
    select distinct relation from pg_locks
    where pid = pg_backend_pid() and locktype = 'relation' and mode = 'AccessExclusiveLock'
      and not exists (select from pg_class where oid = relation)
  loop
    continue when (pg_identify_object('pg_class'::regclass, rel, 0)).type is distinct from 'table'
      or rel::regclass::text = rel::text;
    continue when pg_get_replica_identity_index(rel) is not null;
    perform txferry.run(format('alter table only %s reset (txferry)', rel::regclass));
    revealed := revealed || rel::int8;
  end loop;
  return revealed;
end $$;

-- The tables whose identity is an index that has been dropped.
create or replace function txferry.without_identity_index() returns oid[]
language plpgsql set enable_seqscan = on as $$
begin
  return array(
    select oid from pg_class c
    where relreplident = 'i' and relkind = 'r'
      and not exists (select from pg_index where indrelid = c.oid and indisreplident));
end $$;
