//! Replicates each folder of `tests/cases`, and compares the two databases.
//!
//! `setup.sql` runs before the replication starts, and `work.sql` after. By default each case runs
//! on one of the two usual versions, in one mode. If `TEST_CASES=name,name`
//! picks it, or `TEST_MODES=all`, it runs in every mode. Lines of `setup.sql` can ask for more:
//!
//! - `-- needs 16`: a source of at least that version.
//! - `-- needs ICU`: servers that are built with ICU.
//! - `-- before 17`: no server of that version or later.
//! - `-- on usual` or `-- on newest`: the server that has the case's extensions.
//! - `-- modes batch,live`: these modes by default.
//! - `-- never skipped`: not in that mode, for the reason that follows.
//! - `-- unrestorable`: its `pg_dump` cannot be restored, so across versions only `verify` judges
//!   its schema.

use std::fs;
use std::mem::swap;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use txferry_test_support::{Cluster, Ferry, Trial, Version};

const IDENTITIES: &str = "
    select oid::regclass::text, relreplident from pg_class
    where oid > 16383 and relkind = 'r' and relpersistence = 'p' order by 1";
/// `initdb` imports this collation from ICU. The collation `unicode` exists even without ICU.
const HAS_ICU: &str = "select exists (select from pg_collation where collname = 'und-x-icu')";

/// A target that has missed the source's refreshes can only refresh a view as its tables are now.
const REFRESH_VIEWS: &str = "
    select format('refresh materialized view %s', oid::regclass) from pg_class
    where relkind = 'm' and relispopulated order by oid \\gexec\n";

/// A table that no case touches, and that therefore must be copied only once.
const BYSTANDER: &str = "\ncreate table bystander as select 1 as id;";

/// How a case's work reaches the target.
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
    /// The slot is lost before the work, and `--reconcile` mends the target.
    Reconciled,
    /// The schema `public` is skipped during the work, and `resync` brings it back.
    Skipped,
    /// The work is done on the new server after `cutover --reverse`, and takes the way back. No case
    /// gets this mode by its place.
    Reversed,
}

/// One folder of `tests/cases`.
struct Case {
    folder: PathBuf,
    /// The text of `setup.sql`.
    setup: String,
    /// Its place in its group, by which the cases take turns at versions and modes.
    place: usize,
}

impl Case {
    fn read(folder: PathBuf, place: usize) -> Self {
        let setup = fs::read_to_string(folder.join("setup.sql")).unwrap() + BYSTANDER;
        Self {
            folder,
            setup,
            place,
        }
    }

    fn name(&self) -> &str {
        self.folder.file_name().unwrap().to_str().unwrap()
    }

    fn work(&self) -> PathBuf {
        self.folder.join("work.sql")
    }

    /// The word that follows `prefix`, on each line of the setup that starts with it.
    fn directives(&self, prefix: &str) -> impl Iterator<Item = &str> {
        self.setup.lines().filter_map(move |line| {
            line.strip_prefix(prefix)?
                .split([' ', '.', ':', ','])
                .next()
        })
    }

    /// The version that a directive such as `-- needs 16` names.
    fn version_after(&self, prefix: &str) -> Option<u32> {
        let word = self.directives(prefix).find(|word| *word != "ICU")?;
        Some(word.parse().unwrap())
    }

    fn runs_in(&self, mode: Mode) -> bool {
        let name = format!("{mode:?}");
        if self
            .directives("-- never ")
            .any(|word| word.eq_ignore_ascii_case(&name))
        {
            return false;
        }
        if let Ok(chosen) = std::env::var("TEST_CASES") {
            return chosen.split(',').any(|name| name == self.name());
        }
        if std::env::var("TEST_MODES").as_deref() == Ok("all") {
            return true;
        }
        match self
            .setup
            .lines()
            .find_map(|line| line.strip_prefix("-- modes "))
        {
            Some(modes) => modes
                .split(',')
                .any(|listed| listed.eq_ignore_ascii_case(&name)),
            // The place also chooses the version, so each mode gets two cases in a row.
            None => mode as usize == self.place / 2 % 8,
        }
    }

    /// The source's and the target's server, or `None` if `TEST_PG` asks for servers that the case
    /// is not for.
    fn servers(&self, mode: Mode) -> Option<[Cluster; 2]> {
        let needs = self.version_after("-- needs ");
        let before = self.version_after("-- before ");
        let is_chosen = std::env::var_os("TEST_PG").is_some();
        let versions = match self.directives("-- on ").next() {
            Some("usual") => [Version::Usual; 2],
            Some("newest") => [Version::Newest; 2],
            _ if needs > Some(15) && !is_chosen => [Version::Newest; 2],
            _ if before.is_some() && !is_chosen => [Version::Usual; 2],
            _ => Version::ends_of_turn(self.place + mode as usize),
        };
        let [source, target] = versions.map(Cluster::lease);

        // The two default servers have ICU, so a default run never skips such a case.
        if is_chosen && self.directives("-- needs ").any(|word| word == "ICU") {
            let has_icu = source.admin().holds(HAS_ICU) && target.admin().holds(HAS_ICU);
            if !has_icu {
                return None;
            }
        }
        let fits = needs.is_none_or(|needs| source.version() >= needs)
            && before.is_none_or(|before| target.version() < before);
        fits.then_some([source, target])
    }
}

