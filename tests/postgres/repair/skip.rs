//! `txferry skip`. The cases run through it too, with their whole schema set aside.

use serde_json::json;
use txferry_test_support::{Trial, wait_for};

use super::{ALLOW_VIEWS, Mark, REFUSE_VIEWS, churn, table};

#[test]
fn refused_ddl_is_set_aside_with_its_dependents_and_brought_back() {
    let trial = Trial::started(&table("t", 10, ""));
    trial.target.sql(REFUSE_VIEWS);
    trial.source.sql(&format!(
        "create view report as table t; create view digest as table report; {}",
        churn("t")
    ));
    trial.refuses(&trial.ferry, "run", "`txferry skip public.report`");
    trial
        .ferry
        .call("skip", &["public.typo", "--yes"])
        .exits_with(1)
        .names("no object named");
    trial
        .ferry
        .succeeds("skip", &["report", "--yes"])
        .names("public.digest");
    trial.ferry.catch_up();
    assert_eq!(trial.source.contents(), trial.target.contents());
    assert_eq!(
        trial.ferry.status()["skipped"],
        json!(["public.digest", "public.report"])
    );
    trial
        .ferry
        .call("verify", &[])
        .exits_with(1)
        .names("public.report: it is skipped");
    trial
        .ferry
        .call("cutover", &["--yes"])
        .exits_with(1)
        .names("--allow-skipped");

    trial
        .ferry
        .call("resync", &["digest"])
        .exits_with(1)
        .names("txferry resync public.report");
    trial
        .ferry
        .call("resync", &["report"])
        .exits_with(1)
        .names("no views");
    trial.source.sql(&churn("t"));
    trial.ferry.catch_up();
    trial.target.sql(ALLOW_VIEWS);
    trial.ferry.succeeds("resync", &["report"]);
    assert_eq!(trial.ferry.status()["skipped"], json!([]));
    trial.carry();
}

#[test]
fn a_skipped_table_stays_as_it_is_and_comes_back_with_what_it_missed() {
    let trial = Trial::started(&format!(
        "{} {} alter table t add gone int; alter table other add t int references t",
        table("t", 1000, ""),
        table("other", 1, "")
    ));
    let mut runner = trial.ferry.follow();
    trial.ferry.succeeds("skip", &["public.t", "--yes"]);
    wait_for("the loader has noticed", || {
        trial
            .target
            .holds("select count(*) > 0 from txferry.target_stale")
    });
    let mark = Mark::now(&trial.target);
    trial.source.sql(&format!(
        "{} alter table t drop gone; alter table t rename note to remark; alter table t rename to u;
         insert into other values (2, 'new', -1)",
        churn("t")
    ));
    trial.arrives(&mut runner, "select count(*) = 2 from other");
    assert_eq!(mark.rows_written_since("t"), 0);
    trial.ferry.succeeds("resync", &["public.t"]);
    trial.assert_equal();
    assert_eq!(mark.rows_written_since("u"), 2);
}

#[test]
fn a_drop_that_the_targets_own_view_forbids_can_be_skipped() {
    let trial = Trial::started(&(table("t", 10, "") + &table("other", 3, "")));
    trial.target.sql("create view mine as table t");
    trial
        .source
        .sql(&format!("drop table t; {}", churn("other")));
    trial.refuses(&trial.ferry, "run", "`txferry skip public.t`");
    trial.ferry.succeeds("skip", &["public.t", "--yes"]);
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql("select count(*) from mine"), "10");
    trial.target.sql("drop view mine");
    trial.ferry.succeeds("resync", &["public.t"]);
    trial.carry();
}

#[test]
#[ignore = "long"]
fn an_object_that_the_source_has_dropped_since_can_be_skipped() {
    let trial = Trial::started(&table("t", 10, ""));
    trial.target.sql(REFUSE_VIEWS);
    trial
        .source
        .sql("create view \"a; b\" as table t; drop view \"a; b\"");
    let ferry = trial.ferry.with_flags(&["--no-nullify"]);
    trial.refuses(&ferry, "run", "`txferry skip 'public.a; b'`");
    ferry.succeeds("skip", &["public.a; b", "--yes"]);
    ferry.catch_up();
    ferry.succeeds("resync", &["public.a; b"]);
    trial.target.sql(ALLOW_VIEWS);
    trial.ferry.succeeds("cutover", &["--yes"]);
}

#[test]
fn a_first_copy_and_a_cutover_can_do_without_an_object() {
    let trial = Trial::new(&(table("t", 10, "") + "create view report as table t"));
    trial.target.sql(REFUSE_VIEWS);
    trial
        .ferry
        .call("doctor", &[])
        .exits_with(1)
        .names("txferry skip public.report");
    trial.refuses(&trial.ferry, "run", "txferry skip public.report");
    trial.ferry.succeeds("skip", &["public.report", "--yes"]);
    trial.ferry.succeeds("doctor", &[]);
    trial.ferry.catch_up();
    trial
        .ferry
        .succeeds("cutover", &["--yes", "--allow-skipped"])
        .names("public.report");
    assert_eq!(trial.source.contents(), trial.target.contents());
    trial.ferry.succeeds("drop", &["--yes"]);
    assert_eq!(trial.target.installed(), "");
}

#[test]
fn a_load_goes_on_past_what_is_skipped() {
    let trial = Trial::new(&table("t", 10, ""));
    trial.target.sql(REFUSE_VIEWS);
    trial.ferry.succeeds("dump", &[]);
    trial
        .source
        .sql(&format!("create view report as table t; {}", churn("t")));
    trial.ferry.succeeds("dump", &[]);
    trial
        .ferry
        .call("load", &[])
        .exits_with(1)
        .names("txferry skip public.report");
    trial.ferry.succeeds("skip", &["public.report", "--yes"]);
    trial.ferry.succeeds("load", &[]);
    assert_eq!(trial.source.contents(), trial.target.contents());
}
