//! The manual says what is so: each guide's commands are run as they stand, and each error that it
//! lists exists.

use std::path::Path;
use std::process::Command;

use txferry_test_support::{Trial, run};

const SHOP: &str = "create table orders (id serial primary key, note text); create table sessions (token text);
    insert into orders (note) select md5(g::text) from generate_series(1, 100) g; insert into sessions values ('a')";

/// Runs the guide's `sh` blocks in one shell, which stops at the first failure.
fn follow(guide: &str) {
    let trial = Trial::new(SHOP);
    let blocks = guide
        .split("```sh\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let script = blocks
        .collect::<String>()
        .replace("postgres://old/shop", &trial.source.url);
    let script = format!(
        "trap 'kill $(jobs -p) 2>/dev/null || :' EXIT\n{}",
        script.replace("postgres://new/shop", &trial.target.url)
    );
    let ours = Path::new(env!("CARGO_BIN_EXE_txferry")).parent().unwrap();
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        ours.display(),
        trial.source_cluster.bin().display()
    );
    let mut shell = Command::new("bash");
    shell
        .args(["-euxc", &script])
        .env_clear()
        .env("PATH", path)
        .env("HOME", trial.ferry.folder());
    run(shell.current_dir(trial.ferry.folder()), "").succeeded();
    trial.assert_equal();
    assert_eq!(
        (trial.source.installed(), trial.target.installed()),
        Default::default()
    );
}

#[test]
fn move_a_database() {
    follow(include_str!("../../docs/guides/move.md"));
}

#[test]
fn keep_a_replica() {
    follow(include_str!("../../docs/guides/replica.md"));
}

#[test]
fn ship_dumps() {
    follow(include_str!("../../docs/guides/dumps.md"));
}

#[test]
fn every_listed_error_is_in_the_source() {
    let rows = include_str!("../../docs/errors.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split("` |").next());
    let phrases: Vec<&str> = rows.flat_map(|cell| cell.split("`, `")).collect();
    assert!(phrases.len() > 40);
    for phrase in phrases {
        let mut search = Command::new("grep");
        search.current_dir(env!("CARGO_MANIFEST_DIR")).args([
            "-rqF",
            "--exclude-dir=tests",
            phrase,
            "src",
            "crates",
        ]);
        assert_eq!(
            run(&mut search, "").code,
            Some(0),
            "no message says {phrase:?}"
        );
    }
}
