//! What the source cannot decode in the usual way.

use txferry_test_support::Trial;

const SETUP: &str = "
    create table t (id int primary key, n int, email text);
    create table other (id int primary key);
    insert into t select g, g from generate_series(1, 20) g";

/// The server fails on each of these if it decodes them after their rollback.
const POISONS: [&str; 3] = [
    "truncate t; insert into t values (1)",
    "create table u (id int primary key); insert into u values (1)",
    "alter table t alter n type bigint",
];

fn rolled_back(work: &str) -> String {
    format!("begin; savepoint s; {work}; prepare transaction 'p'; rollback prepared 'p';")
}

fn prepared(key: usize) -> String {
    format!("begin; insert into other values ({key}); prepare transaction '{key}';")
}

fn prepared_on_target(trial: &Trial) -> String {
    trial.target.sql("select count(*) from pg_prepared_xacts")
}

#[test]
fn a_prepared_transaction_that_was_rolled_back_is_passed_and_no_other_is_lost() {
    let trial = Trial::started(SETUP);
    for (round, work) in POISONS.into_iter().enumerate() {
        // One of these is committed and one rolled back while only commits are read.
        let [kept, undone, late] = [0, 1, 2].map(|offset| 10 * round + offset);
        trial.source.sql(&(prepared(kept) + &prepared(undone)));
        trial.ferry.catch_up();
        assert_eq!(prepared_on_target(&trial), "2");
        trial.source.sql(&format!(
            "{} commit prepared '{kept}'; rollback prepared '{undone}';
             insert into other values ({undone}); {}",
            rolled_back(work),
            prepared(late)
        ));
        trial.ferry.catch_up();

        // The slot sends only the commit of the one that was prepared meanwhile.
        let mut runner = trial.ferry.follow();
        trial.source.sql("update t set n = n + 1");
        let sum = trial.source.sql("select sum(n) from t");
        trial.arrives(&mut runner, &format!("select sum(n) = {sum} from t"));
        trial.source.sql(&format!("commit prepared '{late}'"));
        trial.settle(&mut runner);
        assert_eq!(prepared_on_target(&trial), "0");
    }
}

#[test]
fn a_dump_gets_past_one_that_it_has_seen_prepared() {
    let trial = Trial::new(SETUP);
    let carry = || ["dump", "load"].map(|verb| trial.ferry.succeeds(verb, &[]));
    carry();
    trial.source.sql(&prepared(1));
    carry();
    trial.source.sql(&format!(
        "{} rollback prepared '1'; insert into other values (1)",
        rolled_back(POISONS[0])
    ));
    carry();
    trial.assert_equal();
    assert_eq!(prepared_on_target(&trial), "0");
}

#[test]
fn a_backlog_larger_than_temp_file_limit_comes_through_a_walsender() {
    let trial = Trial::started(SETUP);
    trial.source.sql(
        "alter database trial set temp_file_limit = '1MB';
         insert into t select g, g, repeat('compressible ', 80000) from generate_series(21, 95) g",
    );
    trial.carry().names("through a walsender");
}

/// The source stops enforcing the index before the drop commits.
#[test]
fn a_duplicate_that_comes_before_its_index_is_dropped_concurrently_is_no_drift() {
    let trial = Trial::started(&format!(
        "{SETUP}; create unique index i on t (email); update t set email = 'a' where id = 1"
    ));
    let reaches = |state: &str| {
        let sql = format!("select {state} from pg_index where indexrelid = 'i'::regclass");
        trial.source.wait_until(state, &sql);
        let waits =
            "select count(*) = 1 from pg_locks where locktype = 'virtualxid' and not granted";
        trial.source.wait_until("the drop waits", waits);
    };
    let [mut first, mut second] = [(); 2].map(|()| trial.source.session());
    first.sql("begin; table t");
    let mut drop_index = trial.source.psql(&["-c", "drop index concurrently i"]);
    let dropping = txferry_test_support::Background::start(&mut drop_index);
    reaches("not indisvalid");
    second.sql("begin; table t");
    first.sql("commit");
    reaches("not indisready");
    trial.source.sql("insert into t values (99, 0, 'a')");
    second.sql("commit");
    dropping.wait().succeeded();
    trial.carry();
}
