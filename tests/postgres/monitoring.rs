//! `status`, and what `run --listen` serves.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use txferry_test_support::{Background, Trial, free_port, run, wait_for};

const ODD_NAME: &str = r#""<img src=x>""\""#;

/// The whole response, or nothing if the port is closed.
fn ask(port: u16, request: &str) -> String {
    let mut response = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) {
        write!(stream, "{request}\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
    }
    response
}

pub fn get(port: u16, path: &str) -> String {
    ask(
        port,
        &format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}"),
    )
}

/// The status page, after a browser has run its script. The browser's profile goes in `folder`.
pub fn rendered_page(port: u16, folder: &Path) -> String {
    let mut browser = Command::new("chromium");
    browser
        .args(["--headless", "--no-sandbox", "--disable-gpu"])
        .args(["--virtual-time-budget=900", "--dump-dom"])
        // The browser can resolve no name, so it reaches nothing but this port.
        .arg("--disable-background-networking")
        .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .arg(format!("--user-data-dir={}/browser", folder.display()))
        .arg(format!("http://127.0.0.1:{port}/"));
    run(&mut browser, "").succeeded().stdout
}

#[test]
fn metrics_health_and_the_page_follow_the_replication() {
    let trial = Trial::new(&format!(
        "create table {ODD_NAME} (id int primary key, n int)"
    ));
    let port = free_port().unwrap();
    let ferry = trial.ferry.with_flags(&["--listen", &port.to_string()]);
    let mut runner = ferry.follow();
    wait_for("it follows", || {
        get(port, "/health").ends_with("\r\n\r\nfollowing\n")
    });
    trial.refuses(&ferry, "run", "cannot listen");
    trial.source.sql(&format!(
        "begin; insert into {ODD_NAME} values (1, 1); update {ODD_NAME} set n = 2; commit"
    ));
    trial.settle(&mut runner);
    for series in [
        r#"txferry_state{name="trial",state="following"} 1"#,
        r#"txferry_events_nullified_total{name="trial",rule="insert-update"} 1"#,
        r#"txferry_table_changes_applied_total{name="trial",table="public.<img src=x>\"\\"} 1"#,
        r#"txferry_wal_retained_bytes{name="trial"} "#,
        r#"txferry_syncing_objects{name="trial"} 0"#,
    ] {
        wait_for(series, || get(port, "/metrics").contains(series));
    }

    let page = rendered_page(port, ferry.folder());
    for drawn in [
        ">following<",
        "<polyline",
        "<td>insert-update</td>",
        "public.&lt;img src=x&gt;",
    ] {
        assert!(page.contains(drawn), "{drawn} is not in {page}");
    }

    for (request, status) in [
        ("POST / HTTP/1.1", "405"),
        ("GET /else HTTP/1.0", "404"),
        ("\0", "400"),
        ("GET / HTTP/1.1\r\nHost: site.example", "403"),
    ] {
        assert!(
            ask(port, request).starts_with(&format!("HTTP/1.1 {status}")),
            "{request}"
        );
    }
    trial.target_cluster.crash().unwrap();
    trial
        .source
        .sql(&format!("insert into {ODD_NAME} values (2, 2)"));
    wait_for("it is unhealthy", || {
        get(port, "/health").starts_with("HTTP/1.1 503")
    });
    ferry.call("status", &[]).exits_with(1);
    trial.target_cluster.restart().unwrap();
    wait_for("it is healthy", || {
        get(port, "/health").starts_with("HTTP/1.1 200")
    });
    trial.settle(&mut runner);
    runner.terminate().succeeded();
}

#[test]
fn status_tells_a_live_process_from_a_dead_one_and_from_one_that_failed() {
    let trial =
        Trial::started("create table ledger (id int primary key); insert into ledger values (1)");
    let reaches = |state: &str| wait_for(state, || trial.ferry.status()["state"] == state);
    let runner = Background::start(&mut trial.ferry.command("run", &["--log-format", "json"]));
    reaches("following");
    trial.ferry.succeeds("status", &["--max-lag", "10m"]);
    assert!(
        runner
            .text()
            .lines()
            .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
    );
    drop(runner);
    reaches("stopped");

    trial.target.sql("delete from ledger");
    trial.source.sql("update ledger set id = 2");
    trial
        .ferry
        .call("status", &["--max-lag", "0"])
        .names("behind")
        .exits_with(1);
    trial.ferry.call("run", &[]).exits_with(1);
    reaches("stopped");
    assert!(
        trial.ferry.status()["last_error"]
            .as_str()
            .unwrap()
            .contains("ledger")
    );
    trial.target.sql("insert into ledger values (1)");
    trial.carry();
    assert!(trial.ferry.status()["last_error"].is_null());
}

