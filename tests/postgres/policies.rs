//! Policies and exclusions hold for the first copy, the rows and the DDL alike.

use txferry_test_support::{Database, Ferry, Trial};

const SETUP: &str = "
    create schema crm;
    create schema hr;
    create schema kinds;
    create type kinds.mood as enum ('calm');
    create type kinds.unused as enum ('never');
    create function kinds.one() returns int language sql immutable return 1;
    create domain kinds.short as text check (length(value) < 9);
    create table hr.staff (id serial primary key, pay int);
    create table crm.people (id serial primary key, mood kinds.mood, n int default kinds.one(),
      keeper int references hr.staff);
    create table crm.secret (word text);
    create view crm.paid as select * from crm.people join hr.staff using (id);
    create view crm.moods as select mood from crm.people;
    insert into hr.staff (pay) values (1);
    insert into crm.people (mood, keeper) values ('calm', 1);
    insert into crm.secret values ('hush');";

fn relations(database: &Database) -> String {
    database.sql(
        "select string_agg(oid::regclass::text, ' ' order by oid::regclass::text) from pg_class
         where oid > 16383 and relkind in ('r', 'p', 'v')
           and relnamespace::regnamespace::text !~ '^txferry'",
    )
}

/// Catches up. The target then has just these relations, and each that holds rows has the source's.
#[track_caller]
fn carries(trial: &Trial, ferry: &Ferry, wanted: &str) {
    ferry.catch_up();
    assert_eq!(relations(&trial.target), wanted);
    let source = trial.source.contents();
    let strays: Vec<String> = trial
        .target
        .contents()
        .into_iter()
        .filter(|line| !source.contains(line))
        .collect();
    assert!(strays.is_empty(), "{strays:?} is not in {source:?}");
}

#[test]
fn a_table_brings_what_it_needs_and_no_more() {
    let trial = Trial::new(SETUP);
    let ferry = trial.ferry.with_flags(&["--policy", "crm.people"]);
    carries(&trial, &ferry, "crm.people");
    assert!(
        trial
            .target
            .holds("select to_regtype('kinds.unused') is null")
    );
    assert!(
        trial
            .source
            .holds("select relreplident = 'd' from pg_class where relname = 'secret'")
    );

    trial.source.sql(
        "alter type kinds.mood add value 'cross';
         alter domain kinds.short rename to brief;
         alter table crm.people add column nick kinds.brief default 'x',
           add column luck float8 default random();
         insert into crm.people (mood) values ('cross');
         alter table hr.staff add column luck float8 default random();
         create table crm.other (id int);
         insert into crm.other values (1);
         update crm.other set id = 2",
    );
    carries(&trial, &ferry, "crm.people");
    assert!(
        trial
            .target
            .try_sql("select 'far too long'::kinds.brief")
            .is_err(),
        "the domain came without its check"
    );
    ferry.succeeds("verify", &[]);

    trial
        .source
        .sql("alter table crm.people drop column nick; drop domain kinds.brief");
    carries(&trial, &ferry, "crm.people");
    assert!(
        trial
            .target
            .holds("select to_regtype('kinds.brief') is null")
    );
}

#[test]
fn a_table_policy_follows_the_name() {
    let trial = Trial::new(SETUP);
    let ferry = trial.ferry.with_flags(&["--policy", "crm.secret"]);
    carries(&trial, &ferry, "crm.secret");
    trial.source.sql(
        "create table crm.next (id serial, word text);
         create index on crm.next (word);
         insert into crm.next (word) values (e'new\\tone'), (null);
         begin;
         alter table crm.secret rename to last;
         alter table crm.next rename to secret;
         update crm.secret set word = 'set' where id = 2;
         update crm.last set word = 'unseen';
         commit",
    );
    carries(&trial, &ferry, "crm.secret");
    ferry.succeeds("verify", &[]);
    assert!(
        trial
            .source
            .holds("select relreplident = 'd' from pg_class where relname = 'last'")
    );

    trial.source.sql(
        "drop table crm.secret;
         create table crm.secret as select * from hr.staff;
         update crm.secret set pay = 2",
    );
    carries(&trial, &ferry, "crm.secret");
}

