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

fn get(port: u16, path: &str) -> String {
    ask(
        port,
        &format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}"),
    )
}

/// The status page, after a browser has run its script. The browser's profile goes in `folder`.
fn rendered_page(port: u16, folder: &Path) -> String {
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
