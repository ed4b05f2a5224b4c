//! Dumps that travel, and dumps that come to harm on the way.

use std::fs;
use std::path::{Path, PathBuf};

use txferry_test_support::{Background, S3Server, Trial, txferry, wait_for};

use crate::mistakes::{CHANGE, SETUP};

const MORE_ROWS: &str = "
    insert into ledger select g + (select max(id) from ledger), md5(random()::text)
      from generate_series(1, 9000) g";

/// Every file of a dump, with its content.
fn files(folder: impl AsRef<Path>) -> Vec<(PathBuf, Vec<u8>)> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for entry in entries {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            let content = fs::read(&path).unwrap();
            found.push((path, content));
        }
    }
    found.sort();
    found
}

/// Harms the largest file of a bootstrap and of an increment in turn. A load may apply what comes
/// before the harm.
fn harm_is_noticed(harm: impl Fn(&Path, &[u8])) {
    let trial = Trial::new(SETUP);
    let mut states = vec![trial.target.visible()];
    let mut largest = Vec::new();
    for _ in 0..3 {
        let old = files(&trial.ferry.place);
        trial.source.sql(MORE_ROWS);
        trial.ferry.succeeds("dump", &[]);
        let new = files(&trial.ferry.place)
            .into_iter()
            .filter(|file| !old.contains(file));
        largest.push(new.max_by_key(|(_, content)| content.len()).unwrap());
        states.push(trial.source.visible());
    }
    for (path, content) in &largest[..2] {
        trial.empty_target();
        harm(path, content);
        trial.ferry.call("load", &[]).names("damaged").exits_with(1);
        assert!(
            states.contains(&trial.target.visible()),
            "the target is in a state that the source never had"
        );
        fs::write(path, content).unwrap();
        trial.ferry.succeeds("load", &[]);
        trial.assert_equal();
    }
}

#[test]
fn a_flipped_byte() {
    harm_is_noticed(|path, content| {
        let mut flipped = content.to_vec();
        flipped[content.len() * 9 / 10] ^= 1;
        fs::write(path, flipped).unwrap();
    });
}

#[test]
fn a_truncated_file() {
    harm_is_noticed(|path, content| fs::write(path, &content[..content.len() / 2]).unwrap());
}

#[test]
fn a_missing_file() {
    harm_is_noticed(|path, _| fs::remove_file(path).unwrap());
}

#[test]
fn an_older_copy_changes_nothing_and_a_gap_is_refused() {
    let trial = Trial::new(SETUP);
    for _ in 0..3 {
        trial.source.sql(CHANGE);
        trial.ferry.succeeds("dump", &[]);
    }
    trial.ferry.succeeds("load", &[]);
    let manifest = |number| Path::new(&trial.ferry.place).join(format!("{number:08}.manifest"));
    fs::remove_file(manifest(2)).unwrap();
    trial.refuses(&trial.ferry, "load", "missing");
    fs::remove_file(manifest(3)).unwrap();
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
    // The source has let go of what the lost increments held, so this copy cannot be added to.
    trial.source.sql(CHANGE);
    trial.refuses(&trial.ferry, "dump", "slot|gap");
}

/// The other source has the same tables and the same `--name`, and its dump is further on.
#[test]
fn a_dump_of_another_source() {
    let trial = Trial::new(SETUP);
    let other = trial.target_cluster.create("other", "");
    let stranger = trial.ferry.with(|ferry| {
        ferry.from = other.url.clone();
        ferry.state = ferry.folder().join("theirs");
        ferry.place.push_str("-foreign");
    });
    trial.ferry.succeeds("dump", &[]);
    trial.ferry.succeeds("load", &[]);
    for work in [SETUP, CHANGE, CHANGE] {
        other.sql(work);
        stranger.succeeds("dump", &[]);
    }
    let cause = "another source|different source|belongs";
    let ours = files(&trial.ferry.place);
    trial.refuses(&stranger, "load", cause);
    trial.refuses(
        &stranger.with(|ferry| ferry.place.clone_from(&trial.ferry.place)),
        "dump",
        cause,
    );
    assert!(
        files(&trial.ferry.place) == ours,
        "a refused dump changed the folder"
    );
    trial.source.sql(CHANGE);
    trial.ferry.succeeds("dump", &[]);
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();
}

#[test]
fn the_mark_of_a_killed_first_dump_gives_no_other_place_its_slot() {
    let trial = Trial::new(SETUP);
    let marker = trial.ferry.state.join("trial/first-dump");
    // The slot waits for this transaction, so the dump is killed before it has written anything.
    let mut session = trial.source.session();
    session.sql("begin; select pg_current_xact_id()");
    let first = Background::start(&mut trial.ferry.command("dump", &[]));
    trial.source.wait_until(
        "the slot is being made",
        "select count(*) > 0 from pg_replication_slots",
    );
    drop(first);
    session.sql("commit");
    let mark = fs::read(&marker).unwrap();
    trial.ferry.succeeds("dump", &[]);

    // As after a kill just past the manifest.
    fs::write(&marker, mark).unwrap();
    let elsewhere = trial.ferry.with(|ferry| ferry.place.push_str("-elsewhere"));
    trial.refuses(&elsewhere, "dump", "already has a replication");
    trial.source.sql(CHANGE);
    trial.ferry.succeeds("dump", &[]);
    assert!(!marker.exists());
    trial.ferry.succeeds("load", &[]);
    trial.assert_equal();

    fs::write(&marker, "").unwrap();
    elsewhere.succeeds("dump", &[]);
}

