//! The client against a real server.

mod login;

use std::sync::LazyLock;
use std::time::Duration;

use txferry_core::{Error, ErrorKind, Stop};
use txferry_pgserver::Server;
use txferry_pgwire::{Conn, ConnInfo, Options, StreamMessage, ident, literal, parse_lsn, sqlstate};

static SERVER: LazyLock<Server> = LazyLock::new(|| Server::start(&[]).unwrap());

fn connect(options: &Options) -> Conn {
    Conn::connect(&ConnInfo::parse(&SERVER.url("postgres")).unwrap(), options).unwrap()
}

fn plain() -> Conn {
    connect(&Options::default())
}

fn value(conn: &mut Conn, sql: &str) -> String {
    conn.query_one(sql, &[])
        .unwrap()
        .text(0)
        .unwrap()
        .to_owned()
}

#[test]
fn queries_return_text_and_errors_leave_the_connection_usable() {
    let mut conn = plain();
    assert_eq!(conn.version(), SERVER.version());
    assert_eq!(
        value(&mut conn, "select pg_backend_pid()"),
        conn.backend_pid().to_string()
    );
    let row = conn
        .query_one("select $1::int + 1, null, true, $2", &["41", "é'"])
        .unwrap();
    assert_eq!(
        (
            row.parse::<u8>(0).unwrap(),
            row.opt(1),
            row.bool(2).unwrap(),
            row.opt(3)
        ),
        (42, None, true, Some("é'"))
    );
    assert_eq!(
        conn.simple("select 1; select 2; begin").unwrap()[0].opt(0),
        Some("2")
    );
    assert!(conn.in_transaction());
    let error = conn
        .execute(
            "do $$ begin raise 'no' using errcode = '40001', detail = 'why', hint = 'how'; end $$",
        )
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.code(), error.help()),
        (ErrorKind::Transient, Some("40001"), Some("how"))
    );
    assert!(error.note().unwrap().starts_with("why"));
    conn.execute("rollback; create temp table t (n int)")
        .unwrap();
    assert!(
        conn.execute("copy t from stdin").is_err() && conn.query("copy t from stdin", &[]).is_err()
    );
    assert!(conn.execute("select '\0'").is_err());
    assert_eq!(value(&mut conn, "select 7"), "7");
}

#[test]
fn quoted_text_stays_text() {
    let mut conn = plain();
    let text = r#"a'b"c\'; --"#;
    for setting in ["on", "off"] {
        conn.execute(&format!("set standard_conforming_strings = {setting}"))
            .unwrap();
        assert_eq!(
            value(
                &mut conn,
                &format!(
                    "select {0} from (select {1} as {0}) t",
                    ident(text),
                    literal(text)
                )
            ),
            text
        );
    }
}

#[test]
fn settings_override_the_connection_string() {
    let info = ConnInfo::parse(&format!(
        "{}?options=-cwork_mem%3D5MB%20-ctimezone%3DCET",
        SERVER.url("postgres")
    ))
    .unwrap();
    let options = Options {
        settings: vec![("TimeZone".into(), "UTC".into())],
        ..Default::default()
    };
    let sql = "select concat_ws(' ', current_setting('work_mem'), current_setting('timezone'), \
               current_setting('application_name'))";
    assert_eq!(
        value(&mut Conn::connect(&info, &options).unwrap(), sql),
        "5MB UTC txferry"
    );
}

#[test]
fn copy_out_hands_over_rows_of_any_size_and_can_be_broken_off() {
    let mut conn = plain();
    let sql = "copy (select repeat('x', case when g % 20000 = 0 then 9000000 else g % 7 end) \
               from generate_series(1, 50000) g) to stdout";
    let mut lengths = Vec::new();
    let rows = conn.copy_out(sql, |row| {
        lengths.push(row.len() - 1);
        Ok(())
    });
    assert_eq!(rows.unwrap(), 50_000);
    assert!(
        lengths
            .into_iter()
            .eq((1..=50_000).map(|g| if g % 20_000 == 0 { 9_000_000 } else { g % 7 }))
    );
    let endless = "copy (select generate_series(1, 1e12::int8)) to stdout";
    assert_eq!(
        conn.copy_out(endless, |_| Err(Error::failed("enough")))
            .unwrap_err()
            .to_string(),
        "enough"
    );
    assert_eq!(value(&mut conn, "select 7"), "7");
}

/// Sends and receives far more than the sockets hold, at once.
fn echo_in_bulk(conn: &mut Conn) {
    let text = "x".repeat(300_000);
    for _ in 0..60 {
        conn.queue_prepared("select $1::text", &[Some(text.as_bytes())])
            .unwrap();
    }
    let outcomes = conn.finish().unwrap();
    assert!(
        outcomes.len() == 60
            && outcomes
                .iter()
                .all(|outcome| outcome.rows[0].opt(0) == Some(&text))
    );
}

#[test]
fn a_pipeline_carries_copy_data_and_never_deadlocks() {
    let mut conn = plain();
    conn.queue("create temp table t (n int)", &[]).unwrap();
    conn.queue("copy t from stdin", &[]).unwrap();
    conn.queue_copy_data(b"1").unwrap();
    conn.queue_copy_data("\n2".repeat(600_000).as_bytes())
        .unwrap();
    conn.queue_copy_done().unwrap();
    conn.queue(
        "delete from t where n = $1 or n = $2",
        &[Some(&1i32.to_be_bytes()), None],
    )
    .unwrap();
    conn.flush().unwrap();
    assert!(conn.execute("select 1").is_err());
    assert_eq!(
        conn.finish()
            .unwrap()
            .iter()
            .map(|outcome| outcome.count)
            .collect::<Vec<_>>(),
        [0, 600_001, 1]
    );
    echo_in_bulk(&mut conn);
}

