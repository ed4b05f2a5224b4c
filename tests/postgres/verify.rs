//! `verify` names what differs, and nothing else, whether the source is idle or busy.

use txferry_test_support::{Background, Cluster, Trial, Version};

const SETUP: &str = r#"
    create table ledger (id int primary key, note text, doc json, at timestamptz default now());
    insert into ledger select g, md5(g::text), '{"a": 1}' from generate_series(1, 8000) g;
    create table "Odd 'pairs'" ("a""b" text, n int, primary key ("a""b", n));
    insert into "Odd 'pairs'" values ('x', 1);
    create table notes (note text);
    insert into notes select 'same' from generate_series(1, 6000);
    create table bare ();
    insert into bare default values;
    create table days (day int) partition by range (day);
    create table days_1 partition of days for values from (0) to (9);
    insert into days values (1);
    create sequence tickets;
    select nextval('tickets');
    create view recent as select id from ledger where id > 10;
    create materialized view total as select count(*) from days;"#;

/// Each difference, as `object: detail`.
#[track_caller]
fn differences(trial: &Trial) -> Vec<String> {
    let outcome = trial.ferry.call("verify", &[]);
    let mut lines: Vec<String> = outcome.stdout.lines().map(str::to_owned).collect();
    let summary = lines.pop().unwrap_or_default();
    assert!(summary.starts_with("the target"), "{}", outcome.text());
    outcome.exits_with(if lines.is_empty() { 0 } else { 1 });
    lines
}

#[test]
fn it_names_each_row_that_differs() {
    let trial = Trial::started(SETUP);
    assert_eq!(differences(&trial), [""; 0]);
    trial.target.sql(
        r#"delete from ledger where id = 1729;
           insert into ledger values (-1);
           update ledger set doc = '{"a":1}' where id = 7;
           update "Odd 'pairs'" set n = 2;
           delete from notes where ctid in (select ctid from notes limit 2);
           insert into notes values (null), ('');
           delete from bare;
           delete from days;
           refresh materialized view total;
           select nextval('tickets')"#,
    );
    let expected = [
        r#"public.Odd 'pairs': the target lacks the row (a"b, n)=(x,1)"#,
        r#"public.Odd 'pairs': the target has the extra row (a"b, n)=(x,2)"#,
        "public.bare: the target lacks the row ()",
        "public.days_1: the target lacks the row (1)",
        "public.ledger: the row (id)=(7) has other values on the target",
        "public.ledger: the target has the extra row (id)=(-1)",
        "public.ledger: the target lacks the row (id)=(1729)",
        "public.notes: the target has the extra row ()",
        r#"public.notes: the target has the extra row ("")"#,
        "public.notes: the target lacks 2 copies of the row (same)",
        "public.tickets: the sequence is at 1 on the source, and 2 on the target",
        "public.total: the target has the extra row (0)",
        "public.total: the target lacks the row (1)",
    ];
    assert_eq!(differences(&trial), expected);

    trial.target.sql("truncate ledger");
    let ledger: Vec<String> = differences(&trial)
        .into_iter()
        .filter(|line| line.starts_with("public.ledger"))
        .collect();
    assert_eq!(ledger.len(), 21);
    assert_eq!(ledger[20], "public.ledger: 7980 more rows differ");
}

#[test]
fn it_names_each_object_that_differs() {
    let trial = Trial::started(SETUP);
    trial.target.sql(
        "drop view recent;
         alter table ledger drop at;
         create table extra ();
         create index on notes (note)",
    );
    let found = differences(&trial).join("\n");
    assert!(
        ["recent", "ledger", "extra", "notes"]
            .iter()
            .all(|name| found.contains(name)),
        "{found}"
    );
    assert!(!found.contains(" row "), "{found}");
}

#[test]
fn no_secret_among_options_is_printed() {
    let trial = Trial::new(
        "create foreign data wrapper w;
         create server s foreign data wrapper w options (host 'here', api_key 'hunter1');
         create foreign table f (n int) server s;
         create user mapping for public server s options (pin 'hunter2')",
    );
    let ferry = trial.ferry.with_flags(&["--policy", "public.*"]);
    ferry.catch_up();
    trial.target.sql(
        "alter server s options (set api_key 'hunter3');
         alter user mapping for public server s options (set pin 'hunter4')",
    );
    let found = differences(&trial).join("\n");
    assert!(
        ["api_key", "'here'", "pin"]
            .iter()
            .all(|word| found.contains(word)),
        "{found}"
    );
    assert!(!found.contains("hunter"), "{found}");

    trial
        .target
        .sql("alter foreign data wrapper w validator postgresql_fdw_validator");
    trial
        .source
        .sql("create user mapping for postgres server s options (password 'hunter5', odd 'x')");
    let refusal = ferry
        .call("run", &[])
        .names("the target refused `DO")
        .text();
    assert!(!refusal.contains("hunter"), "{refusal}");
}

