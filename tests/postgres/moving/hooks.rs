//! The commands round a cutover's block, `--dry-run`, and a real PgBouncer.

use std::fs;

use txferry_test_support::{Background, Pooler, Trial, run};

use super::{ORDERS, takes_writes};

#[test]
fn each_runs_in_its_turn_and_one_that_is_owed_after_a_kill_is_made_up_for() {
    let trial = Trial::started(ORDERS);
    let journal = trial.ferry.folder().join("journal");
    let note =
        |word: &str, then: &str| format!("printf '{word} ' >> {}; {then}", journal.display());
    let cut_over = |before: &str, success: &str, timeout: &str| {
        let _ = fs::remove_file(&journal);
        let hooks = [
            note("before", before),
            note("success", success),
            note("failure", ""),
        ];
        let outcome = trial.ferry.call(
            "cutover",
            &[
                "--yes",
                "--timeout",
                timeout,
                "--before-block",
                &hooks[0],
                "--on-success",
                &hooks[1],
                "--on-failure",
                &hooks[2],
            ],
        );
        assert!(!outcome.text().contains("printf"), "{}", outcome.text());
        (outcome, fs::read_to_string(&journal).unwrap_or_default())
    };
    const KILL: &str = "kill -9 $PPID";

    let (outcome, ran) = cut_over("exit 3", "", "2m");
    outcome.names("--before-block failed").exits_with(1);
    assert_eq!(ran, "before failure ");
    assert_eq!(cut_over(KILL, "", "2m").1, "before ");
    assert!(takes_writes(&trial.source));

    assert_eq!(cut_over("", KILL, "2m").1, "failure before success ");
    assert!(!takes_writes(&trial.source));
    let (outcome, ran) = cut_over("", "sleep 600", "2s");
    outcome
        .names("the cutover is done")
        .names("timeout")
        .exits_with(1);
    assert_eq!(ran, "success ");
    for expected in ["success ", ""] {
        let (outcome, ran) = cut_over("", "", "2m");
        outcome.succeeded();
        assert_eq!(ran, expected);
    }
}

#[test]
fn a_dry_run_changes_nothing_and_counts_what_the_block_would_copy() {
    let trial = Trial::started(&format!(
        "{ORDERS} create unlogged table cache as select 1 as n"
    ));
    let ends =
        || [&trial.source, &trial.target].map(|end| (end.installed(), end.sql("table cache")));
    let before = ends();
    let ran = trial.ferry.folder().join("ran");
    let hook = format!("touch {}", ran.display());
    trial
        .ferry
        .succeeds(
            "cutover",
            &["--dry-run", "--reverse", "--before-block", &hook],
        )
        .names("a trigger on 2 tables")
        .names("1 sequence and 1 unlogged table")
        .names("way back")
        .names("blocked for about");
    assert_eq!(ends(), before);
    assert!(!ran.exists());
}

#[test]
fn behind_pgbouncer_no_transaction_fails() {
    let trial = Trial::new("");
    run(
        &mut trial.source.program("pgbench", &["-i", "-q", "-I", "dtgp"]),
        "",
    )
    .succeeded();
    let pooler = Pooler::start(&trial.source_cluster, "transaction");
    trial.ferry.catch_up();
    let mut runner = trial.ferry.follow();
    let front = pooler.front_of(&trial.source);
    let mut load =
        Background::start(&mut front.program("pgbench", &["-n", "-c4", "-R100", "-T600"]));
    trial.arrives(&mut runner, "select count(*) > 20 from pgbench_history");

    let next = trial.ferry.folder().join("next.ini");
    fs::write(&next, Pooler::databases_of(&trial.target_cluster)).unwrap();
    let psql = trial.source_cluster.bin().join("psql");
    let console = |verb| format!("{} -Xq {} -c {verb}", psql.display(), pooler.console().url);
    let (pause, reload, resume) = (console("pause"), console("reload"), console("resume"));
    let repoint = format!(
        "cp {} {}",
        next.display(),
        pooler.databases_file().display()
    );
    let success = format!("{repoint} && {reload} && {resume}");
    trial.ferry.succeeds(
        "cutover",
        &[
            "--yes",
            "--reverse",
            "--before-block",
            &pause,
            "--on-success",
            &success,
            "--on-failure",
            &resume,
        ],
    );
    let moved = trial.source.sql("select count(*) from pgbench_history");
    trial.arrives(
        &mut load,
        &format!("select count(*) > {moved} + 50 from pgbench_history"),
    );
    assert_eq!(load.text().matches("error").count(), 0, "{}", load.text());
    assert!(trial.target.holds(
        "select (select sum(delta) from pgbench_history) = (select sum(abalance) from pgbench_accounts)"
    ));
}

#[test]
fn a_poolers_address_is_named_and_its_sessions_are_left_as_they_were() {
    let trial = Trial::new(ORDERS);
    let pooler = Pooler::start(&trial.source_cluster, "transaction");
    let front = pooler.front_of(&trial.source);
    let path = front.try_sql_plainly("show search_path");
    for (from, to) in [
        (&front, &trial.target),
        (&trial.target, &front),
        (pooler.console(), &trial.target),
    ] {
        let mistaken = trial
            .ferry
            .with(|ferry| (ferry.from, ferry.to) = (from.url.clone(), to.url.clone()));
        for verb in ["run", "doctor"] {
            mistaken
                .call(verb, &[])
                .names("connection pooler")
                .exits_with(1);
        }
    }
    assert_eq!(front.try_sql_plainly("show search_path"), path);

    let pooler = Pooler::start(&trial.target_cluster, "session");
    let through = trial
        .ferry
        .with(|ferry| ferry.to = pooler.front_of(&trial.target).url);
    through.catch_up().names("session mode");
    trial.assert_equal();
}