fn configure(trial: &mut Trial, mode: Mode) {
    match mode {
        Mode::Plain => trial.ferry.flags.push("--no-nullify".into()),
        Mode::Compact => trial.ferry.flags.push("--compact".into()),
        Mode::Streamed => {
            trial.stream_early();
            if trial.source.version >= 16 {
                trial.source.sql(
                    "alter database trial set debug_logical_replication_streaming = immediate",
                );
            }
        }
        Mode::Reversed => reverse(trial),
        Mode::Batch | Mode::Live | Mode::Dump | Mode::Reconciled | Mode::Skipped => {}
    }
}

/// Leaves a trial of the way back.
fn reverse(trial: &mut Trial) {
    trial.ferry.catch_up();
    trial.ferry.succeeds("cutover", &["--yes", "--reverse"]);
    trial.target.is_restorable = trial.source.is_restorable;
    swap(&mut trial.source, &mut trial.target);
    swap(&mut trial.source_cluster, &mut trial.target_cluster);
    swap(&mut trial.ferry.from, &mut trial.ferry.to);
}

/// Brings the target up to date in the mode's way, and checks that it equals the source.
fn carry(trial: &Trial, mode: Mode) {
    let verbs: &[&str] = match mode {
        Mode::Dump | Mode::Compact => &["dump", "load", "load"],
        _ => &["run"],
    };
    for verb in verbs {
        trial.ferry.succeeds(verb, &[]);
    }
    trial.assert_equal();
}

/// Does the case's work on the source, with what the mode does around it.
fn work(trial: &Trial, case: &Case, mode: Mode) {
    let Trial { source, ferry, .. } = trial;
    match mode {
        Mode::Live | Mode::Streamed => {
            let mut runner = ferry.follow();
            source.file(&case.work());
            trial.settle(&mut runner);
        }
        Mode::Reconciled => {
            trial.lose_slot();
            source.file(&case.work());
            source.sql(REFRESH_VIEWS);
            ferry.succeeds("run", &["--reconcile"]);
        }
        Mode::Skipped => {
            ferry.succeeds("skip", &["public", "--yes"]);
            source.file(&case.work());
            source.sql(REFRESH_VIEWS);
            ferry.catch_up();
            ferry.succeeds("resync", &["public"]);
        }
        Mode::Batch | Mode::Plain | Mode::Dump | Mode::Compact | Mode::Reversed => {
            source.file(&case.work())
        }
    }
}

fn replicate(case: &Case, mode: Mode) {
    let Some([source, target]) = case.servers(mode) else {
        return;
    };
    let mut trial = Trial::between(source, target, &case.setup);
    trial.source.is_restorable = !case.setup.contains("-- unrestorable");
    configure(&mut trial, mode);
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;

    carry(&trial, mode);
    let stamp = || target.sql("select xmin, tableoid from bystander");
    let first_stamp = stamp();
    work(&trial, case, mode);
    carry(&trial, mode);
    if mode == Mode::Batch {
        ferry.succeeds("verify", &[]);
    }
    if mode == Mode::Reversed {
        ferry.succeeds("cutover", &["--yes"]);
        trial.assert_equal();
    }

    ferry.succeeds("drop", &["--yes"]);
    if mode == Mode::Reversed {
        ferry.succeeds("cutover", &["--undo"]);
    }
    assert_eq!(source.installed(), "", "drop left something on the source");
    assert_eq!(target.installed(), "", "drop left something on the target");
    assert_eq!(stamp(), first_stamp, "an untouched table was copied again");
    assert_eq!(source.sql(IDENTITIES), target.sql(IDENTITIES));
    if mode == Mode::Batch {
        trial.assert_equal();
        // The same history, in a database that txferry has never touched.
        let control = trial.source_cluster.create("control", "");
        control.sql(&case.setup);
        control.file(&case.work());
        assert_eq!(
            source.sql(IDENTITIES),
            control.sql(IDENTITIES),
            "drop left a replica identity changed"
        );
        // What txferry can carry, `doctor` must not refuse.
        let empty = trial.target_cluster.create("empty", "");
        Ferry::new(&control.url, &empty.url).succeeds("doctor", &[]);
    }
}

/// Runs the group's cases that are due in this mode, and goes on past those that fail.
fn replicate_all(group: &str, mode: Mode) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/cases")
        .join(group);
    let mut folders: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    folders.sort();
    assert!(!folders.is_empty());

    let mut failed = Vec::new();
    for (place, folder) in folders.into_iter().enumerate() {
        let case = Case::read(folder, place);
        if !case.runs_in(mode) {
            continue;
        }
        if catch_unwind(|| replicate(&case, mode)).is_err() {
            eprintln!("that was {}\n", case.name());
            failed.push(case.name().to_owned());
        }
    }
    assert!(
        failed.is_empty(),
        "in mode {mode:?} these cases failed: {}",
        failed.join(",")
    );
}

/// Makes a module for a group of cases, with one test for each mode.
macro_rules! in_every_mode {
    ($group:ident) => {
        in_every_mode!($group:
            batch Batch, plain Plain, live Live, streamed Streamed, dump Dump, compact Compact,
            reconciled Reconciled, skipped Skipped, reversed Reversed);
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
