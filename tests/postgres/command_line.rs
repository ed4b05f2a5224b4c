//! Flags, variables and the configuration file. No server is needed: `drop` without `--yes` says
//! what it has understood.

use txferry_test_support::{Outcome, run, txferry};

/// Runs txferry with these words and variables, and with `file` as its configuration file.
fn call(words: &[&str], variables: &[(&str, &str)], file: &str) -> Outcome {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("txferry.toml"), file).unwrap();
    let mut command = txferry();
    command
        .current_dir(&home)
        .env("HOME", home.path())
        .env("TXFERRY_CONFIG", "txferry.toml");
    run(command.args(words).envs(variables.iter().copied()), "")
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_however_it_was_saved() {
    let file = "from = 'postgres://u@filed/a'\n\
                to = \"postgres://u@filed/b\"\n\
                name = 'filed'\n\
                policy = ['a.*']\n\
                listen = 9187\n";
    for saved in [
        file.to_owned(),
        format!("\u{feff}{}", file.replace('\n', "\r\n")),
    ] {
        let variables = [
            ("TXFERRY_NAME", "set"),
            ("TXFERRY_TO", "postgres://u@set/b"),
        ];
        call(&["drop", "--name", "Said"], &variables, &saved)
            .names("replication said from filed:5432/a and set:5432/b");
    }
}

#[test]
fn bad_usage_exits_2_and_names_the_cause_but_no_password() {
    const URL: &str = "postgres://u:SECRET@h/d";
    let ends = format!("from = '{URL}'\nto = '{URL}'\n");
    for (words, variables, file, cause) in [
        (
            &["run"][..],
            &[][..],
            "polcy = ['a.*']",
            "did you mean \"policy\"",
        ),
        (
            &["run"],
            &[],
            "no_owner = true",
            "did you mean \"no-owner\"",
        ),
        (&["run"], &[], "[source]\nurl = 'x'", "no sections"),
        (
            &["drop"],
            &[],
            "yes = true",
            "only taken on the command line",
        ),
        (&["run"], &[], "\nfrom = postgres://u:SECRET@h/d", "line 2"),
        (&["run"], &[], "no-nullify = 'perhaps'", "true or false"),
        (&["run"], &[], "", "--from"),
        (&["run"], &[("TXFERRY_NAME", "a b")], &ends, "TXFERRY_NAME"),
        (&["run"], &[("TXFERRY_POLICY", "a.*,b")], &ends, "db.table"),
        (&["run", URL], &[], "", "after --from"),
        (&[URL], &[], "", "after --from"),
        (&["run", "--form", URL], &[], "", "--from"),
        (
            &["run", "--from", "host=h", "password=SECRET"],
            &[],
            "",
            "in quotes",
        ),
        (&["run", "--policy", URL], &[], &ends, "--policy"),
        (&["dump", "--out", URL], &[], &ends, "--out"),
        (&["run", "--config", URL], &[], "", "cannot read"),
        (
            &["run", "--to", "thrift://h:1"],
            &[],
            &ends,
            "the other is Hive",
        ),
        (&["run", "--to", ""], &[], &ends, "empty"),
        (&["status", "--max-lag", "soon"], &[], &ends, "30s"),
        (&["drop"], &[("TXFERRY_YES", "1")], &ends, "--yes"),
    ] {
        let outcome = call(words, variables, file).names(cause);
        assert!(outcome.code == Some(2), "{words:?}: {outcome:?}");
        assert!(!outcome.text().contains("SECRET"), "{words:?}: {outcome:?}");
    }
}

#[test]
fn json_logs_hold_the_error_too() {
    let outcome = call(
        &["drop", "--from", "postgres://u@h/d"],
        &[],
        "log-format = 'json'",
    );
    let line: serde_json::Value = serde_json::from_str(&outcome.stderr).unwrap();
    assert_eq!(line["level"], "ERROR");
    assert_eq!(line["help"], "add --yes");
}

#[test]
fn every_command_has_an_example_and_every_flag_is_in_the_manual() {
    let manual = include_str!("../../docs/cli.md");
    let help = call(&["--help"], &[], "not even TOML").succeeded().stdout;
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let verbs: Vec<&str> = listed
        .filter_map(|line| line.split_whitespace().next())
        .filter(|verb| *verb != "help")
        .collect();
    assert!(verbs.len() > 10);
    let man = call(&["man"], &[], "").succeeded();
    let completions = call(&["completions", "bash"], &[], "").succeeded();
    for verb in verbs {
        let help = call(&[verb, "--help"], &[], "not even TOML")
            .succeeded()
            .names(&format!("  txferry {verb}"))
            .stdout;
        assert!(man.stdout.contains(verb), "{verb}");
        assert!(completions.stdout.contains(verb), "{verb}");
        assert!(manual.contains(&format!("`{verb}")), "{verb}");
        for flag in help
            .split_whitespace()
            .filter(|word| word.starts_with("--"))
        {
            assert!(
                manual.contains(flag.trim_end_matches(|c: char| !c.is_alphabetic())),
                "docs/cli.md lacks {flag}"
            );
        }
    }
}
