//! The ways in which a batch reaches the target: as set operations, and ahead of the answers.

use txferry_test_support::{Trial, wait_for};

#[test]
fn many_updates_and_deletes_find_their_rows_whatever_the_types() {
    let mut setup = "
        create type mood as enum ('calm', 'wild'); create domain small as int;
        create type pair as (a int, b text);"
        .to_owned();
    let mut work = String::new();
    for (at, (key_type, key, value_type, value)) in [
        ("int8", "-g", "numeric(9, 2)", "g / 7.0"),
        (
            "varchar(40)",
            "md5(g::text)",
            "char(5)",
            "left(md5(g::text), 3)",
        ),
        ("char(8)", "g", "bit(3)", "g::bit(3)"),
        ("uuid", "md5(g::text)::uuid", "mood", "'wild'"),
        ("numeric", "g / 8.0", "int4range", "int4range(0, g)"),
        ("int", "g", "jsonb", "jsonb_build_array(g, null)"),
        ("int", "g", "int[]", "array[[g], [null]]"),
        ("int", "g", "pair", "(g, 'b')::pair"),
        ("small", "g", "small", "g"),
    ]
    .into_iter()
    .enumerate()
    {
        setup += &format!(
            "create table t{at} (id {key_type} primary key, g int, v {value_type});
             insert into t{at} select {key}, g from generate_series(1, 2100) g;"
        );
        work += &format!(
            "update t{at} set v = case when g % 5 <> 0 then ({value})::{value_type} end where g % 3 = 0;
             delete from t{at} where g % 3 = 1;"
        );
    }
    let trial = Trial::started(&setup);
    trial
        .source
        .sql(&format!("{work} update t0 set id = id - 5000"));
    let log = trial
        .ferry
        .succeeds("run", &["--log-level", "debug"])
        .text();
    assert!(!log.contains("again"), "{log}");
    trial.assert_equal();

    trial.target.sql("delete from t5 where id = 300");
    trial.source.sql("update t5 set g = 0");
    trial
        .ferry
        .call("run", &[])
        .names("(id) = (300)")
        .exits_with(1);
}

#[test]
fn a_batch_that_fails_on_its_way_is_loaded_again_and_no_later_one_passes_it() {
    let trial = Trial::new(
        "create table seats (id int primary key, place int unique); create table log (n int primary key);
         insert into seats values (1, 1), (2, 2)",
    );
    let follow = || {
        let mut runner = trial.ferry.with_flags(&["--log-level", "debug"]).follow();
        // The first change of each table is waited for, since txferry asks about the table.
        for _ in 0..2 {
            trial
                .source
                .sql("update seats set place = place; insert into log select count(*) from log");
            trial.settle(&mut runner);
        }
        runner
    };
    let more = "insert into log select count(*) from log;".repeat(20);

    // Netted, these two updates collide.
    let mut runner = follow();
    trial.source.sql(&format!(
        "begin; update seats set place = 0 where id = 1; update seats set place = 1 where id = 2;
         update seats set place = 2 where id = 1; commit; {more}"
    ));
    trial.settle(&mut runner);
    let log = runner.terminate().names("sent ahead has failed").text();
    assert!(!log.contains("WARN"), "{log}");

    let mut runner = follow();
    trial.target.sql("delete from seats where id = 2");
    let held = trial.target.sql("select count(*) from log");
    trial
        .source
        .sql(&format!("update seats set place = 9 where id = 2; {more}"));
    wait_for("it stops", || !runner.is_running());
    runner
        .wait()
        .names("public.seats has drifted")
        .names("(id) = (2)")
        .exits_with(1);
    assert_eq!(trial.target.sql("select count(*) from log"), held);
}

#[test]
fn a_large_batch_of_a_backlog_that_fails_on_its_way_is_loaded_again() {
    let trial = Trial::started(
        "create table log (n int); create table seats (id int primary key, place int unique);
         insert into seats values (1, 1), (2, 2)",
    );
    trial.source.sql(
        "update seats set place = 0 where id = 1; update seats set place = 1 where id = 2;
         update seats set place = 2 where id = 1; insert into log select generate_series(1, 9000)",
    );
    let outcome = trial.ferry.succeeds("run", &["--log-level", "debug"]);
    let log = outcome.names("sent ahead has failed").text();
    assert!(!log.contains("WARN"), "{log}");
    trial.assert_equal();
}

#[test]
fn a_long_value_that_the_old_row_shows_to_be_unchanged_is_not_written() {
    let trial = Trial::started(
        "create table pages (id text primary key, views int, body text);
         alter table pages replica identity full;
         insert into pages select g || repeat('k', 200), 0, repeat(md5(g::text), 9)
         from generate_series(1, 900) g",
    );
    trial.source.sql(
        "update pages set views = 1;
         update pages set body = reverse(body) where id < '3';
         update pages set views = 2 where id < '5';
         update pages set id = 'moved ' || id where id between '2' and '6';
         update pages set body = reverse(body) where id < '15';
         insert into pages values ('new', 0, repeat('n', 300));
         update pages set views = 3 where id = 'new'",
    );
    trial.carry();

    trial.target.sql("update pages set body = 'kept'");
    trial.source.sql("update pages set views = 4");
    trial.ferry.catch_up();
    let held = "select distinct views || body from pages";
    assert_eq!(trial.target.sql(held), "4kept");
}

/// Later rows take the emails that earlier ones had first, which no lane would write.
#[test]
fn connections_share_no_table_whose_unique_values_were_nullified() {
    let trial = Trial::started(
        "create table users (id int primary key, email text); create unique index on users (lower(email));
         create table visits (id int primary key)",
    );
    trial.source.sql(
        "insert into users select g, 'a' || g from generate_series(1, 2000) g;
         update users set email = 'b' || id;
         insert into users select 2000 + g, 'A' || g from generate_series(1, 2000) g;
         insert into visits select generate_series(1, 2000)",
    );
    let ferry = trial.ferry.with_flags(&["--apply-jobs", "2"]);
    let log = ferry.catch_up().text();
    assert!(!log.contains("over one connection"), "{log}");
    trial.assert_equal();
    let writers = |table| {
        trial
            .target
            .sql(&format!("select count(distinct xmin::text) from {table}"))
    };
    assert_eq!(["users", "visits"].map(writers), ["1", "2"]);
}
