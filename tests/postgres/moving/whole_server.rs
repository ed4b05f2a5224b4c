//! `--all-databases`.

use std::time::{Duration, Instant};

use txferry_test_support::{
    Background, Cluster, Database, Dice, Ferry, Version, assert_equal, free_port, wait_for,
};

use super::{ORDERS, WRITE, backwards, takes_writes};
use crate::monitoring::{get, rendered_page};

/// Two servers and the replications between them.
struct Servers {
    old: Cluster,
    new: Cluster,
    ferry: Ferry,
}

impl Servers {
    /// Their maintenance database is `upkeep`, so that the servers can be lent again.
    fn on(old: Cluster, new: Cluster, databases: &[&str]) -> Self {
        let [from, to] = [&old, &new].map(|server| server.create("upkeep", "").url);
        let mut ferry = Ferry::new(&from, &to);
        for (name, value) in [
            ("ALL_DATABASES", "true"),
            ("EXCLUDE_DATABASE", "postgres,scratch*"),
        ] {
            ferry
                .environment
                .push((format!("TXFERRY_{name}"), value.to_owned()));
        }
        for name in databases {
            old.create(name, "").sql(ORDERS);
        }
        Self { old, new, ferry }
    }

    fn new(databases: &[&str]) -> Self {
        let version = Version::of_this_test();
        Self::on(Cluster::lease(version), Cluster::lease(version), databases)
    }

    fn ends(&self, name: &str) -> [Database; 2] {
        [&self.old, &self.new].map(|server| server.database(name))
    }

    #[track_caller]
    fn arrives(&self, name: &str, orders: usize) {
        let [_, target] = self.ends(name);
        let count = || target.try_sql("select count(*) from orders");
        wait_for(name, || count() == Ok(orders.to_string()));
    }

    fn state_of(&self, name: &str) -> String {
        let status = self.ferry.status();
        let mut databases = status["databases"].as_array().unwrap().iter();
        let database = databases.find(|one| one["database"] == name).unwrap();
        database["state"].as_str().unwrap().to_owned()
    }
}

fn properties(server: &Cluster) -> String {
    server.admin().sql(
        "select datname, datdba::regrole, encoding, datcollate, datconnlimit, datacl,
                shobj_description(d.oid, 'pg_database'),
                array(select setrole::regrole || setconfig::text from pg_db_role_setting
                      where setdatabase = d.oid order by 1)
         from pg_database d where oid > 16383 and datname !~ '^scratch' order by 1",
    )
}

#[test]
fn each_database_is_created_and_followed_and_ones_trouble_is_its_own() {
    const ODD: &str = "Odd%20%3Cb%3E";
    let servers = Servers::new(&["shop", "clash", "scratch_1"]);
    let Servers { old, new, ferry } = &servers;
    old.admin().sql(
        r#"create role app login; create role guest; alter database shop owner to app;
           alter database shop connection limit 50; comment on database shop is 'x';
           revoke connect on database shop from public; alter database shop set work_mem = '7MB';
           grant connect on database shop to guest with grant option;
           alter role guest in database shop set search_path = a, b;
           create database "Odd <b>" encoding 'LATIN1' locale 'C' template template0"#,
    );
    old.database(ODD).sql(ORDERS);
    new.create("clash", "").sql("create table orders ()");
    ferry
        .call("doctor", &[])
        .names("database shop: the target lacks the database's owner")
        .exits_with(1);

    let port = free_port().unwrap();
    let mut runner = ferry
        .with_flags(&["--roles", "--listen", &port.to_string()])
        .follow();
    old.create("later", "").sql(ORDERS);
    for name in ["shop", ODD, "later"] {
        servers.arrives(name, 100);
    }
    assert_eq!(properties(old), properties(new));
    // Each new try shows as a copy for a moment.
    let series = r#"txferry_state{name="trial",database="clash",state="blocked"} 1"#;
    wait_for("the clash is named", || {
        servers.state_of("clash") == "blocked"
            && get(port, "/health").contains("blocked: database clash: the target already has")
            && get(port, "/metrics").contains(series)
    });
    ferry.call("status", &["--max-lag", "1h"]).exits_with(1);
    let page = rendered_page(port, ferry.folder());
    assert!(
        page.contains(">later</a>") && page.contains("Odd &lt;b&gt;"),
        "{page}"
    );

    new.database("clash").sql("drop table orders");
    servers.arrives("clash", 100);
    old.admin()
        .sql("alter database shop reset work_mem; alter database later owner to guest");
    ferry.succeeds("resync", &["orders", "--database", "later"]);
    ferry
        .succeeds("cutover", &["--yes"])
        .names("in 5 databases");
    ferry.succeeds("verify", &[]);
    assert_eq!(properties(old), properties(new));
    for name in ["shop", ODD, "later", "clash"] {
        assert!(!takes_writes(&old.database(name)), "{name}");
    }
    assert!(takes_writes(&old.database("scratch_1")));
    assert!(runner.is_running(), "{}", runner.text());
    runner.terminate().succeeded();
    ferry.succeeds("drop", &["--yes"]);
    ferry.succeeds("cutover", &["--undo"]);
    assert_eq!(servers.ends("shop").map(|end| end.installed()), ["", ""]);
}

