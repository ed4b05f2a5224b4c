//! Sources whose role may not create event triggers, so that txferry must watch the catalog.

use txferry_test_support::Trial;

const SETUP: &str = "
    create type mood as enum ('a');
    create table price (id int primary key, n int, m mood, code int unique);
    create table quiet (id int primary key);
    create table gone (id int);
    create materialized view total as select count(*) from price;
    create unique index on total (count);
    insert into price values (1, 5, 'a', 1); insert into quiet values (1);
    refresh materialized view total";

const CHANGES: [&str; 5] = [
    // No row of the stream and no record shows this one.
    "alter table price alter n type int using n * 100",
    "alter table price alter n type float4; insert into price values (2, 9);
     refresh materialized view total",
    "create table later (n int); insert into later values (1), (1); drop table gone",
    "create view cheap as select id from price; alter table later rename to renamed;
     update renamed set n = 2",
    // These rows cannot be loaded until the schema has followed.
    "alter type mood add value 'b'; alter table price drop constraint price_code_key;
     insert into price values (3, 1, 'b', 1)",
];

fn as_owner() -> Trial {
    let mut trial = Trial::new("");
    for end in [&trial.source, &trial.target] {
        end.sql(
            "create role app login replication; alter database trial owner to app;
             grant create on schema public to app",
        );
    }
    trial.source = trial.source.as_role("app");
    trial.source.sql(SETUP);
    trial.ferry.from.clone_from(&trial.source.url);
    trial
}

#[test]
#[ignore = "long"]
fn each_run_brings_what_has_changed_and_leaves_the_rest_alone() {
    let trial = as_owner();
    trial.carry();
    for change in CHANGES {
        trial.source.sql(change);
        let status = || trial.ferry.call("status", &["--max-lag", "1h"]);
        status().names("schema has changes").exits_with(1);
        let outcome = trial.carry();
        assert!(!outcome.text().contains("public.quiet"), "{outcome:?}");
        status().succeeded();
    }
}

#[test]
#[ignore = "long"]
fn a_following_run_does_and_a_cutover_waits_for_it() {
    let trial = as_owner();
    let mut runner = trial.ferry.follow();
    trial.settle(&mut runner);
    for change in &CHANGES[1..] {
        trial.source.sql(change);
    }
    trial.source.sql("refresh materialized view total");
    trial.settle(&mut runner);
    trial.source.sql(
        "alter table quiet alter id type int using id + 1; insert into price values (4);
         refresh materialized view concurrently total",
    );
    trial.ferry.succeeds("cutover", &["--yes"]);
    trial.assert_equal();
}

#[test]
fn a_dump_brings_the_changed_tables_whole() {
    let trial = as_owner();
    for change in ["select"].iter().chain(&CHANGES[..4]) {
        trial.source.sql(change);
        trial.ferry.succeeds("dump", &[]);
        trial.ferry.succeeds("load", &[]);
        trial.assert_equal();
    }
}

#[test]
fn a_table_that_left_the_publication_for_a_while_is_compared_and_its_options_are_sealed() {
    let trial = as_owner();
    trial.carry();
    trial.source.sql(
        "alter publication txferry_trial drop table quiet; insert into quiet values (2);
         alter publication txferry_trial add table quiet",
    );
    trial.carry();
    trial.source.sql(
        "alter publication txferry_trial set (publish = 'insert'); delete from quiet;
         alter publication txferry_trial set (publish = 'insert, update, delete, truncate')",
    );
    trial
        .ferry
        .call("run", &[])
        .names("has been altered")
        .exits_with(1);
    trial.ferry.succeeds("run", &["--reconcile"]);
    trial.assert_equal();
}
