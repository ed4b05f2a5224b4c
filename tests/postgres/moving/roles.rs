//! `--roles`, and the roles that could not log in without it.

use txferry_test_support::{Cluster, Database, Trial, Version, wait_for};

use super::{ORDERS, backwards};

const STAFF: &str = r#"
    create role staff; comment on role staff is 'it''s all of us';
    create role "Odd ""one" login password 'made up' connection limit 9 in role staff, pg_monitor
      valid until '2099-01-01';
    alter role "Odd ""one" set search_path = "$user", "a,b";
    alter table orders owner to "Odd ""one";
    create role unused login createdb noinherit;
    grant staff to unused with admin option;"#;

fn roles(server: &Database) -> String {
    server.sql(
        "select rolname, rolsuper, rolinherit, rolcanlogin, rolcreatedb, rolconnlimit, rolpassword,
                rolvaliduntil, shobj_description(a.oid, 'pg_authid'),
                (select setconfig from pg_db_role_setting where setrole = a.oid and setdatabase = 0),
                array(select roleid::regrole::text || admin_option from pg_auth_members
                      where member = a.oid order by 1)
         from pg_authid a where oid > 16383 order by 1",
    )
}

#[test]
fn they_arrive_at_the_start_and_as_they_change_and_no_hash_is_logged() {
    let trial = Trial::new(&format!("{ORDERS} {STAFF}"));
    let (source, target) = (&trial.source, &trial.target);
    target.sql("alter database trial set log_statement = 'all'");
    let ferry = trial.ferry.with_flags(&["--roles", "--log-level", "debug"]);
    ferry.succeeds("doctor", &["--roles"]).names("0 errors");
    let mut printed = ferry.catch_up().text();
    assert_eq!(roles(source), roles(target));

    // One role comes and goes, and another is renamed, before the target hears of either.
    source.sql(
        "create role brief; create table t (n int); grant select on t to brief;
         insert into t values (1); drop owned by brief; drop role brief;
         grant select on orders to staff; alter role staff rename to crew;
         grant insert on orders to crew",
    );
    printed += &trial.ferry.succeeds("run", &["--no-nullify"]).text();
    let mut runner = trial.ferry.follow();
    source.sql(
        r#"begin; create role etl login password 'other'; grant select on orders to etl; commit;
           alter role "Odd ""one" password 'another' connection limit -1;
           alter role "Odd ""one" reset all; revoke pg_monitor from "Odd ""one"; drop role unused"#,
    );
    trial.settle(&mut runner);
    wait_for("the roles are equal", || roles(source) == roles(target));
    source.sql("alter role etl nologin");
    printed += &trial.ferry.succeeds("cutover", &["--yes"]).text();
    assert_eq!(roles(source), roles(target));

    target.sql("alter role etl login");
    printed += &runner.terminate().text();
    trial.ferry.succeeds("cutover", &["--yes"]);
    assert!(target.holds("select rolcanlogin from pg_roles where rolname = 'etl'"));
    printed += &trial.target_cluster.log();
    printed += &txferry_test_support::run(&mut target.program("pg_dump", &[]), "").stdout;
    assert!(!printed.contains("SCRAM-SHA-256$"));
}

#[test]
fn the_targets_own_roles_are_left_alone_and_give_no_more_than_the_sources() {
    let trial = Trial::new(&format!(
        "{ORDERS} create role admin; create role app login connection limit 3;
         create role climber login in role admin"
    ));
    let own = "select rolname, rolconnlimit, rolsuper from pg_roles where rolname in ('admin', 'app', 'dba') order by 1";
    trial
        .target
        .sql("create role admin superuser; create role app login; create role dba");
    let before = trial.target.sql(own);
    trial
        .ferry
        .succeeds("run", &["--roles"])
        .names("did not make the target's role app, and so leaves what differs: connection limit")
        .names("climber is not made a member of admin");
    trial.source.sql("drop role app; drop role admin");
    trial.ferry.catch_up();
    assert_eq!(trial.target.sql(own), before);
    assert!(
        !trial
            .target
            .holds("select pg_has_role('climber', 'admin', 'member')")
    );
}

#[test]
fn without_the_flag_doctor_and_cutover_name_each_that_could_not_log_in() {
    let trial = Trial::started(&format!(
        "{ORDERS} create role absent login; create role mute login; create role fine login;
         create role bare login password 'made up'; create role never"
    ));
    trial
        .target
        .sql("create role mute; create role fine login; create role bare login");
    for (verb, more) in [
        ("doctor", &[][..]),
        ("cutover", &["--dry-run"]),
        ("cutover", &["--yes"]),
    ] {
        let outcome = trial.ferry.succeeds(verb, more);
        let outcome = outcome
            .names("lacks them: absent")
            .names("without LOGIN: mute");
        let text = outcome.names("no password for them: bare").text();
        assert!(!text.contains("fine") && !text.contains("never"), "{text}");
    }
}

#[test]
#[ignore = "long"]
fn an_ordinary_role_carries_what_it_may_and_a_new_role_goes_back() {
    for version in [Version::Usual, Version::Newest] {
        let trial = Trial::between(Cluster::lease(version), Cluster::lease(version), "");
        for end in [&trial.source, &trial.target] {
            end.sql(
                "create role ferry login replication createrole; alter database trial owner to ferry;
                 grant set on parameter session_replication_role to ferry",
            );
        }
        let [old, new] = [&trial.source, &trial.target].map(|end| end.as_role("ferry"));
        old.sql(&format!(
            "{ORDERS} create role app login password 'made up'; grant app to ferry;
             grant create on schema public to app; alter table orders owner to app"
        ));
        let ferry = trial
            .ferry
            .with(|ferry| (ferry.from, ferry.to) = (old.url.clone(), new.url.clone()));
        ferry
            .succeeds("run", &["--roles"])
            .names("no password is carried");
        let owner = "select tableowner from pg_tables where tablename = 'orders'";
        assert_eq!(new.sql(owner), "app");

        ferry.succeeds("cutover", &["--yes", "--reverse"]);
        new.sql(
            "create role reader; grant select on orders to reader; update orders set state = 'new'",
        );
        backwards(&ferry).succeeds("cutover", &["--yes"]);
        assert!(old.holds("select has_table_privilege('reader', 'orders', 'select')"));
        assert_eq!(trial.source.contents(), trial.target.contents());
        for end in [&trial.source, &trial.target] {
            end.sql("revoke set on parameter session_replication_role from ferry");
        }
    }
}