#[test]
fn it_names_what_only_a_cutover_carries() {
    let trial = Trial::started("create unlogged table cache (id int primary key)");
    trial
        .source
        .sql("insert into cache values (1); select lo_from_bytea(4711, 'kept')");
    trial.target.sql("select lo_from_bytea(4711, 'kepT')");
    let found = differences(&trial);
    assert!(found.len() == 2, "{found:?}");
    assert!(found[0].contains("4711"), "{found:?}");
    assert!(found[1].contains("unlogged"), "{found:?}");
}

#[test]
fn it_keeps_to_the_replications_policy() {
    let trial = Trial::new(SETUP);
    trial.ferry.succeeds("run", &["--policy", "public.ledger"]);
    assert_eq!(differences(&trial), [""; 0]);
}

#[test]
fn unlike_versions_and_encodings_are_no_difference() {
    let trial = Trial::between(
        Cluster::lease(Version::Usual),
        Cluster::lease(Version::Newest),
        "",
    );
    trial
        .source_cluster
        .create("trial", "template template0 encoding 'LATIN1' locale 'C'");
    trial.source.sql(&format!(
        "{SETUP} insert into notes values ('déjà');
         alter database trial set timezone = 'Asia/Tokyo'"
    ));
    trial.carry();
    assert_eq!(differences(&trial), [""; 0]);
    trial
        .target
        .sql("update notes set note = 'dèjà' where note = 'déjà'");
    assert!(
        differences(&trial).contains(&"public.notes: the target lacks the row (déjà)".to_owned())
    );
}

#[test]
fn unlike_versions_hide_no_difference_in_a_definition() {
    let trial = Trial::between(
        Cluster::lease(Version::Usual),
        Cluster::lease(Version::Newest),
        "create schema a;
         create schema b;
         create table a.t (t int, at date);
         create table b.t (t int, at date);
         create table priced (price numeric default 1.5);
         create table summed (n int check (n - 1 - 2 > 0));
         create view homed as select t from a.t;
         create view plain as select t, t - 1 - t as less, extract(day from at), 'x' as x from a.t
           where t in (select 1)
           union select t, 1, 2, 'y' from b.t order by 1;
         create view joined as select x.t, count(*)
           from a.t x join b.t y using (at) group by x.t",
    );
    trial.carry();
    assert_eq!(differences(&trial), [""; 0]);
    trial.target.sql(
        "alter table priced alter price set default 2.5;
         create or replace view homed as select t from b.t;
         alter table summed drop constraint summed_n_check,
           add constraint summed_n_check check (n - (1 - 2) > 0)",
    );
    let found = differences(&trial);
    let is_named = |name: &&str| found.iter().any(|line| line.contains(name));
    assert!(found.len() == 3, "{found:#?}");
    assert!(
        ["priced", "homed", "summed"].iter().all(is_named),
        "{found:#?}"
    );
}

/// Hot rows, a queue, rows without a key, a sequence and schema changes, all without a pause.
#[test]
fn its_answer_is_true_while_the_source_is_busy() {
    const WORK: &str = "
        do $$ begin for turn in 1..30000 loop
        update ledger set note = turn where id = 1 + turn % 3;
        insert into queue default values; delete from queue where id < currval('queue_id_seq') - 2;
        insert into notes values (turn); delete from notes where note = (turn - 2)::text;
        if turn % 300 = 0 then drop table if exists stage; create table stage as select turn;
          end if;
        commit; perform pg_sleep(0.01); end loop; end $$";
    let trial = Trial::started(&format!(
        "{SETUP} create table queue (id serial primary key)"
    ));
    let mut runner = trial.ferry.follow();
    let mut application = Background::start(&mut trial.source.psql(&["-c", WORK]));
    trial.arrives(&mut runner, "select count(*) > 0 from queue");
    for _ in 0..3 {
        assert_eq!(differences(&trial), [""; 0]);
    }
    trial.target.sql(
        "update ledger set note = 'drift' where id = 500; insert into queue values (2000000000)",
    );
    let expected = [
        "public.ledger: the row (id)=(500) has other values on the target",
        "public.queue: the target has the extra row (id)=(2000000000)",
    ];
    assert_eq!(differences(&trial), expected);
    assert!(
        application.is_running(),
        "{}{}",
        application.text(),
        runner.text()
    );
    assert!(
        runner.is_running(),
        "{}{}",
        application.text(),
        runner.text()
    );
}