#[test]
fn prepared_statements_stay_right_after_a_failure_and_are_bounded() {
    let mut conn = plain();
    for divisor in [0i32, 1, 0, 1] {
        conn.queue_prepared("select 1", &[]).unwrap();
        conn.queue_prepared("select 1 / $1", &[Some(&divisor.to_be_bytes())])
            .unwrap();
        conn.queue_prepared("select 3", &[]).unwrap();
        let outcome = conn
            .finish()
            .map(|outcomes| outcomes.len())
            .map_err(|failure| failure.index);
        assert_eq!(outcome, if divisor == 0 { Err(1) } else { Ok(3) });
    }
    let held = "select count(*) from pg_prepared_statements";
    assert_eq!(value(&mut conn, held), "3");
    for n in 0..2000 {
        conn.queue_prepared(&format!("select {n}"), &[]).unwrap();
    }
    assert_eq!(conn.finish().unwrap()[1999].rows[0].opt(0), Some("1999"));
    assert!(value(&mut conn, held).parse::<u32>().unwrap() <= 512);
    conn.forget_prepared();
    assert_eq!(value(&mut conn, held), "0");
}

#[test]
fn a_stop_ends_a_wait_and_the_statement_with_it() {
    let mut holder = plain();
    let stop = Stop::default();
    holder.execute("select pg_advisory_lock(1)").unwrap();
    let mut conn = connect(&Options {
        stop: stop.clone(),
        ..Default::default()
    });
    let waiting = format!(
        "select count(*) from pg_locks where not granted and pid = {}",
        conn.backend_pid()
    );
    let waiter = std::thread::spawn(move || conn.execute("select pg_advisory_lock(1)"));
    let mut reaches = |count| {
        (0..3000).any(|_| {
            value(
                &mut holder,
                &format!("{waiting} having pg_sleep(0.01) is not null"),
            ) == count
        })
    };
    assert!(reaches("1"));
    stop.request();
    assert_eq!(
        waiter.join().unwrap().unwrap_err().kind(),
        ErrorKind::Stopped
    );
    assert!(reaches("0"));
}

#[test]
fn outages_are_transient_and_mistakes_are_not() {
    let mut conn = plain();
    plain()
        .execute(&format!(
            "select pg_terminate_backend({}, 30000)",
            conn.backend_pid()
        ))
        .unwrap();
    for _ in 0..2 {
        assert_eq!(
            conn.execute("select 1").unwrap_err().kind(),
            ErrorKind::Transient
        );
    }
    let kind = |url: &str| {
        Conn::connect(&ConnInfo::parse(url).unwrap(), &Options::default())
            .err()
            .map(|error| error.kind())
    };
    let closed = txferry_pgserver::free_port().unwrap();
    assert_eq!(
        kind(&format!("postgres://127.0.0.1:{closed}")),
        Some(ErrorKind::Transient)
    );
    assert_eq!(kind(&SERVER.url("absent")), Some(ErrorKind::Failed));
    assert_eq!(
        kind(&format!("{}?sslmode=require", SERVER.url("postgres"))),
        Some(ErrorKind::Failed)
    );
    assert_eq!(
        kind(&format!(
            "postgres://postgres@127.0.0.1:{closed},127.0.0.1:{}/postgres",
            SERVER.port()
        )),
        None
    );
}

#[test]
fn a_stream_delivers_changes_and_takes_confirmations() {
    let mut conn = plain();
    conn.execute("create publication nothing").unwrap();
    let mut sender = connect(&Options {
        replication: true,
        ..Default::default()
    });
    let start = "START_REPLICATION SLOT s LOGICAL 0/0 \
                 (proto_version '1', publication_names 'nothing', messages 'true')";
    assert_eq!(
        sender.start_copy_both(start).unwrap_err().code(),
        Some(sqlstate::UNDEFINED_OBJECT)
    );
    sender
        .simple("CREATE_REPLICATION_SLOT s LOGICAL pgoutput")
        .unwrap();
    sender.start_copy_both(start).unwrap();
    let end = parse_lsn(&value(
        &mut conn,
        "select pg_logical_emit_message(true, 'p', 'hello')",
    ))
    .unwrap();
    let mut arrived = false;
    while !arrived {
        let read = sender.receive(Duration::from_secs(30), |message| {
            arrived |=
                matches!(message, StreamMessage::Data { bytes, .. } if bytes.ends_with(b"hello"));
            Ok(())
        });
        assert!(read.unwrap() > 0);
    }
    sender.send_status(end, end, false).unwrap();
    sender.end_copy_both().unwrap();
    let slot = conn
        .query_one(
            "select confirmed_flush_lsn, active from pg_replication_slots",
            &[],
        )
        .unwrap();
    assert_eq!(
        (
            parse_lsn(slot.text(0).unwrap()).unwrap(),
            slot.bool(1).unwrap()
        ),
        (end, false)
    );
}
