//! The limits of a stock target, and tables without a key.

use txferry_test_support::{Cluster, Trial, Version};

/// A target with room for about a thousand locks.
fn with_few_locks(setup: &str) -> Trial {
    let version = Version::of_this_test();
    let settings = [
        ("max_locks_per_transaction", "10"),
        ("max_connections", "20"),
        ("max_prepared_transactions", "0"),
    ];
    let target = Cluster::private(version, &settings);
    Trial::between(Cluster::lease(version), target, setup)
}

/// Each statement is a transaction.
fn each(count: usize, statement: &str) -> String {
    format!("select format('{statement}', g) from generate_series(1, {count}) g \\gexec\n")
}

/// How many blocks the target has read of a table, by any kind of scan.
fn blocks_read(trial: &Trial, table: &str) -> u64 {
    let is_alone = "
        select count(*) = 1 from pg_stat_activity
        where backend_type = 'client backend' and datname = current_database()";
    trial.target.wait_until("txferry's sessions end", is_alone);
    let blocks = format!(
        "select heap_blks_hit + heap_blks_read from pg_statio_user_tables where relname = '{table}'"
    );
    trial.target.sql(&blocks).parse().unwrap()
}

#[test]
#[ignore = "long"]
fn a_batch_with_more_tables_than_locks_is_cut_between_transactions() {
    const TENANT: &str = "create table tenant%s (id serial primary key, email text unique)";
    let trial = with_few_locks("");
    trial.ferry.catch_up();
    trial.source.sql(&each(400, TENANT));
    trial
        .ferry
        .succeeds("run", &["--log-level", "debug"])
        .names("loading a batch in halves");
    let tables = "select count(*) from pg_tables where schemaname = 'public'";
    assert_eq!(trial.target.sql(tables), "400");
}

#[test]
#[ignore = "long"]
fn a_transaction_with_more_tables_than_locks_names_the_setting() {
    let trial = with_few_locks("");
    trial.ferry.catch_up();
    let tables = each(
        400,
        "create table t%s (id serial primary key, email text unique)",
    );
    trial.source.sql(&format!("begin; {tables} commit"));
    trial
        .ferry
        .call("run", &[])
        .names("raise max_locks_per_transaction")
        .exits_with(1);
}

#[test]
#[ignore = "long"]
fn more_sequences_than_locks_are_set_in_pieces() {
    let version = Version::of_this_test();
    let target = Cluster::private(version, &[("max_locks_per_transaction", "16")]);
    let trial = Trial::between(Cluster::lease(version), target, "");
    trial.source.sql(&each(
        6000,
        "create sequence s%1$s; select setval(''s%1$s'', %1$s)",
    ));
    let total = "select sum(last_value) from pg_sequences";
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql(total), trial.source.sql(total));
    trial.source.sql("select setval('s5999', 7)");
    trial.ferry.succeeds("cutover", &["--yes"]);
    assert_eq!(trial.target.sql(total), trial.source.sql(total));
}

/// Rows wait behind the index, on a connection that is healthy although nobody reads it.
#[test]
#[ignore = "long"]
fn a_slow_index_does_not_time_out_its_connection() {
    let mut trial = Trial::started(
        "create table big (id int primary key); insert into big values (1);
         create table t (id int primary key, v text)",
    );
    trial.ferry.to += "?tcp_user_timeout=2000";
    trial.source.sql(
        "create function slow(int) returns int immutable language plpgsql as $$ begin
           if current_setting('session_replication_role') = 'replica' then perform pg_sleep(8); end if;
           return $1; end $$;
         begin;
         create index on big (slow(id));
         insert into t select g, md5(g::text) from generate_series(1, 200000) g;
         commit",
    );
    let outcome = trial.carry();
    assert!(!outcome.text().contains("timed out"), "{}", outcome.text());
}

#[test]
fn a_view_is_filled_past_the_targets_temp_file_limit() {
    let trial = Trial::started("");
    trial
        .target
        .sql("alter database trial set temp_file_limit = 0");
    // The function's rows do not fit in memory.
    trial.source.sql(
        "create materialized view numbers as select sum(g) from generate_series(1, 3000000) g",
    );
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("table numbers"), "4500001500000");
}

