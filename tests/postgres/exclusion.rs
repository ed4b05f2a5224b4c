//! What a policy leaves out stays on the source, and a locked policy stays as it is.

use std::path::Path;
use std::process::Command;

use txferry_test_support::{Trial, run};

const SETUP: &str = "
    create table t (id int primary key);
    create table cards (id serial primary key, number text);
    create table pins (id int, pin text) partition by range (id);
    create table pins_low partition of pins for values from (0) to (9);
    create schema vault;
    insert into cards (number) values ('SECRET')";
const FLAGS: [&str; 6] = [
    "--exclude",
    "public.cards",
    "--exclude",
    "public.pins",
    "--exclude",
    "vault.*",
];

/// Each value and each definition that must not leave has the word SECRET.
const WORK: &str = "
    insert into cards (number) values ('SECRET'); update cards set number = 'SECRET 2';
    alter table cards add pin text default 'SECRET' || random();
    create index on cards (id) where number = 'SECRET';
    comment on table cards is 'SECRET';
    insert into pins values (1, 'SECRET');
    create table pins_high partition of pins for values from (9) to (99);
    insert into pins values (10, 'SECRET');
    create table vault.keys as select 'SECRET' as key;
    create function vault.key() returns text language sql return 'SECRET';
    create view shown as select id from cards;
    truncate cards;
    create type vault.kind as enum ('needed');
    alter table t add kind vault.kind;
    alter type vault.kind add value 'Xj4mQp8R';
    insert into t values (1, 'Xj4mQp8R');
    begin; alter table t rename to swap; alter table cards rename to t;
    alter table swap rename to cards; rollback;
    insert into t values (2, 'needed')";

/// All bytes of the files under a folder, as text. Compression leaves a word whole where it first
/// stands.
fn contents(folder: &Path) -> String {
    let mut text = String::new();
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            text += &contents(&path);
            continue;
        }
        text += &String::from_utf8_lossy(&std::fs::read(&path).unwrap());
    }
    text
}

fn assert_kept_out(trial: &Trial, folder: &Path) {
    let text = contents(folder);
    assert!(text.contains("Xj4mQp8R"), "the files could not be read");
    assert!(!text.contains("SECRET"));
    assert_eq!(
        trial.target.sql("table t order by id"),
        "1|Xj4mQp8R\n2|needed"
    );
}

#[test]
fn neither_the_log_nor_a_dump_has_excluded_rows_or_ddl() {
    let trial = Trial::new(SETUP);
    // Another replication makes the source send everything.
    let all = trial.ferry.with(|ferry| {
        ferry.name = "all".into();
        ferry.place += "-all";
    });
    all.succeeds("dump", &[]);
    let dumper = trial.ferry.with_flags(&FLAGS);
    let runner = dumper.with(|ferry| ferry.name = "runner".into());
    dumper.succeeds("dump", &[]);
    runner.catch_up();
    trial.source.sql(WORK);

    runner.catch_up();
    assert_kept_out(&trial, &runner.state.join("runner"));
    trial.empty_target();
    dumper.succeeds("dump", &[]);
    dumper.succeeds("load", &[]);
    assert_kept_out(&trial, Path::new(&dumper.place));
    let listing = dumper.succeeds("events", &[]).stdout;
    assert!(
        !listing.contains("cards") && !listing.contains("pins"),
        "{listing}"
    );
}

#[test]
fn a_locked_policy_is_kept_until_it_is_unlocked() {
    for verb in ["run", "dump"] {
        let trial = Trial::new(SETUP);
        let bare = &trial.ferry;
        let has_cards = || {
            if verb == "dump" {
                bare.succeeds("load", &[]);
            }
            trial
                .target
                .holds("select to_regclass('cards') is not null")
        };
        bare.with_flags(&FLAGS).succeeds(verb, &["--lock-policy"]);
        bare.succeeds(verb, &[]);
        bare.with_flags(&FLAGS).succeeds(verb, &[]);
        let wider = bare.with_flags(&FLAGS[2..]);
        wider.call(verb, &[]).names("--unlock-policy").exits_with(1);
        assert!(!has_cards());

        wider.succeeds(verb, &["--unlock-policy"]);
        assert!(has_cards());
    }
}

#[test]
fn a_run_without_the_flags_asks_on_a_terminal() {
    let trial = Trial::new(SETUP);
    trial.ferry.with_flags(&FLAGS).catch_up();
    let bare = trial.ferry.command("run", &["--until-caught-up"]);
    let on_terminal = |answer: &str| {
        let mut python = Command::new("python3");
        python.args([
            "-c",
            "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) >> 8)",
        ]);
        run(python.arg(bare.get_program()).args(bare.get_args()), answer)
    };
    on_terminal("n\n")
        .names("without public.cards")
        .exits_with(1);
    assert!(trial.target.holds("select to_regclass('cards') is null"));
    on_terminal("y\n").succeeded();
    trial.assert_equal();
}
