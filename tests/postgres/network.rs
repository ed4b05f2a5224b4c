//! Faults of the network between txferry and either server. Each move is a row without a key, so
//! one that is lost or applied twice shows.

use std::time::Duration;

use txferry_test_support::{Background, Dice, Proxy, Trial, wait_for};

const SETUP: &str = "
    create table moves (note text);
    create table totals (id int primary key, moves int);
    insert into totals values (1, 0);
    insert into moves select md5(g::text) from generate_series(1, 5000) g";
const MOVE: &str =
    "begin; insert into moves select md5(random()::text) from generate_series(1, 300);
     update totals set moves = moves + 1; commit";

/// A trial that reaches its source through the first proxy, and its target through the second.
fn proxied() -> (Trial, [Proxy; 2]) {
    let mut trial = Trial::new(SETUP);
    let proxies =
        [&trial.source_cluster, &trial.target_cluster].map(|cluster| Proxy::to(cluster.port()));
    trial.ferry.from = proxies[0].url(&trial.source.url);
    trial.ferry.to = proxies[1].url(&trial.target.url);
    (trial, proxies)
}

/// Starts `run`, and sees one move arrive, so that it is known to be following.
fn following(trial: &Trial) -> Background {
    let mut runner = trial.ferry.follow();
    trial.settle(&mut runner);
    trial.source.sql(MOVE);
    trial.settle(&mut runner);
    runner
}

/// Keeps the source busy until the proxy has cut one more connection than it had.
fn move_until_cut(trial: &Trial, runner: &mut Background, proxy: &Proxy, cuts: usize) {
    wait_for("the connection is cut", || {
        assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
        trial.source.sql(MOVE);
        proxy.cuts() > cuts
    });
}

/// The first cuts come during the first copy, and the later ones while following.
#[test]
fn cuts_in_the_middle_of_messages() {
    let (trial, proxies) = proxied();
    let mut dice = Dice(1);
    let mut runner = trial.ferry.follow();
    for turn in 0..10 {
        if turn == 4 {
            trial.settle(&mut runner);
        }
        let proxy = &proxies[turn % 2];
        let cuts = proxy.cuts();
        proxy.cut_after(1 + dice.below(if turn < 4 { 200_000 } else { 30_000 }));
        move_until_cut(&trial, &mut runner, proxy, cuts);
    }
    trial.settle(&mut runner);
}

#[test]
fn a_commit_whose_answer_is_lost_is_not_applied_again() {
    let (trial, [_source, target]) = proxied();
    let mut runner = following(&trial);
    // A small batch goes out in one piece with its commit, and a large one is answered first.
    let batches = [
        (&b"marked"[..], 1),
        (b"commit\0", 6000),
        (b"commit\0", 6000),
    ];
    for (cuts, (request, rows)) in batches.into_iter().enumerate() {
        target.lose_answer_to(request);
        trial.source.sql(&format!(
            "insert into moves select 'marked' from generate_series(1, {rows})"
        ));
        move_until_cut(&trial, &mut runner, &target, cuts);
        trial.settle(&mut runner);
    }
}

#[test]
#[ignore = "long"]
fn a_stall_is_waited_out_and_does_not_hold_up_a_stop() {
    let (trial, proxies) = proxied();
    let mut runner = following(&trial);
    for proxy in &proxies {
        proxy.set_stalled(true);
        trial.source.sql(MOVE);
        std::thread::sleep(Duration::from_secs(1));
        proxy.set_stalled(false);
        trial.settle(&mut runner);
    }
    for proxy in &proxies {
        proxy.set_stalled(true);
    }
    trial.source.sql(MOVE);
    runner.terminate().succeeded();
    for proxy in &proxies {
        proxy.set_stalled(false);
    }
    trial.carry();
}

/// The loader has nothing to do, just as if it had caught up.
#[test]
fn lag_grows_while_the_source_stalls() {
    let (trial, [source, _target]) = proxied();
    let mut runner = following(&trial);
    let direct = trial
        .ferry
        .with(|ferry| ferry.from = trial.source.url.clone());
    let lag = || direct.status()["lag_seconds"].as_f64().unwrap();
    wait_for("there is no lag", || lag() == 0.0);

    source.set_stalled(true);
    trial.source.sql(MOVE);
    wait_for("the lag shows", || lag() > 4.0);
    source.set_stalled(false);
    trial.settle(&mut runner);
    wait_for("the lag has gone", || lag() == 0.0);
}

#[test]
fn connections_that_are_half_open_are_made_anew() {
    let (trial, proxies) = proxied();
    let mut runner = following(&trial);
    for proxy in &proxies {
        proxy.leave_half_open();
        trial.source.sql(MOVE);
        trial.settle(&mut runner);
    }
}

#[test]
fn settings_hold_behind_a_proxy_that_drops_start_up_parameters() {
    let trial = Trial::new(
        "create table t (id int primary key, day date, span interval, rel regclass, name text);
         insert into t values (1, '2024-02-03', '-1 day 2 hours', 't', 'Zoë');
         alter database trial set datestyle = 'SQL, DMY';
         alter database trial set intervalstyle = sql_standard;
         alter database trial set client_encoding = latin1",
    );
    let proxies =
        [&trial.source_cluster, &trial.target_cluster].map(|cluster| Proxy::to(cluster.port()));
    for proxy in &proxies {
        proxy.drop_parameters();
    }
    let ferry = trial.ferry.with(|ferry| {
        ferry.from = proxies[0].url(&ferry.from) + "?sslmode=disable";
        ferry.to = proxies[1].url(&ferry.to) + "?sslmode=disable";
    });
    ferry.catch_up();
    let mut runner = ferry.follow();
    trial
        .source
        .sql("insert into t select 2, day + 1, span, rel, name from t");
    trial.settle(&mut runner);
    ferry.succeeds("verify", &[]);
}