#[test]
#[ignore = "long"]
fn keyless_rows_are_not_searched_for_one_by_one() {
    const ROWS: u64 = 10_000;
    let trial = Trial::started(&format!(
        "create table bare (n int, status int, note text) with (autovacuum_enabled = off);
         insert into bare select g / 2, g % 3, repeat(md5((g / 6)::text), 4)
         from generate_series(1, {ROWS}) g;
         create table indexed with (autovacuum_enabled = off) as table bare;
         create index on indexed (status)"
    ));
    trial.stream_early();
    let before = ["bare", "indexed"].map(|table| blocks_read(&trial, table));
    let mut runner = trial.ferry.follow();
    let mut open = trial.source.session();
    open.sql("begin; update bare set n = -n where n % 5 > 0");
    trial.arrives(
        &mut runner,
        "select count(*) = 1 from txferry.target_txn_map",
    );
    open.sql("savepoint s; delete from bare where n < -4000; rollback to s; commit");
    trial
        .source
        .sql("update indexed set n = -n; delete from indexed where n % 7 = 0");
    trial.arrives(
        &mut runner,
        "select count(*) = 0 from indexed where n % 7 = 0",
    );
    runner.terminate().succeeded();
    for (table, before) in ["bare", "indexed"].into_iter().zip(before) {
        // A search for each row would read more than a hundred blocks for each.
        let blocks = blocks_read(&trial, table) - before;
        assert!(blocks < 20 * ROWS, "{blocks} blocks of {table} were read");
    }
    trial.assert_equal();
}

#[test]
fn a_keyless_row_that_is_locked_on_the_target_is_waited_for() {
    let trial =
        Trial::started("create table t as select g % 50 as n from generate_series(1, 100) g");
    let mut runner = trial.ferry.follow();
    let is_waiting = "select count(*) > 0 from pg_locks where not granted";
    for delete in ["delete from t where n = 1", "delete from t where n > 20"] {
        let mut reader = trial.target.session();
        reader.sql("begin; select from t for share");
        trial.source.sql(delete);
        trial.arrives(&mut runner, is_waiting);
        reader.sql("commit");
        trial.settle(&mut runner);
    }
}

/// The prepared transaction has one twin, and a reader the other.
#[test]
fn a_prepared_transaction_that_holds_a_twin_does_not_block_the_load() {
    let trial = Trial::started("create table t as select 1 as n from generate_series(1, 2)");
    let mut runner = trial.ferry.follow();
    let delete_one =
        "delete from t where ctid = (select ctid from t limit 1 for update skip locked)";
    trial
        .source
        .sql(&format!("begin; {delete_one}; prepare transaction 'p'"));
    trial.arrives(&mut runner, "select count(*) = 1 from pg_prepared_xacts");
    let mut reader = trial.target.session();
    reader.sql("begin; select from t for share skip locked");
    trial.source.sql(delete_one);
    trial.arrives(
        &mut runner,
        "select count(*) = 1 or exists (select from pg_locks where not granted) from t",
    );
    reader.sql("commit");
    trial.arrives(&mut runner, "select count(*) = 1 from t");
    trial.source.sql("commit prepared 'p'");
    trial.settle(&mut runner);
}

#[test]
#[ignore = "long"]
fn a_rewrite_with_a_giant_value_has_its_table_read_again() {
    let trial = Trial::new(
        "create table t (id int primary key, n int, body text);
         create table child (t int references t);
         insert into t values (1, 1, 'small'), (2, 2, repeat('x', 65000000)), (3, 3, '');
         insert into child values (1), (3)",
    );
    trial.ferry.catch_up();
    let sent_before = trial.source_cluster.wal_bytes();
    trial.source.sql("alter table t alter n type bigint");
    assert!(trial.source_cluster.wal_bytes() - sent_before < 20_000_000);
    trial.ferry.catch_up().names("too large");
    let rows = "select id, n, md5(body) from t order by id";
    assert_eq!(trial.source.sql(rows), trial.target.sql(rows));
    trial.ferry.succeeds("verify", &[]);
}
