-- What every history starts from.

create domain small as int;
create type mood as enum ('n0', 'n1', 'n2');
create function same(n int) returns int language sql immutable return n;
create function pass() returns trigger language plpgsql as 'begin return new; end';
create table n0 (id int primary key, a int, b text, m mood);
insert into n0 select g, g, g, 'n1' from generate_series(0, 39) g;
create table n1 (id serial, a int references n0);
insert into n1 (a) values (1), (1), (2);
create table n2 (id int primary key, a int) partition by range (id);
create table n2_all partition of n2 for values from (0) to (9000);
create table n3 (id int primary key, a int unique, b text);
insert into n3 select id, a, b from n0;

-- No history touches this schema. A row of `marks` tells that a follower has caught up.
create schema dice;
create table dice.marks (id serial primary key);

-- `fill` puts names into a statement, chosen by a number from those that the session sees:
-- :t and :u are tables, :p is a partitioned one, :c and :d are columns of :t, :k, :i and :g are a constraint, an index
-- and a trigger of it, :a its parent, :l its columns, and :w and :W small and wide values for them; :v is a view, :m a
-- materialized one, :z a sequence, :e an enum with the label :b, :s a schema, :n a name that may be free, and :r a digit.

create function dice.pick(seed int, query text) returns text language plpgsql as $$
declare
  picked text;
begin
  execute format('select name from (%s) names (name) order by md5(name || %L) limit 1', query, seed) into picked;
  return coalesce(picked, 'none');
end $$;

create function dice.relation(seed int, kinds text) returns text language sql as $$
  select dice.pick(seed, format($q$select oid::regclass::text from pg_class where strpos(%L, relkind::text) > 0
    and relnamespace::regnamespace::text ~ '^(public|n[0-9])$'$q$, kinds))
$$;

create function dice.label(seed int, enum text) returns text language sql as $$
  select dice.pick(seed, format('select enumlabel::text from pg_enum where enumtypid = to_regtype(%L)', enum))
$$;

-- Values for a table's columns, from the number g. Small ones often collide, and wide ones never.
create function dice.row(seed int, t text, is_wide boolean) returns text language sql as $$
  select string_agg(case
      when exists (select from pg_enum where enumtypid = atttypid) then quote_literal(dice.label(seed, atttypid::regtype::text))
      when not is_wide then format('(g * %s %% 40)::text', attnum + seed % 7)
      when atttypid = 'text'::regtype then format('(g || repeat(md5(g::text), %s))', 8 + seed % 2 * 150)
      else 'g' end || '::' || format_type(atttypid, atttypmod), ', ' order by attnum)
  from pg_attribute where attrelid = to_regclass(t) and attnum > 0 and not attisdropped and attgenerated = ''
$$;

create function dice.fill(statement text, seed int) returns text language plpgsql as $$
declare
  t text := dice.relation(seed, 'rp');
  columns text := format('select attname::text from pg_attribute where attrelid = to_regclass(%L) and attnum > 0 and not attisdropped', t);
  e text := dice.pick(seed, 'select enumtypid::regtype::text from pg_enum where enumtypid::regtype::text !~ ''^txferry''');
  name record;
begin
  for name in values
    (':t', t), (':u', dice.relation(seed + 1, 'rp')), (':p', dice.relation(seed, 'p')),
    (':v', dice.relation(seed, 'v')), (':m', dice.relation(seed, 'm')),
    (':c', dice.pick(seed, columns)), (':d', dice.pick(seed + 1, columns)),
    (':k', dice.pick(seed, format('select conname::text from pg_constraint where conrelid = to_regclass(%L)', t))),
    (':i', dice.pick(seed, format('select indexrelid::regclass::text from pg_index where indrelid = to_regclass(%L)', t))),
    (':g', dice.pick(seed, format('select tgname::text from pg_trigger where tgrelid = to_regclass(%L) and not tgisinternal', t))),
    (':a', coalesce((select max(inhparent::regclass::text) from pg_inherits where inhrelid = to_regclass(t)), 'none')),
    (':s', dice.pick(seed, $q$select nspname::text from pg_namespace where nspname ~ '^n[0-9]$'$q$)),
    (':e', e), (':b', dice.label(seed, e)),
    (':z', dice.relation(seed, 'S')),
    (':n', 'n' || seed % 10), (':r', (seed / 10 % 8)::text),
    (':w', dice.row(seed, t, false)), (':W', dice.row(seed, t, true)),
    (':l', (select string_agg(attname, ', ' order by attnum)
            from pg_attribute where attrelid = to_regclass(t) and attnum > 0 and not attisdropped and attgenerated = ''))
  loop
    statement := regexp_replace(statement, '(?<!:)' || name.column1, coalesce(name.column2, ''), 'g');
  end loop;
  return statement;
end $$;