#[test]
fn tables_and_schemas_are_renamed_into_and_out_of_a_schema_policy() {
    let trial = Trial::new(SETUP);
    let ferry = trial
        .ferry
        .with_flags(&["--policy", "crm.*", "--exclude", "crm.secret"]);
    ferry.catch_up().names("crm.paid");
    carries(&trial, &ferry, "crm.moods crm.people");

    trial.source.sql(
        "alter table hr.staff set schema crm;
         insert into crm.staff (pay) values (2);
         update crm.secret set word = 'x'",
    );
    carries(&trial, &ferry, "crm.moods crm.paid crm.people crm.staff");
    assert!(
        trial
            .target
            .holds("select count(*) = 1 from pg_constraint where contype = 'f'")
    );

    trial.source.sql(
        "alter table crm.secret rename to told;
         update crm.told set word = 'y';
         alter table crm.staff rename to secret",
    );
    carries(&trial, &ferry, "crm.moods crm.people crm.told");

    trial.source.sql(
        "create table hr.fresh (n int default kinds.one());
         insert into hr.fresh values (5);
         create function hr.two() returns int language sql return 2;
         alter schema crm rename to old;
         alter schema hr rename to crm;
         update crm.fresh set n = 6;
         delete from old.told",
    );
    carries(&trial, &ferry, "crm.fresh");
    assert!(trial.target.holds("select crm.two() = 2"));
    ferry.succeeds("verify", &[]);
    ferry.succeeds("drop", &["--yes"]);
    assert!(
        trial
            .source
            .holds("select count(*) = 0 from pg_class where relreplident = 'f'")
    );
}

#[test]
fn partitions_follow_their_table() {
    let trial = Trial::new(
        "create table log (day int primary key check (day > 0)) partition by list (day);
         create table log_1 partition of log for values in (1);
         create table log_2 partition of log for values in (2);
         create table junk (day int) partition by list (day);
         create table junk_1 partition of junk default;
         insert into log values (1), (2);
         insert into junk values (1)",
    );
    let ferry = trial
        .ferry
        .with_flags(&["--exclude", "public.junk", "--exclude", "public.log_2"]);
    carries(&trial, &ferry, "log log_1");
    trial.source.sql(
        "create table log_3 partition of log for values in (3);
         insert into log values (3);
         update junk set day = 2;
         alter table log add column n int default random() * 9;
         alter table junk detach partition junk_1",
    );
    carries(&trial, &ferry, "junk_1 log log_1 log_3");
    trial
        .source
        .sql("alter table junk attach partition junk_1 default; insert into junk values (7)");
    carries(&trial, &ferry, "log log_1 log_3");
}

#[test]
fn a_wider_policy_copies_only_the_new_tables() {
    let trial = Trial::new(SETUP);
    carries(
        &trial,
        &trial.ferry.with_flags(&["--policy", "crm.people"]),
        "crm.people",
    );
    let stamp = || trial.target.sql("select xmin, tableoid from crm.people");
    let first = stamp();
    trial.source.sql("insert into hr.staff (pay) values (2)");
    let wider = trial
        .ferry
        .with_flags(&["--policy", "crm.people", "--policy", "hr.*"]);
    carries(&trial, &wider, "crm.people hr.staff");
    trial
        .source
        .sql("update hr.staff set pay = 3; update crm.secret set word = 'x'");
    trial.carry();
    assert_eq!(stamp(), first);
}

#[test]
fn two_replications_share_a_type() {
    let trial = Trial::new(
        "create type mood as enum ('calm');
         create table a (m mood primary key);
         create table b (m mood primary key)",
    );
    let ferries = ["a", "b"].map(|table| {
        trial
            .ferry
            .with_flags(&["--policy", &format!("public.{table}")])
            .with(|ferry| ferry.name = table.to_owned())
    });
    for work in [
        "select",
        "alter type mood add value 'cross';
         insert into a values ('cross');
         insert into b values ('calm')",
        "alter type mood rename to temper; alter type temper rename value 'calm' to 'still'",
        "drop table a, b; drop type temper",
    ] {
        trial.source.sql(work);
        for ferry in &ferries {
            ferry.catch_up();
        }
        trial.assert_equal();
    }
}
