//! What txferry installs gets in nobody's way: not the owner's backup, nor the user's event
//! triggers.

use txferry_test_support::{Database, Trial, run};

pub const SECRET: &str = "correct-horse";

#[track_caller]
pub fn assert_the_owner_can_dump(end: &Database) {
    let dump = run(&mut end.as_role("app").program("pg_dump", &[]), "").succeeded();
    assert!(dump.stdout.contains("COPY txferry."));
    assert!(!dump.stdout.contains(SECRET));
}

#[test]
fn the_owner_dumps_either_end_and_learns_no_secret() {
    let owner =
        "create role app login in role pg_write_all_data; alter database trial owner to app;";
    let trial = Trial::new(&format!(
        "{owner} create foreign data wrapper far; create server away foreign data wrapper far;
         create user mapping for postgres server away options (password '{SECRET}', name 'a');
         set role app; create table keyless (n int)"
    ));
    trial.target.sql(owner);
    trial.carry();
    trial
        .source
        .sql("alter user mapping for postgres server away options (set name 'b')");
    trial.carry();
    for (verb, flags) in [("verify", &[][..]), ("cutover", &["--yes"])] {
        trial.ferry.succeeds(verb, flags);
        assert_the_owner_can_dump(&trial.source);
        assert_the_owner_can_dump(&trial.target);
    }
    for write in [
        "insert into txferry.notes values (1, '')",
        "delete from txferry.replications",
    ] {
        assert!(
            trial
                .source
                .as_role("app")
                .try_sql(write)
                .unwrap_err()
                .contains("only txferry writes")
        );
    }
}

#[test]
fn no_command_fires_the_users_event_triggers() {
    let trial = Trial::new(
        "create table keyless (n int);
         alter table keyless replica identity nothing;
         create function forbid() returns event_trigger language plpgsql as $$
           begin raise 'no DDL: %', tg_tag; end $$;
         create event trigger always on ddl_command_start execute function forbid();
         create event trigger usual on sql_drop execute function forbid();
         create event trigger replica on ddl_command_end execute function forbid();
         alter event trigger always enable always;
         alter event trigger replica enable replica",
    );
    trial.carry();
    // No trigger tells of this, so the cutover has every record sent again.
    trial
        .source
        .sql("alter event trigger usual rename to ordinary");
    for (verb, flag) in [
        ("cutover", "--yes"),
        ("cutover", "--undo"),
        ("drop", "--yes"),
    ] {
        trial.ferry.succeeds(verb, &[flag]);
    }
    assert_eq!(trial.source.installed(), "");
    assert_eq!(trial.target.installed(), "");
    trial.assert_equal();
    assert!(
        trial
            .target
            .try_sql("create table t ()")
            .unwrap_err()
            .contains("no DDL")
    );
}

#[test]
fn a_wrapper_keeps_an_owner_who_is_no_longer_a_superuser() {
    let trial = Trial::new(
        "create role former superuser;
         set role former;
         create foreign data wrapper far;
         reset role;
         alter role former nosuperuser",
    );
    trial.target.sql("create role former");
    trial.carry();
    assert!(
        trial
            .target
            .holds("select not rolsuper from pg_roles where rolname = 'former'")
    );
}
