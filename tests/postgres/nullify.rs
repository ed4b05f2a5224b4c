//! Work whose net effect is tiny costs the target almost nothing, measured in the WAL that is
//! written there.

use serde_json::Value;
use txferry_test_support::Trial;

const SETUP: &str =
    "create table kept (id int primary key, note text); insert into kept values (0, 'first');";
const ROWS: &str = "select g, md5(g::text) from generate_series(1, 30000) g";

fn wal_bytes_to_carry(setup: &str, work: &str, flags: &[&str]) -> u64 {
    let trial = Trial::started(setup);
    // A worker could analyze a table, or a catalog, in the middle of the count.
    trial.target.sql("vacuum analyze");
    trial.source.sql(work);
    let before = trial.target_cluster.wal_bytes();
    trial.ferry.succeeds("run", flags);
    let written = trial.target_cluster.wal_bytes() - before;
    trial.assert_equal();
    written
}

#[track_caller]
fn assert_cheap(work: &str) {
    let [netted, plain] =
        [&[][..], &["--no-nullify"]].map(|flags| wal_bytes_to_carry(SETUP, work, flags));
    assert!(
        netted * 20 <= plain,
        "{netted} bytes of WAL, against {plain} without nullifying"
    );
}

#[test]
fn a_table_that_is_created_and_dropped() {
    assert_cheap(&format!(
        "create table stage (id int primary key, note text);
         insert into stage {ROWS};
         create index on stage (note);
         alter table stage rename to stage2;
         insert into kept select * from stage2 where id < 9;
         drop table stage2"
    ));
}

#[test]
fn a_schema_that_is_created_and_dropped() {
    assert_cheap(&format!(
        "create schema s; create table s.t as {ROWS}; drop schema s cascade"
    ));
}

#[test]
fn a_table_that_lives_through_several_slices_of_a_backlog() {
    let fill =
        "insert into stage select g, repeat(md5(g::text), 30) from generate_series(1, 10000) g;";
    let work = format!(
        "create table stage (id int, note text); {} drop table stage",
        fill.repeat(8)
    );
    let written = wal_bytes_to_carry(SETUP, &work, &[]);
    assert!(
        written < 400_000,
        "{written} bytes of WAL for a table that is gone"
    );
}

#[test]
fn writes_before_a_drop() {
    assert_cheap(&format!("insert into kept {ROWS}; drop table kept"));
}

#[test]
fn writes_before_a_truncate() {
    assert_cheap(&format!(
        "insert into kept {ROWS}; truncate kept; insert into kept values (1, 'after')"
    ));
}

#[test]
fn rows_that_are_inserted_and_deleted() {
    assert_cheap(&format!(
        "insert into kept {ROWS}; delete from kept where id > 5"
    ));
}

#[test]
fn a_row_that_is_updated_again_and_again() {
    assert_cheap(
        "do $$ begin for i in 1..1500 loop update kept set note = repeat(md5(i::text), 30); commit;
         end loop; end $$",
    );
}

#[test]
#[ignore = "long"]
fn twenty_refreshes_cost_what_one_does() {
    // Twenty of these are a backlog of several slices.
    let query = "select g, (select count(*) from kept) from generate_series(1, 60000) g";
    let setup = format!("{SETUP} create materialized view totals as {query}");
    let refresh = "insert into kept select count(*) from kept; refresh materialized view totals;";
    let [once, twenty] =
        [1, 20].map(|times| wal_bytes_to_carry(&setup, &refresh.repeat(times), &[]));
    assert!(
        twenty * 2 < once * 3,
        "{twenty} bytes of WAL for twenty refreshes, {once} for one"
    );
}

#[test]
fn each_removal_is_explained_and_stays_within_its_batch() {
    let Trial { source, ferry, .. } = &Trial::new(SETUP);
    ferry.succeeds("dump", &[]);
    source.sql(
        "create table stage (id int);
         insert into stage values (1);
         insert into kept values (1);
         drop table stage",
    );
    ferry.succeeds("dump", &[]);
    let about = |object: &str, flags: &[&str]| -> Vec<Value> {
        ferry
            .events(flags)
            .into_iter()
            .filter(|event| event["object"] == object)
            .collect()
    };

    let staged = about("public.stage", &["--explain"]);
    let is_explained = |event: &Value| event["rule"].is_string() && event["nullified_by"].is_u64();
    assert!(staged.len() >= 3, "{staged:?}");
    assert!(staged.iter().all(is_explained), "{staged:?}");
    assert!(about("public.stage", &["--nullify"]).is_empty());
    assert!(!about("public.kept", &["--nullify"]).is_empty());

    let events = ferry.events(&[]);
    let cut = events
        .iter()
        .position(|event| event["type"] == "COMMIT_TXN" && event["txn"] == staged[0]["txn"])
        .unwrap();
    for (flag, value, lone) in [
        ("--max", (cut + 1).to_string(), "CREATE"),
        ("--after", events[cut]["id"].to_string(), "DROP"),
    ] {
        let batch = about("public.stage", &["--nullify", flag, &value]);
        assert!(
            batch.iter().any(|event| event["type"] == lone),
            "a lone {lone} was nullified: {batch:?}"
        );
    }
}
