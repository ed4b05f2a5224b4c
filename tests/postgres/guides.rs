//! The manual says what is so: each guide's commands are run as they stand, and each error that it
//! lists exists.

use std::fs;
use std::path::Path;
use std::process::Command;

use txferry_test_support::{Cluster, Database, Pooler, Trial, Version, assert_equal, run};

const SHOP: &str = "
    create table orders (id serial primary key, note text);
    create table sessions (token text);
    insert into orders (note) select md5(g::text) from generate_series(1, 100) g;
    insert into sessions values ('a')";

const MOVE: &str = include_str!("../../docs/guides/move.md");

/// Runs the text's `sh` blocks in one shell, which stops at the first failure.
fn run_commands(trial: &Trial, text: &str) {
    let blocks: String = text
        .split("```sh\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next())
        .collect();
    let commands = blocks
        .replace("postgres://old/shop", &trial.source.url)
        .replace("postgres://new/shop", &trial.target.url)
        .replace(
            "postgres://old/postgres",
            &trial.source_cluster.url("postgres"),
        )
        .replace(
            "postgres://new/postgres",
            &trial.target_cluster.url("postgres"),
        );
    let script = format!("trap 'kill $(jobs -p) 2>/dev/null || :' EXIT\n{commands}");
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
        .env("HOME", trial.ferry.folder())
        .current_dir(trial.ferry.folder());
    run(&mut shell, "").succeeded();
}

fn follow(guide: &str) {
    let trial = Trial::new(SHOP);
    run_commands(&trial, guide);
    trial.assert_equal();
    assert_eq!(trial.source.installed(), "");
    assert_eq!(trial.target.installed(), "");
}

/// The sections of the guide to moving whose headings start so, in this order.
fn sections(headings: &[&str]) -> String {
    let section = |heading: &&str| MOVE.split("\n## ").find(|text| text.starts_with(heading));
    headings
        .iter()
        .map(|heading| section(heading).unwrap())
        .collect()
}

/// Checks that the application's server has nothing of txferry's, and the other only its block.
#[track_caller]
fn assert_moved(from: &Database, to: &Database) {
    assert_equal(from, to);
    assert_eq!(to.installed(), "");
    let left = from.installed();
    assert!(
        left.lines().all(|name| name.starts_with("txferry_cutover")),
        "{left}"
    );
    assert!(from.try_sql("delete from orders").is_err());
    to.sql("delete from orders");
}

#[test]
fn move_a_database_and_go_back() {
    let trial = Trial::new(SHOP);
    run_commands(
        &trial,
        &sections(&["1.", "2.", "3.", "4.", "Going back", "5."]),
    );
    assert_moved(&trial.target, &trial.source);
}

#[test]
fn undo_a_cutover_and_move_behind_a_pooler() {
    let trial = Trial::new(SHOP);
    let pooler = Pooler::start(&trial.source_cluster, "transaction");
    let new = Pooler::databases_of(&trial.target_cluster);
    fs::write(trial.ferry.folder().join("new.ini"), new).unwrap();
    let commands = sections(&["1.", "2.", "Without a way back", "Behind a pooler", "5."])
        .replace(
            "postgres://admin@pooler:6432/pgbouncer",
            &pooler.console().url,
        )
        .replace(
            "/etc/pgbouncer/databases.ini",
            pooler.databases_file().to_str().unwrap(),
        );
    run_commands(&trial, &commands);
    assert_moved(&trial.source, &trial.target);
    let port = pooler.front_of(&trial.source).try_sql_plainly("show port");
    assert_eq!(port, Ok(trial.target_cluster.port().to_string()));
}

#[test]
fn move_a_whole_server() {
    let [old, new] =
        [Version::Usual, Version::Newest].map(|version| Cluster::private(version, &[]));
    let setup = format!("{SHOP}; create role app login; alter table orders owner to app");
    let trial = Trial::between(old, new, &setup);
    trial.target_cluster.admin().sql("drop database trial");
    run_commands(&trial, &sections(&["A whole server"]));
    assert_equal(&trial.source, &trial.target);
    assert!(trial.source.try_sql("delete from orders").is_err());
    trial.target.as_role("app").sql("delete from orders");
}

#[test]
fn keep_a_replica() {
    follow(include_str!("../../docs/guides/replica.md"));
}

#[test]
fn ship_dumps() {
    follow(include_str!("../../docs/guides/dumps.md"));
}

/// Joins each line that ends in `\` to the next, as the compiler does inside a string literal.
fn join_continued_lines(rust: &str) -> String {
    rust.split("\\\n").map(str::trim_start).collect()
}

/// Appends the text of every file under `folder` to `texts`, but for folders of tests.
fn read_sources(folder: &Path, texts: &mut Vec<String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            if !path.ends_with("tests") {
                read_sources(&path, texts);
            }
            continue;
        }
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        if path.extension().is_some_and(|extension| extension == "rs") {
            texts.push(join_continued_lines(&text));
        } else {
            texts.push(text);
        }
    }
}

#[test]
fn every_listed_error_is_in_the_source() {
    let phrases: Vec<&str> = include_str!("../../docs/errors.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split("` |").next())
        .flat_map(|cell| cell.split("`, `"))
        .collect();
    assert!(phrases.len() > 40);

    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut sources = Vec::new();
    read_sources(&root.join("src"), &mut sources);
    read_sources(&root.join("crates"), &mut sources);
    let missing: Vec<&str> = phrases
        .into_iter()
        .filter(|phrase| !sources.iter().any(|text| text.contains(phrase)))
        .collect();
    assert!(missing.is_empty(), "no message says {missing:?}");
}

/// Such a name is that of a file or folder of tests, and the start of a test's name there.
#[test]
fn every_test_that_the_guarantees_name_exists() {
    let code = include_str!("../../docs/guarantees.md").split('`').skip(1);
    let names = Vec::from_iter(code.step_by(2).filter_map(|name| name.rsplit_once("::")));
    assert!(names.len() > 40);
    for (module, test) in names.into_iter().filter(|(_, test)| !test.is_empty()) {
        let path = match module.strip_prefix("hive::") {
            Some(module) => format!("{}/tests/hive/{module}", env!("CARGO_MANIFEST_DIR")),
            None => format!("{}/tests/postgres/{module}", env!("CARGO_MANIFEST_DIR")),
        };
        let mut sources = Vec::from_iter(fs::read_to_string(format!("{path}.rs")));
        if sources.is_empty() {
            read_sources(Path::new(&path), &mut sources);
        }
        let exists = sources
            .iter()
            .any(|text| text.contains(&format!("fn {test}")));
        assert!(exists, "there is no test {module}::{test}");
    }
}
