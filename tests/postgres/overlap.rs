//! DDL on the source beside other sessions.

use txferry_test_support::Trial;

#[test]
fn ddl_waits_for_no_lock_that_it_would_not_take_anyway() {
    let trial = Trial::started(
        "create table t (id int primary key, n int default 7 check (n > 0));
         create index by_n on t ((n + 1));
         create view v as table t;
         create function total() returns bigint language sql return (select sum(n) from t)",
    );
    let mut holder = trial.source.session();
    holder.sql("begin; lock table t");
    trial.source.sql(
        "set statement_timeout = '1s';
         grant select on v, t to pg_monitor;
         comment on view v is 'all';
         alter view v owner to pg_monitor;
         alter view v set (security_barrier);
         alter view v rename to w;
         revoke execute on function total from public;
         comment on index by_n is 'next';
         alter index by_n rename to by_next",
    );
    holder.sql("alter table t rename to u; commit");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");

    // This changes a definition that cannot be printed, so the function is read again.
    holder.sql("begin; lock table u");
    trial
        .source
        .sql("set statement_timeout = '5s'; alter function total stable");
    holder.sql("commit");
    trial.carry().names("read again");
}

#[test]
fn each_statement_of_a_migration_reads_as_many_pages() {
    let trial = Trial::started("create function f() returns int language sql return 1");
    let mut migration = trial.source.session();
    migration.sql("begin");
    let pages_read = "select sum(pg_stat_get_xact_blocks_fetched(oid)) from pg_class
        where relnamespace = 'txferry'::regnamespace";
    let mut totals = vec![0];
    for _ in 0..4 {
        migration
            .sql("do $$ begin for i in 1..250 loop comment on function f is 'x'; end loop; end $$");
        totals.push(migration.sql(pages_read).parse().unwrap());
    }
    let (second, last): (u64, u64) = (totals[2] - totals[1], totals[4] - totals[3]);
    assert!(last < second * 5 / 4, "{totals:?}");
}

#[test]
fn a_type_may_be_altered_under_an_open_writer() {
    let trial = Trial::started(
        "create type state as enum ('new', 'done');
         create type pair as (s state, n int);
         create table plain (id int primary key, s state);
         create table nested (id int primary key, p pair[])",
    );
    trial
        .source
        .sql("insert into plain values (0, 'new'); alter type state rename value 'new' to 'fresh'");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");

    let mut writer = trial.source.session();
    for (key, ddl) in [
        "alter type state rename value 'done' to 'closed'; alter type state add value 'done'",
        "alter type pair add attribute more text",
    ]
    .into_iter()
    .enumerate()
    {
        writer.sql(&format!(
            "begin;
             insert into plain values ({key} + 1, 'done');
             insert into nested values ({key}, array[('done', 1)::pair])"
        ));
        trial.source.sql(ddl);
        writer.sql("commit");
        trial.carry();
    }
}

#[test]
fn a_row_gets_the_label_that_it_was_renamed_to_unless_its_own_is_used_again() {
    let trial = Trial::started(
        "create type state as enum ('new', 'done');
         create table keyed (s state primary key, n int); create table keyless (s state);
         insert into keyed values ('new', 0); insert into keyless values ('new')",
    );
    let mut writer = trial.source.session();
    writer.sql("begin; update keyed set s = 'done'; update keyless set s = 'done'");
    trial.source.sql(
        "alter type state rename value 'new' to 'fresh'; alter type state rename value 'done' to 'shut';
         alter type state rename value 'shut' to 'closed'",
    );
    trial.ferry.catch_up();
    writer.sql("commit");
    let said = trial.carry().text();
    assert!(!said.contains("syncing"), "{said}");

    writer.sql("begin; insert into keyless values ('fresh')");
    trial
        .source
        .sql("alter type state rename value 'fresh' to 'old'; alter type state add value 'fresh'");
    writer.sql("commit");
    trial.carry().names("used again");
}

#[test]
fn a_parent_may_be_altered_while_a_detach_is_pending() {
    let trial = Trial::started(
        "create table p (id int primary key, n int not null check (n < 99)) partition by range (id);
         create table c partition of p for values from (0) to (9);
         create table d partition of p for values from (9) to (19);
         create trigger quiet before update on p
           for each row execute function suppress_redundant_updates_trigger();
         insert into p values (1, 1), (10, 1)",
    );
    let mut reader = trial.source.session();
    reader.sql("begin isolation level repeatable read; table p");
    let interrupted = trial
        .source
        .try_sql("set lock_timeout = '200ms'; alter table p detach partition c concurrently");
    assert!(interrupted.unwrap_err().contains("lock timeout"));
    reader.sql("commit");
    trial.source.sql(
        "alter table p add check (n > 0);
         insert into c values (2, -1);
         alter table p alter n set default 4;
         alter table p detach partition c finalize;
         update c set n = 5",
    );
    trial.carry();
}

