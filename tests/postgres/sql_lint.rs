//! Checks every PL/pgSQL function that txferry installs on a source, with `plpgsql_check`.
//!
//! The server finds a wrong name or type in such a function only when it reaches the statement,
//! which for many is in a rare case on a user's primary.

use txferry_test_support::{Trial, Version};

const SETUP: &str = "create extension plpgsql_check; create table orders (id int primary key)";

/// The functions of the event triggers and of the write fence.
const FUNCTIONS: &str = "
    select p.oid from pg_proc p
    join pg_namespace n on n.oid = p.pronamespace
    join pg_language l on l.oid = p.prolang
    where n.nspname ~ '^txferry' and l.lanname = 'plpgsql'";

/// A started replication on the usual server, which is the one that has `plpgsql_check`.
fn installed() -> Trial {
    let trial = Trial::on(Version::Usual, SETUP);
    trial.ferry.catch_up();
    trial
}

/// One line for each error and each warning.
fn findings(trial: &Trial) -> String {
    // The functions run under this search_path. A trigger's is checked for a table that has it.
    trial.source.sql(&format!(
        "set search_path = pg_catalog, pg_temp;
         select format('%s, line %s: %s: %s', f.oid::regprocedure, lineno, level, message)
         from ({FUNCTIONS}) f, public.plpgsql_check_function_tb(
           f.oid,
           coalesce((select min(tgrelid) from pg_trigger where tgfoid = f.oid), 0),
           fatal_errors => false, other_warnings => true, extra_warnings => true)"
    ))
}

#[test]
fn the_installed_functions_have_no_error_or_warning() {
    let trial = installed();
    // This one keeps the schema txferry on the source when the other has been reversed.
    let other = trial.target_cluster.create("other", "");
    let other = trial
        .ferry
        .with(|ferry| (ferry.name, ferry.to) = ("other".into(), other.url));
    other.catch_up();
    trial.ferry.succeeds("cutover", &["--yes", "--reverse"]);

    let checked = trial
        .source
        .sql(&format!("select oid::regproc from ({FUNCTIONS}) f"));
    for expected in [
        "txferry.command_ended",
        "txferry_guard_ddl",
        "txferry_cover",
    ] {
        assert!(checked.contains(expected), "{expected} is not in {checked}");
    }
    assert_eq!(findings(&trial), "");
}

#[test]
fn a_planted_mistake_is_found() {
    let trial = installed();
    // The server accepts this, and would fail only when a command came to the misspelt column.
    trial.source.sql(
        "select replace(pg_get_functiondef('txferry.family'::regproc), 'inhparent', 'inhparnet')
         \\gexec",
    );
    let findings = findings(&trial);
    assert!(findings.starts_with("txferry.family("), "{findings}");
    assert!(
        findings.contains(r#"error: column "inhparnet" does not exist"#),
        "{findings}"
    );
}

/// Only an entry point may run with its owner's rights, and it must not use its caller's
/// `search_path`. No other role may call any function directly.
#[test]
fn no_function_lends_its_owners_rights() {
    let trial = installed();
    let careless = trial.source.sql(
        "select oid::regprocedure from pg_proc
         where pronamespace = 'txferry'::regnamespace and (
           has_function_privilege('public', oid, 'execute')
           or (prosecdef and not coalesce(
             'search_path=pg_catalog, pg_temp' = any (proconfig), false)))",
    );
    assert_eq!(careless, "");
}

#[test]
fn a_function_that_another_role_adds_in_an_upgrade_goes_to_the_installer() {
    let trial = installed();
    trial.source.sql(
        "create role successor superuser login;
         update txferry.installed set digest = 'older';
         drop function txferry.copy_line",
    );
    let successor = trial.source.as_role("successor");
    trial
        .ferry
        .with(|ferry| ferry.from = successor.url.clone())
        .catch_up();
    // This fails if the role owns anything.
    trial.source.sql("drop role successor");
    trial
        .source
        .sql("insert into orders values (1); alter table orders add luck float8 default random()");
    trial.carry();
}