#[test]
fn no_lag_is_small_enough_without_a_first_copy_or_a_slot() {
    let trial = Trial::new("create table ledger (id int primary key)");
    let fails = |cause| {
        trial
            .ferry
            .call("status", &["--max-lag", "1h"])
            .names(cause)
            .exits_with(1);
    };
    // The slot waits for this transaction, and the copy for the slot.
    let mut session = trial.source.session();
    session.sql("begin; select pg_current_xact_id()");
    let runner = trial.ferry.follow();
    trial.source.wait_until(
        "the slot is being made",
        "select count(*) > 0 from pg_replication_slots",
    );
    drop(runner);
    session.sql("commit");
    wait_for("it shows as stopped", || {
        trial.ferry.status()["state"] == "stopped"
    });
    fails("first copy");

    trial.carry();
    trial.ferry.succeeds("status", &["--max-lag", "1h"]);
    trial.wait_for_idle_slot();
    trial
        .source
        .sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    fails("slot");
}

/// On the target, `gate(n)` waits while a session holds the advisory lock `n`.
const GATED: &str = "
    create function gate(int) returns boolean language plpgsql immutable
      as 'begin perform pg_advisory_xact_lock_shared($1); return true; end';
    create table narrow (id int primary key);
    insert into narrow select generate_series(1, 20000);
    create table slow (id int, passed boolean generated always as (gate(id)) stored);
    insert into slow values (1);
    create table indexed as select 2 as id;
    create index on indexed (gate(id));";

#[test]
fn a_first_copy_shows_its_phase_its_tables_and_what_it_waits_for() {
    let trial = Trial::new(GATED);
    let mut gates = trial.target.session();
    gates.sql("select pg_advisory_lock(1), pg_advisory_lock(2)");
    let mut writer = trial.source.session();
    let pid = writer.sql("select pg_backend_pid()");
    writer.sql("begin; insert into narrow values (0)");
    let port = free_port().unwrap();
    let ferry = trial.ferry.with_flags(&["--listen", &port.to_string()]);
    let mut runner = ferry.follow();
    let status_says = |words: &str| {
        wait_for(words, || ferry.call("status", &[]).stdout.contains(words));
    };

    let waiting = format!("for the source's process {pid} ");
    status_says(&waiting);
    assert_eq!(ferry.status()["state"], "copying");
    assert_eq!(ferry.status()["copy"]["phase"], "slot");
    assert!(runner.text().contains(&waiting), "{}", runner.text());
    assert!(rendered_page(port, ferry.folder()).contains(&waiting));

    writer.sql("commit");
    status_says("2 of 3 tables done, ");
    let status = ferry.status();
    assert_eq!(status["copy"]["phase"], "rows");
    assert!(status["copy"]["waiting_for"].is_null());
    assert!(status["copy"]["seconds_left"].is_number());
    let narrow = &status["tables"][1];
    assert_eq!(narrow["name"], "public.narrow");
    assert_eq!(narrow["copied"], true);
    assert_eq!(narrow["bytes_copied"], narrow["bytes_total"]);
    assert!(rendered_page(port, ferry.folder()).contains("<dd>2 of 3</dd>"));
    let elsewhere = ferry.with(|ferry| ferry.state.push("elsewhere"));
    trial.source.sql("insert into narrow values (-1)");
    for status in [status, elsewhere.status()] {
        assert!(status["lag_seconds"].as_f64().unwrap() > 0.0, "{status}");
    }

    gates.sql("select pg_advisory_unlock(1)");
    status_says("building indexes");
    assert_eq!(ferry.status()["copy"]["tables_done"], 3);
    assert_eq!(ferry.status()["copy"]["rows_copied"], 20003);

    gates.sql("select pg_advisory_unlock(2)");
    trial.settle(&mut runner);
    wait_for("the copy is no longer shown", || {
        ferry.status()["copy"].is_null()
    });
}

#[test]
fn a_first_copy_keeps_to_its_threads_and_its_bandwidth() {
    let trial = Trial::new(
        "create table a as select repeat('x', 1000) as note from generate_series(1, 1000);
         create table b as table a;
         create table c as table a",
    );
    // At one byte a second, the copy does not get past its first chunk.
    let limits = ["--copy-threads", "2", "--max-bandwidth", "1"];
    for verb in ["run", "dump"] {
        let runner = Background::start(&mut trial.ferry.command(verb, &limits));
        let readers = "select count(*) from pg_stat_activity where query like 'copy (%'";
        wait_for("two tables are being read", || {
            trial.source.sql(readers) == "2"
        });
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(trial.source.sql(readers), "2");
        runner.terminate();
        wait_for("the readers have gone", || trial.source.sql(readers) == "0");
    }
    let limits = ["--copy-threads", "1", "--max-bandwidth", "50MB"];
    trial.ferry.succeeds("dump", &limits);
    trial.ferry.succeeds("load", &limits);
    trial.assert_equal();
}
