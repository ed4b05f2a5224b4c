//! `--reconcile`, failing over and back, and policies that grow.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use txferry_test_support::run;

use crate::kit::{FIRST, HIVE4, SECOND};
use crate::trial::{Database, EXPIRE, LEDGER, Trial, take_turn};

const OUTSIDE: &str = "CREATE EXTERNAL TABLE outside (id INT) LOCATION '${dir}/outside'; INSERT INTO outside VALUES (2)";

/// The files at any depth in a folder, each with its inode.
fn files_in(folder: &Path) -> BTreeSet<(PathBuf, u64)> {
    let mut files = BTreeSet::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            files.extend(files_in(&entry.path()));
        } else if !entry.file_name().to_string_lossy().ends_with(".crc") {
            files.insert((entry.path(), entry.metadata().unwrap().ino()));
        }
    }
    files
}

#[test]
fn the_guide_fails_over_and_back() {
    let _turn = take_turn();
    let trial = Trial::new(&format!(
        "{LEDGER}; {OUTSIDE}; CREATE TABLE retired (id INT)"
    ));
    let (primary, standby) = (&trial.source, &trial.target);
    let follow = |section: &str| {
        let blocks = section.split("```sh\n").skip(1);
        let script = String::from_iter(blocks.filter_map(|rest| rest.split("```").next()))
            .replace("txferry ", concat!(env!("CARGO_BIN_EXE_txferry"), " "))
            .replace("thrift://primary:9083", &primary.warehouse.url)
            .replace("thrift://standby:9083", &standby.warehouse.url)
            .replace("sales", &primary.name);
        let mut shell = Command::new("bash");
        shell
            .args(["-euc", &script])
            .env("HOME", trial.ferry.folder());
        run(shell.env_remove("XDG_STATE_HOME"), "").succeeded()
    };
    let guide = include_str!("../../docs/guides/hive-failover.md");
    let [_, keep, fail_over, reverse, fail_back] = Vec::from_iter(guide.split("\n## "))[..] else {
        panic!("the guide has other sections");
    };
    follow(keep);
    let kept = files_in(&primary.folder_of("outside"));

    // The primary uses write id 2 for a write that is lost, and 3 for one that aborts.
    primary.sql("INSERT INTO ledger VALUES (-1); START TRANSACTION; INSERT INTO ledger VALUES (-2); ROLLBACK");
    let back = Trial::of(standby, primary.warehouse, "*");
    back.ferry
        .call("run", &["--reconcile"])
        .exits_with(1)
        .names("is a replica of the target");
    follow(fail_over).names("as of");
    standby.sql("INSERT INTO ledger VALUES (1); INSERT INTO ledger VALUES (2); DROP TABLE retired; INSERT INTO outside VALUES (3)");
    primary.sql("CREATE TABLE only_copy (id INT)");
    follow(reverse)
        .names("only_copy is only on the target")
        .names("retired: dropped");
    primary.sql("DROP TABLE only_copy");
    assert_eq!(primary.rows("ledger"), ["0", "1", "2"]);

    standby.sql("DELETE FROM ledger WHERE id = 0");
    follow(fail_back);
    trial.assert_settled();
    assert_eq!(primary.rows("ledger"), ["1", "2"]);
    assert!(kept.is_subset(&files_in(&primary.folder_of("outside"))));
}

#[test]
#[ignore = "long"]
fn a_reconcile_answers_an_expired_log_while_the_replica_is_read() {
    let _turn = take_turn();
    let trial = Trial::to_disk(&format!(
        "{LEDGER}; {OUTSIDE}; CREATE TABLE gone (id INT); CREATE TABLE reshaped (id INT);
         CREATE TABLE daily (id INT) PARTITIONED BY (k INT) ${{acid}};
         INSERT INTO daily PARTITION (k) VALUES (1, 1), (2, 2);
         CREATE MATERIALIZED VIEW a_view DISABLE REWRITE AS SELECT id FROM ledger"
    ));
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let (mut committed_unseen, _) = source.begin("INSERT INTO ledger VALUES (1)");
    let (mut still_open, txn) = source.begin("INSERT INTO ledger VALUES (2)");
    ferry.catch_up();
    let kept = &files_in(&target.folder_of("outside")) | &files_in(&target.folder_of("ledger"));
    committed_unseen.sql("COMMIT");
    source.sql(&format!(
        "DROP TABLE gone; DROP TABLE reshaped; CREATE TABLE reshaped (id INT) PARTITIONED BY (k INT);
         ALTER TABLE reshaped ADD PARTITION (k = 1); ALTER TABLE daily DROP PARTITION (k = 1); INSERT INTO daily PARTITION (k = 3) VALUES (3); {EXPIRE}"
    ));
    ferry.call("run", &[]).exits_with(1).names("--reconcile");

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!(target.rows("ledger")[0], "0");
                assert_eq!(target.rows("outside"), ["2"]);
            }
        });
        let outcome = ferry.call("run", &["--reconcile"]);
        is_done.store(true, Ordering::Relaxed);
        outcome
            .succeeded()
            .names("partitions dropped: 1")
            .names("gone: dropped");
    });
    trial.target_txn(txn);
    assert_eq!(target.rows("ledger"), ["0", "1"]);
    still_open.sql("COMMIT");
    ferry.catch_up();
    trial.assert_settled();
    assert!(kept.is_subset(&files_in(&target.folder())));
}

