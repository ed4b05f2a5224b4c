//! DDL on the source under REPEATABLE READ or SERIALIZABLE, where the triggers see an outdated
//! catalog.

use txferry_test_support::Trial;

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
    // Reading the table again would wait for this writer.
    old.sql("begin; insert into first values (1)");
    let said = trial.carry().text();
    assert!(!said.contains("read again"), "{said}");
}

#[test]
fn a_table_that_is_newer_than_the_snapshot_may_lose_its_key() {
    let trial = Trial::started("create table p (id int primary key, n int) partition by list (id)");
    let mut old = trial.source.session();
    for (table, create, lose_key) in [
        (
            "part",
            "create table part partition of p default",
            "alter table p drop constraint p_pkey",
        ),
        (
            "t",
            "create table t (id int primary key, n int)",
            "alter table t drop id",
        ),
        (
            "u",
            "create table u (id int not null, n int); create unique index key on u (id);
             alter table u replica identity using index key",
            "drop index key",
        ),
    ] {
        old.sql("begin isolation level repeatable read; select");
        trial
            .source
            .sql(&format!("{create}; insert into {table} values (1, 1)"));
        old.sql(&format!("{lose_key}; commit"));
        trial.source.sql(&format!("update {table} set n = 2"));
        trial.carry();
    }
}
