-- unrestorable
create extension hstore;
-- A queue makes its tables at run time, and adds them to its extension.
create function make_queue(name text) returns void language plpgsql as $$ begin
  execute format($f$
    create table %1$I (id bigint generated always as identity primary key, tags hstore, due date not null default '2030-01-01' check (due > '2000-01-01'));
    alter extension hstore add table %1$I;
    create index on %1$I (due);
    alter table %1$I enable row level security, owner to pg_monitor;
    create policy own on %1$I using (id > 0);
    grant select on %1$I to pg_read_all_stats;
    insert into %1$I (tags) values ('a=>1') $f$, name);
end $$;
select make_queue('first'), make_queue('second'), make_queue('third');