#[test]
#[ignore = "long"]
fn one_cutover_covers_all_or_none_and_can_be_reversed() {
    let servers = Servers::new(&["one", "two"]);
    let Servers { old, new, ferry } = &servers;
    ferry.catch_up();
    // This shows only within the block, when the other databases are ready.
    let psql = old.bin().join("psql");
    let sql =
        |server: &Cluster, sql| format!("{} -Xq {} -c '{sql}'", psql.display(), server.url("two"));
    for (spoil, cause, mend) in [
        (
            sql(old, "create database three"),
            "new database: three",
            "drop database three",
        ),
        (
            sql(new, "alter sequence orders_id_seq rename to s"),
            "database two",
            "alter sequence s rename to orders_id_seq",
        ),
    ] {
        let flags = ["--yes", "--reverse", "--before-block", &spoil];
        ferry.call("cutover", &flags).names(cause).exits_with(1);
        assert!(takes_writes(&old.database("one")) && takes_writes(&old.database("two")));
        assert_eq!(
            new.admin().sql("select count(*) from pg_replication_slots"),
            "0"
        );
        let server = if cause.contains("three") { old } else { new };
        server.database("two").sql(mend);
    }

    ferry.succeeds("cutover", &["--yes", "--reverse"]);
    new.database("two").sql(WRITE);
    new.create("three", "").sql(ORDERS);
    let back = backwards(ferry);
    back.call("cutover", &["--yes"])
        .names("three has no finished first copy")
        .exits_with(1);
    back.catch_up();
    back.succeeds("cutover", &["--yes"]);
    for name in ["one", "two", "three"] {
        let [old, new] = servers.ends(name);
        assert_equal(&new, &old);
        assert!(takes_writes(&old) && !takes_writes(&new), "{name}");
    }
}

#[test]
#[ignore = "long"]
fn doctor_counts_the_slots_and_the_connections() {
    let version = Version::of_this_test();
    let small = [("max_replication_slots", "3"), ("max_connections", "15")];
    let servers = Servers::on(
        Cluster::private(version, &small),
        Cluster::lease(version),
        &["one", "two"],
    );
    servers
        .old
        .admin()
        .sql("create database pattern is_template true");
    servers
        .ferry
        .call("doctor", &[])
        .names("max_replication_slots leaves 3 for txferry, which needs 4")
        .names("the source's max_connections")
        .names("will create these databases on the target: one, two")
        .names("are not carried: pattern")
        .exits_with(1);
}

#[test]
#[ignore = "long"]
fn a_kill_at_any_moment_blocks_all_databases_or_none() {
    const NAMES: [&str; 3] = ["one", "two", "three"];
    let servers = Servers::new(&NAMES);
    let mut ferry = servers.ferry.clone();
    ferry.catch_up();
    let mut ends = [&servers.old, &servers.new];
    let mut dice = Dice(4);
    let mut duration = Duration::ZERO;
    let flags = ["--yes", "--reverse"];
    let writable = |server: &Cluster| NAMES.map(|name| takes_writes(&server.database(name)));
    for turn in 0..12 {
        let [from, to] = ends;
        NAMES
            .iter()
            .for_each(|name| drop(from.database(name).sql(WRITE)));
        if turn > 0 {
            let killed = Background::start(&mut ferry.command("cutover", &flags));
            wait_for("the block begins", || {
                killed.text().contains("blocking writes")
            });
            std::thread::sleep(duration * dice.below(130) as u32 / 100);
            drop(killed);
            let claims = "select count(*) = 0 from pg_locks where classid = x'74786663'::int";
            ends.iter()
                .for_each(|end| end.admin().wait_until("its sessions end", claims));
            let state = (writable(from), writable(to));
            assert!(
                state == ([true; 3], [false; 3]) || state.0 == [false; 3],
                "{state:?}"
            );
        }
        let finishing = Background::start(&mut ferry.command("cutover", &flags));
        if turn == 0 {
            wait_for("the block begins", || {
                finishing.text().contains("blocking writes")
            });
        }
        let started = Instant::now();
        finishing.wait().succeeded();
        if turn == 0 {
            duration = started.elapsed();
        }
        assert_eq!((writable(from), writable(to)), ([false; 3], [true; 3]));
        NAMES
            .iter()
            .for_each(|name| assert_equal(&from.database(name), &to.database(name)));
        ferry = backwards(&ferry);
        ends.reverse();
    }
}
