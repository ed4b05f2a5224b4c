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
fn a_command_undoes_no_rename_of_a_label_or_a_constraint_that_it_could_not_see() {
    let trial = Trial::started(
        "create type state as enum ('new'); create table t (id int constraint a not null)",
    );
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select");
    trial
        .source
        .sql("alter type state rename value 'new' to 'fresh'");
    if trial.source.version >= 18 {
        trial.source.sql("alter table t rename constraint a to b");
    }
    old.sql("alter type state rename to mood; alter table t add n int; commit");
    trial.carry();
}

#[test]
fn an_old_snapshot_does_not_give_a_table_its_former_parent() {
    let trial = Trial::started(
        "create schema s;
         create table p (id int primary key) partition by range (id);
         create table c partition of p for values from (0) to (9);
         create table elder (id int);
         create table heir (id int) inherits (elder)",
    );
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select 1");
    trial
        .source
        .sql("alter table p detach partition c; alter table heir no inherit elder");
    old.sql("alter table c set schema s; alter table heir add n int; commit");
    trial.carry();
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
fn an_old_snapshot_may_alter_what_was_made_after_it() {
    let trial = Trial::started("create table t (id int primary key, n int)");
    let mut old = trial.source.session();
    for (key, ddl) in [
        "alter index i0 rename to renamed",
        "comment on table u1 is 'new'",
        "alter table u2 alter n set default 1",
        "comment on function f3 is 'new'",
    ]
    .into_iter()
    .enumerate()
    {
        old.sql("begin isolation level repeatable read; select");
        trial.source.sql(&format!(
            "create index i{key} on t (n); create table u{key} (n int);
             create function f{key}() returns int return 1"
        ));
        old.sql(&format!("{ddl}; commit"));
    }
    trial.carry();
}

/// Such a transaction fails at each read or write of a table, and at its commit.
#[test]
fn a_doomed_serializable_transaction_still_runs_its_ddl() {
    let trial = Trial::started("create table t (n int); create table u (n int)");
    let [mut doomed, mut other] = [(); 2].map(|()| trial.source.session());
    doomed.sql("begin isolation level serializable; table t; insert into u values (1)");
    other.sql("begin isolation level serializable; table u; insert into t values (1); commit");
    assert_eq!(
        doomed.sql("create schema s; select 'done'; rollback"),
        "done"
    );
    trial.carry();
}

#[test]
fn a_comment_under_an_old_snapshot_arrives_and_undoes_no_other() {
    let trial = Trial::started("create table t (a int, b int)");
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select");
    trial
        .source
        .sql("alter table t alter a set not null; comment on column t.b is 'newer'");
    old.sql("comment on column t.a is 'older'; commit");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");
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
fn an_old_snapshot_may_alter_a_table_that_has_gained_partitions() {
    let trial = Trial::started(
        "create table p (id int, n int) partition by list (id); create table a (id int, n int)",
    );
    let mut old = trial.source.session();
    for (attach, ddl) in [
        (
            "alter table p attach partition a for values in (1)",
            "create index on p (n)",
        ),
        (
            "create table b partition of p for values in (2)",
            "alter table p alter n set default 8",
        ),
    ] {
        old.sql("begin isolation level repeatable read; select");
        trial.source.sql(attach);
        old.sql(&format!("{ddl}; commit"));
        trial.carry();
    }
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
fn an_old_snapshot_leaves_a_newer_replica_identity_alone() {
    let trial = Trial::started("create table t (id int primary key, n int)");
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select");
    trial
        .source
        .sql("alter table t replica identity using index t_pkey");
    old.sql("alter table t alter n type text; commit");
    assert_eq!(
        trial
            .source
            .sql("select relreplident from pg_class where relname = 't'"),
        "i"
    );
    trial.carry();
}

#[test]
fn an_old_snapshot_may_alter_a_column_that_has_been_altered_since() {
    let trial = Trial::started(
        "create table p (n int) partition by list (n); create table t partition of p default;
         alter table t alter n set statistics 2",
    );
    // Each version of the catalog's row then finds room on the page of the one before.
    trial
        .source
        .sql("create table last (n int); vacuum full pg_attribute");
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select pg_current_xact_id(); savepoint s");
    trial
        .source
        .sql("alter table p alter n set not null; alter table last alter n set not null");
    old.sql(
        "alter table t alter n set statistics 6; alter table last alter n set statistics 6; commit",
    );
    trial.carry();
}

#[test]
fn a_partition_that_is_detached_unseen_gets_no_later_column_of_its_parent() {
    let trial = Trial::started("create table first (n int)");
    // Each version of a catalog's row then finds room on the page of the one before.
    trial
        .source
        .sql("vacuum full pg_class; vacuum full pg_attribute; vacuum full pg_constraint");
    trial.source.sql(
        "create table p (n int primary key, m int) partition by list (n); create table t partition of p default;
         insert into p values (1, 1)",
    );
    let mut old = trial.source.session();
    old.sql("begin isolation level repeatable read; select pg_current_xact_id(); savepoint s");
    trial
        .source
        .sql("alter table p add check (n > 0) not valid");
    old.sql("alter table p detach partition t; commit");
    trial
        .source
        .sql("alter table p add c serial; alter table p rename m to k");
    trial.carry();
}
