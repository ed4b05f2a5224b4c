//! Where the target cannot simply repeat the source, the rows arrive, the difference is named, and
//! the load goes on.

use txferry_test_support::{Cluster, Trial, Version};

const SALES: &str = "
    create type region as enum ('n', 's', 'e', 'w', 'ne', 'nw', 'se', 'sw');
    create table sale (region region, id int, n int, primary key (region, id))
      partition by hash (region);
    create table sale_0 partition of sale for values with (modulus 2, remainder 0);
    create table sale_1 partition of sale for values with (modulus 2, remainder 1);
    create table visit (region region) partition by hash (region);
    create table visit_0 partition of visit for values with (modulus 2, remainder 0);
    create table visit_1 partition of visit for values with (modulus 2, remainder 1);
    insert into sale select r, 1 from unnest(enum_range(null::region)) r;
    insert into visit select region from sale, generate_series(1, 3)";
const ALL_SALES: &str = "table sale order by 1, 2; table visit order by 1";

#[test]
#[ignore = "long"]
fn hash_partitions_of_an_enum_are_equal_as_a_whole() {
    let trial = Trial::new(SALES);
    // So that the enum has other OIDs there.
    trial
        .target
        .sql("create type passing as enum ('a', 'b', 'c'); drop type passing");
    for work in [
        "select",
        "insert into sale select region, 2 from sale;
         update sale set n = 1 where id = 2;
         update sale set region = 'n', id = 3 where (region, id) = ('s', 1);
         delete from visit where region > 'e'",
        "alter table sale add luck float8 default random()",
        "truncate sale_0",
        "truncate visit; insert into visit select region from sale",
        "create table held as table sale_1;
         alter table sale detach partition sale_1;
         create table sale_a partition of sale for values with (modulus 4, remainder 1);
         create table sale_b partition of sale for values with (modulus 4, remainder 3);
         insert into sale table held",
    ] {
        trial.source.sql(work);
        trial.ferry.catch_up();
        assert_eq!(
            trial.source.sql(ALL_SALES),
            trial.target.sql(ALL_SALES),
            "after {work}"
        );
        trial.ferry.succeeds("verify", &[]);
    }
    trial.target.sql("delete from sale where id = 2");
    trial
        .ferry
        .call("verify", &[])
        .names("public.sale: the target lacks")
        .exits_with(1);
    trial.ferry.succeeds("resync", &["public.sale_a"]);
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn a_dump_carries_hash_partitions_of_an_enum_or_says_why_not() {
    let trial = Trial::new(SALES);
    for work in [
        "select",
        "alter table sale add luck float8 default random(); update sale set n = 2",
    ] {
        trial.source.sql(work);
        trial.ferry.succeeds("dump", &[]);
        trial.ferry.succeeds("load", &[]);
        assert_eq!(trial.source.sql(ALL_SALES), trial.target.sql(ALL_SALES));
    }
    trial.source.sql("truncate sale_0");
    trial.ferry.succeeds("dump", &[]);
    trial.refuses(&trial.ferry, "load", "sale_0");
}

#[test]
fn a_refresh_that_fails_is_named() {
    let trial = Trial::new(
        "create table t (id int primary key, n int);
         insert into t values (1, 1);
         create materialized view share as select 100 / n from t;
         insert into t values (2, 0);
         create function total() returns numeric language plpgsql
           as 'begin return (select sum from public.sums); end';
         create materialized view early as select total() with no data;
         create materialized view sums as select sum(n) from t;
         refresh materialized view early",
    );
    let first = trial
        .ferry
        .catch_up()
        .names("public.share could not be refreshed");
    assert!(!first.text().contains("public.early"), "{}", first.text());
    trial.source.sql(
        "set app.n = 1;
         create materialized view own as select current_setting('app.n');
         insert into t values (3, 3)",
    );
    trial
        .ferry
        .catch_up()
        .names("public.own could not be refreshed");
    assert_eq!(
        trial.target.sql("select count(*) from t; table early"),
        "3\n1"
    );
    trial
        .ferry
        .call("verify", &[])
        .names("public.share")
        .names("public.own")
        .exits_with(1);
}

#[test]
fn without_the_catalog_a_broken_constraint_stays_not_valid() {
    let trial = Trial::new(
        "create domain positive as int check (value > 0);
         create table nest (list positive[]);
         create table shop (id int primary key);
         create table till (id int primary key, shop int references shop);
         create table own (id int primary key check (id > 0),
           tenant int check (tenant = current_setting('app.tenant')::int));
         set session_replication_role = replica;
         insert into till values (1, 404)",
    );
    trial.target.sql(
        "create role loader login;
         grant set on parameter session_replication_role to loader;
         alter database trial owner to loader",
    );
    let ferry = trial
        .ferry
        .with(|ferry| ferry.to = trial.target.as_role("loader").url)
        .with_flags(&["--no-owner"]);
    ferry
        .catch_up()
        .names("till_shop_fkey")
        .names("stays NOT VALID");
    trial
        .source
        .sql("set app.tenant = 1; insert into own values (1, 1)");
    ferry.catch_up().names("a CHECK of public.own");
    assert_eq!(trial.source.contents(), trial.target.contents());
    let unvalidated = "
        select string_agg(conname, ' ' order by conname) from pg_constraint
        where not convalidated";
    assert_eq!(
        trial.target.sql(unvalidated),
        "own_tenant_check till_shop_fkey"
    );
    ferry
        .call("verify", &[])
        .names("own_tenant_check")
        .names("till_shop_fkey")
        .exits_with(1);
    ferry
        .succeeds("cutover", &["--yes"])
        .names("own_tenant_check");
    trial
        .target
        .sql("revoke set on parameter session_replication_role from loader");
}

#[test]
fn a_check_of_the_targets_own_is_never_lifted() {
    let trial = Trial::started("create table t (id int primary key check (id > 0))");
    trial
        .target
        .sql("alter table t add constraint small check (id < 10)");
    trial.source.sql("insert into t values (10)");
    trial.refuses(&trial.ferry, "run", "small");
}

#[test]
fn a_generated_value_that_comes_out_otherwise_is_named() {
    let trial = Trial::new(
        "create function port() returns int language plpgsql immutable
           as 'begin return inet_server_port(); end';
         create table t (id int primary key, twice int generated always as (id * 2) stored,
           place int generated always as (port()) stored);
         insert into t values (1)",
    );
    for outcome in [trial.ferry.catch_up(), trial.ferry.call("verify", &[])] {
        assert!(
            !outcome
                .names("generated column place")
                .text()
                .contains("column twice")
        );
    }
}

/// A move to the newest server. `setup` may use `plain`, which calls a function without its schema.
fn upgrade_with_unqualified_function(setup: &str) -> Trial {
    let functions = "
        create function trimmed(text) returns text language sql immutable as 'select btrim($1)';
        create function plain(text) returns text language sql immutable
          as 'select lower(trimmed($1))'";
    let [source, target] = [Version::Usual, Version::Newest].map(Cluster::lease);
    Trial::between(source, target, &format!("{functions}; {setup}"))
}

#[test]
fn indexes_that_share_an_unqualified_function_are_all_built() {
    let trial = upgrade_with_unqualified_function(
        "create table place as select md5(n::text) as name from generate_series(1, 20000) n;
         create index on place (plain(name));
         create index on place (plain(name) desc);
         create index on place using hash (plain(name));
         create unique index on place (plain(name))",
    );
    trial.ferry.catch_up().names("SET search_path");
    let indexes = "select count(*) from pg_indexes where tablename = 'place'";
    assert_eq!(trial.target.sql(indexes), "4");
}

#[test]
fn an_indexed_function_with_unqualified_names_reaches_a_newer_server() {
    let trial = upgrade_with_unqualified_function(
        "create table place (id int primary key, name text);
         create unique index on place (plain(name));
         insert into place values (1, ' A ');
         create materialized view names as select plain(name) from place",
    );
    trial
        .ferry
        .catch_up()
        .names("plain(text)")
        .names("SET search_path");
    trial.source.sql(
        "create or replace function plain(text) returns text language sql immutable
           as 'select lower(trimmed($1)) ';
         truncate place;
         insert into place values (2, 'B');
         refresh materialized view names",
    );
    trial.ferry.catch_up();
    assert_eq!(trial.source.contents(), trial.target.contents());
    assert!(
        trial
            .target
            .try_sql("insert into place values (3, ' b')")
            .unwrap_err()
            .contains("duplicate key")
    );
    trial
        .ferry
        .call("verify", &[])
        .names("public.plain")
        .exits_with(1);
    trial
        .source
        .sql(r#"alter function plain set search_path = "$user", public"#);
    trial.ferry.catch_up();
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn bytes_that_are_not_utf8_arrive_in_rows_and_in_definitions() {
    let trial = Trial::new("");
    let options = "encoding 'SQL_ASCII' locale 'C' template template0";
    trial.source_cluster.create("trial", options);
    trial.target_cluster.create("trial", options);
    let on_source = |sql: &str| {
        trial.source.sql(&format!(
            "set client_encoding = sql_ascii; do $$ begin execute E'{sql}'; end $$"
        ))
    };
    let bytes = "
        select encode(convert_to(concat(relname, obj_description(oid),
          query_to_xml('select textsend(t::text) from '
          || oid::regclass || ' t order by 1', true, false, '')), 'SQL_ASCII'), 'hex')
        from pg_class where relnamespace = 'public'::regnamespace and relkind = 'r' order by 1";
    for sql in [
        r"create table caf\351 (id serial primary key, name text default ''\351'');
          insert into caf\351 default values",
        r"insert into caf\351 (name) values (''na\357ve''); comment on table caf\351 is ''\344''",
        r"alter table caf\351 add luck float8 default random();
          create table \374 as table caf\351;
          delete from \374 where id = 1",
    ] {
        on_source(sql);
        trial.ferry.catch_up();
        let [ours, theirs] = [&trial.source, &trial.target]
            .map(|end| end.sql(&format!("set client_encoding = sql_ascii; {bytes}")));
        assert_eq!(ours, theirs);
        trial.ferry.succeeds("verify", &[]);
    }
    trial.ferry.succeeds("cutover", &["--yes"]);
}

#[test]
fn verify_names_what_is_left_out() {
    let trial = Trial::started(
        "create table shop (id int primary key);
         create table till (shop int references shop);
         create publication feed for table shop",
    );
    trial
        .ferry
        .succeeds("verify", &[])
        .names("publication feed");
    trial.source.sql(
        "alter table till disable trigger all; revoke execute on function pg_sleep from public",
    );
    trial.ferry.catch_up();
    trial
        .ferry
        .call("verify", &[])
        .names("till_shop_fkey")
        .names("pg_sleep")
        .exits_with(1);
    trial.target.sql(
        "alter table till disable trigger all; revoke execute on function pg_sleep from public",
    );
    trial.ferry.succeeds("verify", &[]);
}

#[test]
fn an_index_that_the_sources_own_rows_break_is_left_out() {
    let trial = Trial::new(
        "create function fold(text) returns text language plpgsql immutable
           as 'begin return $1; end';
         create table member (id int primary key, name text);
         create unique index one_name on member (fold(name));
         comment on index one_name is 'no twins';
         insert into member values (1, 'Ann'), (2, 'ann');
         create or replace function fold(text) returns text language plpgsql immutable
           as 'begin return lower($1); end'",
    );
    trial.ferry.catch_up().names("one_name is left out");
    trial
        .ferry
        .call("verify", &[])
        .names("one_name")
        .exits_with(1);
    trial.source.sql(
        "delete from member where id = 2;
         drop index one_name;
         create unique index one_name on member (fold(name))",
    );
    trial.carry();
}

#[test]
fn a_function_that_fails_on_the_target_stops_the_load_until_it_is_put_right() {
    let trial = Trial::started(
        "create function setting(text) returns text language plpgsql immutable
           as 'begin return current_setting($1); end';
         create table note (name text primary key,
                            shop text generated always as (setting(name || '.shop')) stored);
         create index by_till on note (setting(name || '.till'))",
    );
    trial
        .source
        .sql("set app.shop = 'north'; set app.till = '1'; insert into note values ('app')");
    let refusal = || trial.ferry.call("run", &[]).exits_with(1);
    refusal().names("public.note").names("app.shop");
    trial.target.sql(
        "do $$ begin
           execute format('alter database %I set app.shop = north', current_database());
         end $$",
    );
    refusal().names("app.till");
    trial.target.sql("drop index by_till");
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("table note"), "app|north");
}

#[test]
fn a_cutover_brings_unlogged_rows_that_the_target_would_refuse() {
    let trial = Trial::started(&format!(
        "{};
         create unlogged table session (ends timestamptz check (ends > now()));
         insert into session values (now() + '1 ms')",
        SALES.replace("create table visit_", "create unlogged table visit_")
    ));
    trial.ferry.succeeds("cutover", &["--yes"]);
    trial.ferry.succeeds("verify", &[]);
    assert_eq!(
        trial
            .target
            .sql("select count(*) from session union all select count(*) from visit"),
        "1\n24"
    );
}