#[test]
#[ignore = "long"]
fn a_former_primary_keeps_its_folders_and_follows_although_it_is_ahead() {
    let _turn = take_turn();
    let forward = Trial::new(&format!(
        "{LEDGER}; CREATE EXTERNAL TABLE spread (id INT) PARTITIONED BY (k INT) LOCATION '${{dir}}/spread';
         ALTER TABLE spread ADD PARTITION (k = 1) LOCATION '${{dir}}/far';
         INSERT INTO spread PARTITION (k = 1) VALUES (1); INSERT INTO spread PARTITION (k = 2) VALUES (2);
         ALTER TABLE spread PARTITION (k = 2) RENAME TO PARTITION (k = 3);
         CREATE EXTERNAL TABLE twin_a (id INT) LOCATION '${{dir}}/twins'; INSERT INTO twin_a VALUES (1);
         CREATE EXTERNAL TABLE twin_b (id INT) LOCATION '${{dir}}/twins'"
    ))
    .started();
    let (primary, standby) = (&forward.source, &forward.target);
    let outside = primary.folder_of("spread").parent().unwrap().to_owned();
    let kept = files_in(&outside);
    primary.sql("INSERT INTO ledger VALUES (-1); INSERT INTO ledger VALUES (-2); INSERT INTO ledger VALUES (-3)");
    forward.ferry.succeeds("drop", &["--yes"]);
    standby.sql("INSERT INTO ledger VALUES (1); INSERT INTO twin_b VALUES (2)");
    let back = Trial::of(standby, primary.warehouse, "*");
    back.ferry.succeeds("run", &["--reconcile"]);
    back.assert_settled();

    let (mut session, _) = standby.begin("INSERT INTO ledger VALUES (2)");
    standby.sql("INSERT INTO spread PARTITION (k = 2) VALUES (4); INSERT INTO spread PARTITION (k = 1) VALUES (5)");
    back.ferry.catch_up();
    assert_eq!(primary.rows("ledger"), ["0", "1"]);
    session.sql("COMMIT");
    standby.sql("INSERT INTO ledger VALUES (3); INSERT INTO ledger VALUES (4)");
    back.ferry.catch_up();
    back.assert_settled();
    back.ferry.succeeds("verify", &[]);

    standby.sql("DROP TABLE spread");
    back.ferry.catch_up();
    assert!(kept.is_subset(&files_in(&outside)));
}

#[test]
#[ignore = "long"]
fn a_pattern_widens_a_policy_and_takes_in_later_databases() {
    let _turn = take_turn();
    let source = Database::create(&FIRST, "");
    source.sql(&format!("{LEDGER}; CREATE TABLE other (id INT) ${{acid}}"));
    let mut trials = [&*SECOND, &*HIVE4].map(|to| Trial::of(&source, to, "ledger"));
    let (mut session, _) =
        source.begin("INSERT INTO ledger VALUES (1); INSERT INTO other VALUES (1)");
    let carry = |trials: &[Trial; 2]| {
        trials[0].dump_and_load();
        trials[1].ferry.catch_up();
    };
    carry(&trials);
    for trial in &mut trials {
        trial.ferry.flags[1] = format!("{}*.*", source.name);
    }
    carry(&trials);
    session.sql("COMMIT");
    let later = Database {
        name: format!("{}_later", source.name),
        ..source.clone()
    };
    FIRST.sql(&format!("CREATE DATABASE {}", later.name));
    later.sql(LEDGER);
    let (mut aborted, _) = later.begin("INSERT INTO ledger VALUES (-1)");
    carry(&trials);
    aborted.sql("ROLLBACK");
    carry(&trials);
    for trial in &trials {
        trial.assert_settled();
        Trial::of(&later, trial.target.warehouse, "*").assert_equal();
        trial.ferry.succeeds("verify", &[]);
    }
    let narrower = trials[1]
        .ferry
        .with(|it| it.flags[1].clone_from(&trials[1].policy));
    narrower
        .call("run", &[])
        .exits_with(1)
        .names("was started for");
}

#[test]
#[ignore = "long"]
fn external_data_moves_to_its_mapped_folder_and_stays_there_when_dropped() {
    let _turn = take_turn();
    let trial = Trial::to_disk(
        "CREATE EXTERNAL TABLE early (id INT) PARTITIONED BY (k INT) LOCATION '${dir}/lake/early';
         INSERT INTO early PARTITION (k = 1) VALUES (1)",
    )
    .started();
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let before = target.folder_of("early");
    let pond = ferry.folder().join("pond");
    let map = |new: &Path| format!("/outside/{}/lake=file://{}", source.name, new.display());
    ferry
        .call("run", &["--map-location", &map(&before)])
        .exits_with(1)
        .names("is not empty");
    ferry.succeeds("run", &["--map-location", &map(&pond)]);
    assert_eq!(target.folder_of("early"), pond.join("early"));
    assert!(!before.exists());

    source.sql(
        "CREATE EXTERNAL TABLE late (id INT) LOCATION '${dir}/lake/early/k=1';
         ALTER TABLE early ADD PARTITION (k = 2) LOCATION '${dir}/lake/far';
         INSERT INTO early PARTITION (k = 2) VALUES (2)",
    );
    ferry.catch_up();
    trial.assert_settled();
    ferry.succeeds("verify", &[]);
    assert!(pond.join("far/000000_0").exists());
    source.sql("DROP TABLE early");
    ferry.catch_up();
    assert_eq!(target.rows("late"), ["1"]);
}