#[test]
fn drop_removes_the_log_of_a_killed_load() {
    let trial = Trial::new(SETUP);
    trial.ferry.succeeds("dump", &[]);
    trial.ferry.succeeds("load", &[]);
    trial.source.sql(CHANGE);
    trial.ferry.succeeds("dump", &[]);
    let mut session = trial.target.session();
    session.sql("begin; lock ledger");
    let mut load = txferry();
    load.args([
        "load",
        "--in",
        &trial.ferry.place,
        "--to",
        &trial.ferry.to,
        "--name",
        "trial",
        "--state",
    ]);
    let loader = Background::start(load.arg(&trial.ferry.state));
    wait_for("the load has its log", || {
        trial.ferry.state.join("trial/load/log/control").exists()
    });
    drop(loader);
    session.sql("commit");
    trial.ferry.succeeds("drop", &["--yes"]);
    assert!(!trial.ferry.state.join("trial").exists());
}

#[test]
fn pruning_keeps_what_an_open_transaction_needs() {
    let trial = Trial::new(SETUP);
    let ship = || {
        trial.ferry.succeeds("dump", &[]);
        trial.ferry.succeeds("load", &["--prune"]);
        trial.assert_equal();
        files(&trial.ferry.place)
            .iter()
            .filter(|(path, _)| path.extension().is_none())
            .map(|(_, content)| content.len())
            .sum()
    };
    trial.stream_early();
    let mut kept: Vec<usize> = vec![ship()];
    let mut session = trial.source.session();
    session.sql(&format!("begin; {MORE_ROWS}"));
    for end in [
        "select",
        "prepare transaction 'late'",
        "commit prepared 'late'",
    ] {
        session.sql(end);
        trial.source.sql("insert into notes values ('meanwhile')");
        kept.push(ship());
    }
    assert!(kept[0] < 1000, "bytes kept: {kept:?}");
    assert!(kept[1] > 100_000, "bytes kept: {kept:?}");
    assert!(kept[3] < 1000, "bytes kept: {kept:?}");
    trial.empty_target();
    trial.refuses(&trial.ferry, "load", "pruned");
}

#[test]
fn a_compact_increment_holds_the_net_effect() {
    let trial = Trial::new(
        "create table queue (id int primary key, note text);
         create table seats (id int primary key, seat int unique);
         create table bag (n int);
         insert into seats values (1, 1), (2, 2);
         insert into bag values (1), (1)",
    );
    let ship = || {
        trial.ferry.succeeds("dump", &["--compact"]);
        trial.ferry.succeeds("load", &[]);
    };
    ship();
    for work in [
        "insert into queue select g, md5(g::text) from generate_series(1, 5000) g",
        "truncate queue; insert into queue select g from generate_series(1, 5000) g",
        "update queue set note = 'done'; delete from queue where id > 1",
        "update seats set seat = 0 where id = 1; update seats set seat = 1 where id = 2",
        "update seats set seat = 2 where id = 1",
        "update bag set n = n + 1;
         update bag set n = n + 1;
         insert into bag values (9);
         delete from bag where n = 9",
        "begin; insert into bag values (4); prepare transaction 'late'",
    ] {
        trial.source.sql(work);
    }
    ship();
    trial.source.sql("commit prepared 'late'");
    ship();
    trial.assert_equal();
    let events = trial.ferry.events(&[]);
    // One transaction holds all but the prepared one, which passes as it is.
    let (merged, prepared): (Vec<_>, Vec<_>) = events
        .iter()
        .partition(|event| event["txn"] == events[0]["txn"]);
    let counts = ["COMMIT_TXN", "TRUNCATE", "DELETE", "UPDATE", "INSERT"]
        .map(|kind| merged.iter().filter(|event| event["type"] == kind).count());
    assert_eq!(counts, [1, 1, 4, 0, 5], "{events:#?}");
    assert!(
        prepared
            .iter()
            .all(|event| event["txn"] == prepared[0]["txn"]),
        "{events:#?}"
    );
    assert!(
        prepared.iter().any(|event| event["type"] == "PREPARE_TXN"),
        "{events:#?}"
    );
}

#[test]
fn through_s3() {
    let mut trial = Trial::new(SETUP);
    let server = S3Server::shared();
    trial.ferry.place = server.bucket("dumps") + "/shop";
    trial.ferry.environment = server.environment();
    for work in [
        MORE_ROWS,
        CHANGE,
        "alter table notes add seen bool default true",
    ] {
        trial.source.sql(work);
        trial.ferry.succeeds("dump", &[]);
        trial.ferry.succeeds("load", &[]);
        trial.assert_equal();
    }
    assert!(
        trial
            .ferry
            .events(&[])
            .iter()
            .any(|event| event["type"] == "DELETE")
    );
    let keyless = trial.ferry.with(|ferry| {
        ferry
            .environment
            .retain(|(name, _)| name == "AWS_ENDPOINT_URL")
    });
    trial.refuses(&keyless, "load", "no credentials");
}
