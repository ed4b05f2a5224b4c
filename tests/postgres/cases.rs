//! Replicates each folder of `tests/cases`, and compares the two databases.
//!
//! `setup.sql` runs before the replication starts, and `work.sql` after. By default each case runs
//! on one of the two usual versions, as a batch and in one other mode. If `TEST_CASES=name,name`
//! picks it, or `TEST_MODES=all`, it runs in every mode. Lines of `setup.sql` can ask for more:
//!
//! - `-- needs 16`: a source of at least that version.
//! - `-- before 17`: no server of that version or later.
//! - `-- on usual` or `-- on newest`: the server that has the case's extensions.
//! - `-- modes batch,live`: these modes by default.
//! - `-- unrestorable`: its `pg_dump` cannot be restored, so across versions only `verify` judges
//!   its schema.

use std::fs;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use txferry_test_support::{Cluster, Trial, Version};

const IDENTITIES: &str = "select oid::regclass::text, relreplident from pg_class
    where oid > 16383 and relkind = 'r' and relpersistence = 'p' order by 1";
const BYSTANDER: &str = "\ncreate table bystander as select 1 as id;";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// The work is done while txferry is stopped, so that one batch holds all of it.
    Batch,
    /// The same, with `--no-nullify`.
    Plain,
    /// txferry follows while the work is done.
    Live,
    /// As `Live`, with transactions sent while they are in progress.
    Streamed,
    /// Through `dump` and `load`, each load made twice.
    Dump,
    /// The same, with `--compact`.
    Compact,
}

/// The servers that a case runs on, or `None` if `TEST_PG` asks for versions that the case is not
/// for.
fn servers(setup: &str, turn: usize) -> Option<[Cluster; 2]> {
    let word = |prefix: &str| {
        setup.lines().find_map(|line| {
            line.strip_prefix(prefix)?
                .split([' ', '.', ':', ','])
                .next()
        })
    };
    let number = |prefix: &str| word(prefix).map(|word| word.parse::<u32>().unwrap());
    let (needs, before) = (number("-- needs "), number("-- before "));
    let is_chosen = std::env::var_os("TEST_PG").is_some();
    let versions = match word("-- on ") {
        Some("usual") => [Version::Usual; 2],
        Some("newest") => [Version::Newest; 2],
        _ if needs > Some(15) && !is_chosen => [Version::Newest; 2],
        _ if before.is_some() && !is_chosen => [Version::Usual; 2],
        _ => Version::ends_of_turn(turn),
    };
    let [source, target] = versions.map(Cluster::lease);
    let fits = needs.is_none_or(|needs| source.version() >= needs)
        && before.is_none_or(|before| target.version() < before);
    fits.then_some([source, target])
}

fn replicate(case: &Path, mode: Mode, place: usize) {
    let setup = fs::read_to_string(case.join("setup.sql")).unwrap() + BYSTANDER;
    let modes = setup
        .lines()
        .find_map(|line| line.strip_prefix("-- modes "));
    let is_listed = |modes: &str| {
        modes
            .split(',')
            .any(|listed| listed.eq_ignore_ascii_case(&format!("{mode:?}")))
    };
    let has_its_turn = mode == Mode::Batch || mode as usize == 1 + place / 2 % 5;
    let runs_all = std::env::var_os("TEST_CASES").is_some()
        || std::env::var("TEST_MODES").as_deref() == Ok("all");
    if !runs_all && !modes.map_or(has_its_turn, is_listed) {
        return;
    }
    let Some([source, target]) = servers(&setup, place + mode as usize) else {
        return;
    };
    let mut trial = Trial::between(source, target, &setup);
    trial.source.is_restorable = !setup.contains("-- unrestorable");
    match mode {
        Mode::Plain => trial.ferry.flags.push("--no-nullify".into()),
        Mode::Compact => trial.ferry.flags.push("--compact".into()),
        _ => {}
    }
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    if mode == Mode::Streamed {
        trial.stream_early();
        if source.version >= 16 {
            source.sql("alter database trial set debug_logical_replication_streaming = immediate");
        }
    }
    let carry = || {
        for verb in if matches!(mode, Mode::Dump | Mode::Compact) {
            &["dump", "load", "load"][..]
        } else {
            &["run"]
        } {
            ferry.succeeds(verb, &[]);
        }
        trial.assert_equal();
    };

    carry();
    let stamp = || target.sql("select xmin, tableoid from bystander");
    let first_stamp = stamp();
    let runner = matches!(mode, Mode::Live | Mode::Streamed).then(|| ferry.follow());
    source.file(&case.join("work.sql"));
    if let Some(mut runner) = runner {
        trial.settle(&mut runner);
    }
    carry();
    if mode == Mode::Batch {
        ferry.succeeds("verify", &[]);
    }

    ferry.succeeds("drop", &["--yes"]);
    assert_eq!(
        source.installed() + &target.installed(),
        "",
        "drop left something behind"
    );
    assert_eq!(stamp(), first_stamp, "an untouched table was copied again");
    assert_eq!(source.sql(IDENTITIES), target.sql(IDENTITIES));
    if mode == Mode::Batch {
        trial.assert_equal();
        let control = trial.source_cluster.create("control", "");
        control.sql(&setup);
        control.file(&case.join("work.sql"));
        assert_eq!(
            source.sql(IDENTITIES),
            control.sql(IDENTITIES),
            "drop left a replica identity changed"
        );
    }
}

fn replicate_all(group: &str, mode: Mode) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/cases")
        .join(group);
    let mut cases: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    cases.sort();
    assert!(!cases.is_empty());
    let chosen = std::env::var("TEST_CASES").ok();
    let mut failed = Vec::new();
    for (place, case) in cases.iter().enumerate() {
        let name = case.file_name().unwrap().to_str().unwrap();
        if chosen
            .as_ref()
            .is_none_or(|chosen| chosen.split(',').any(|chosen| chosen == name))
            && catch_unwind(|| replicate(case, mode, place)).is_err()
        {
            eprintln!("that was {name}\n");
            failed.push(name);
        }
    }
    assert!(
        failed.is_empty(),
        "in mode {mode:?} these cases failed: {}",
        failed.join(",")
    );
}

macro_rules! in_every_mode {
    ($group:ident) => {
        in_every_mode!($group: batch Batch, plain Plain, live Live, streamed Streamed, dump Dump, compact Compact);
    };
    ($group:ident: $($test:ident $mode:ident),*) => {
        mod $group {
            $(#[test]
            fn $test() {
                super::replicate_all(stringify!($group), super::Mode::$mode);
            })*
        }
    };
}

in_every_mode!(rows);
in_every_mode!(schema);
in_every_mode!(extensions);