#[test]
fn a_dump_brings_what_no_trigger_could_record() {
    let trial = Trial::new(
        "create type state as enum ('new', 'done');
         create table t (id int primary key, s state);
         create table child (t int references t);
         create function total() returns bigint begin atomic select count(*) from child; end;
         insert into t values (0, 'done'); insert into child values (0)",
    );
    let carry = || {
        for verb in ["dump", "load"] {
            trial.ferry.succeeds(verb, &[]);
        }
        trial.assert_equal();
    };
    carry();
    let mut other = trial.source.session();
    for (held, ddl) in [
        (
            "insert into t values (1, 'done')",
            "alter type state rename value 'done' to 'closed'",
        ),
        ("lock table child", "alter function total rename to counted"),
    ] {
        other.sql(&format!("begin; {held}"));
        trial.source.sql(ddl);
        other.sql("commit; insert into child values (1)");
        carry();
    }
    trial.source.sql("update t set s = 'new'");
    carry();
}

/// The report names only the table, whose columns and key are as before.
#[test]
fn a_command_that_a_trigger_failed_on_arrives_whatever_it_changed() {
    let trial =
        Trial::started("create table t (id int primary key, n int); insert into t values (1)");
    trial.source.sql(
        "create or replace function txferry.send_changes(drops jsonb, records jsonb[], reloads oid[])
           returns void language plpgsql as $$ begin if records <> '{}' then raise 'broken'; end if; end $$;
         alter table t alter n set default 7, add check (n > 0), add unique (n)",
    );
    trial.carry().names("read again");
}

#[test]
fn a_sequence_may_be_renamed_while_its_table_is_altered() {
    let trial = Trial::started("create table t (id serial); alter sequence t_id_seq rename to a");
    trial.source.sql("alter sequence a rename to b");
    let mut open = trial.source.session();
    open.sql("begin; alter table t rename to u");
    trial.source.sql("alter sequence b rename to c");
    open.sql("commit");
    trial.carry();
}

#[test]
fn a_table_may_move_after_its_indexes_were_rebuilt_concurrently() {
    let trial = Trial::started("create schema s; create table t (id int primary key)");
    trial
        .source
        .sql("reindex table concurrently t; alter table t set schema s");
    trial.carry();
}

#[test]
fn what_an_open_command_names_may_be_renamed_before_its_commit() {
    let trial = Trial::started("create type a as enum ('a'); create type b as enum ('b')");
    let mut open = trial.source.session();
    open.sql(
        "begin;
         create table u (one a default 'a', many b[]);
         create function g(a) returns int return 1",
    );
    trial.source.sql(
        "set lock_timeout = '5s';
         alter type a rename to spare; alter type b rename to a; alter type spare rename to b",
    );
    open.sql("commit");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");
}

#[test]
fn an_invalid_index_that_a_truncation_makes_valid_arrives_at_the_next_start() {
    let trial = Trial::started("create table t (n int); insert into t values (1), (1)");
    trial
        .source
        .try_sql("create index concurrently failed on t ((1 / (n - 1)))")
        .unwrap_err();
    trial.source.sql(
        "create index concurrently built on t (n); reindex index concurrently built; truncate t",
    );
    trial.carry().names("failed has become valid");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");
}

#[test]
fn a_table_that_loses_its_key_beside_an_open_grant_gets_its_identity() {
    let trial = Trial::started("create table t (id int primary key); insert into t values (1)");
    let mut granting = trial.source.session();
    granting.sql("begin; grant select on t to public");
    let mut alter = trial
        .source
        .psql(&["-c", "alter table t drop constraint t_pkey"]);
    let altering = txferry_test_support::Background::start(&mut alter);
    let waits = "select count(*) = 1 from pg_locks where not granted";
    trial.source.wait_until("the drop waits", waits);
    granting.sql("commit");
    altering.wait().succeeded();
    trial.source.sql("update t set id = 2");
    trial.carry();
}

#[test]
fn an_invalid_index_may_be_the_replica_identity() {
    let trial = Trial::started(
        "create table t (id int primary key, n int not null); create table u (like t including all);
         insert into t values (1, 1), (2, 1); insert into u table t;
         alter table u replica identity using index u_pkey",
    );
    for table in ["t", "u"] {
        let create = format!("create unique index concurrently failed_{table} on {table} (n)");
        trial.source.try_sql(&create).unwrap_err();
        trial.source.sql(&format!(
            "alter table {table} replica identity using index failed_{table};
             delete from {table} where id = 2"
        ));
    }
    trial.carry();
    trial.ferry.succeeds("verify", &[]);
    trial.ferry.succeeds("drop", &["--yes"]);
    let identities = "select relreplident from pg_class where relname in ('t', 'u')";
    assert_eq!(trial.target.sql(identities), trial.source.sql(identities));
}
