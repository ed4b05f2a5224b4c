//! Hive: a race with its own `REPL DUMP` and `REPL LOAD`, and what ten times the job costs.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;
use txferry_test_support::Ferry;

use crate::rig::{project, timed};
use crate::{Figures, Options, table_of_medians};

const CONTENTS: &str = "
    SHOW TABLES IN churn;
    SHOW PARTITIONS churn.facts;
    SELECT * FROM churn.facts;
    SELECT * FROM churn.summary";
const LAST_EVENT: &str = "!metastore SELECT max(EVENT_ID) FROM NOTIFICATION_LOG";

fn hivekit(verb: &str, folder: &TempDir) -> Command {
    let mut command = Command::new(project().join("tests/hivekit/hivekit"));
    command.arg(verb).arg(folder.path());
    command
}

/// A warehouse with one session that stays open, so that no contender pays for a new one.
struct Warehouse {
    url: String,
    session: Child,
    answers: BufReader<ChildStdout>,
    folder: TempDir,
}

impl Warehouse {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let url = timed(&mut hivekit("start", &folder)).1.trim().to_owned();
        let mut session = hivekit("sql", &folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut warehouse = Self {
            url,
            answers: BufReader::new(session.stdout.take().unwrap()),
            session,
            folder,
        };
        warehouse.sql("SET session.done=yes");
        warehouse
    }

    /// Runs a script, and gives its rows. A `SET` after it prints the line that marks their end.
    fn sql(&mut self, script: &str) -> Vec<String> {
        writeln!(
            self.session.stdin.as_mut().unwrap(),
            "{};\nSET session.done;",
            script.trim_end_matches([';', '\n'])
        )
        .unwrap();
        let mut rows = Vec::new();
        for line in (&mut self.answers).lines() {
            let line = line.unwrap();
            if line == "session.done=yes" {
                return rows;
            }
            rows.push(line);
        }
        panic!("Hive failed");
    }

    /// Gives the table `t` of a database this many partitions, each with one small file.
    fn add_partitions(&mut self, db: &str, count: u64) {
        let table = self.folder.path().join(format!("warehouse/{db}.db/t"));
        for keys in Vec::from_iter(0..count).chunks(500) {
            let mut add = format!("ALTER TABLE {db}.t ADD");
            for key in keys {
                let folder = table.join(format!("k={key}"));
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(folder.join("0"), "1\n").unwrap();
                add += &format!(" PARTITION (k = {key})");
            }
            self.sql(&add);
        }
    }

    fn contents(&mut self) -> Vec<String> {
        let mut lines = self.sql(CONTENTS);
        lines.sort();
        lines
    }
}

impl Drop for Warehouse {
    fn drop(&mut self) {
        let _ = self.session.wait();
        let _ = hivekit("stop", &self.folder).output();
    }
}

/// Runs Hive's own replication. `since` is empty for a bootstrap, or else what the last call gave.
fn repl(source: &mut Warehouse, target: &mut Warehouse, since: &str) -> String {
    let dumped = source.sql(&format!("REPL DUMP churn {since}")).remove(0);
    let (path, last) = dumped.split_once('\t').unwrap();
    target.sql(&format!("REPL LOAD churn FROM '{path}'"));
    format!("FROM {last}")
}

fn workload(name: &str) -> String {
    std::fs::read_to_string(project().join("tests/hivekit/workloads").join(name)).unwrap()
}

pub fn race(options: &Options) {
    let columns = "Contender | Events | Seconds | Events a second | Speed";
    table_of_medians(options, ("Hive 3.1.3", columns), &[0, 2, 0, 1], || {
        round_of_race(options)
    });
}

pub fn scale(options: &Options) {
    let heading = (
        "Hive 3.1.3, ten times the job",
        "Job | Seconds | Calls | Peak memory, MB",
    );
    table_of_medians(options, heading, &[1, 0, 0], || round_of_sizes(options));
}

/// Each contender carries the same backlog to a warehouse of its own.
fn round_of_race(options: &Options) -> Vec<Figures> {
    let [mut source, mut theirs, mut ours] = [(); 3].map(|()| Warehouse::start());
    let ferry = Ferry::new(&source.url, &ours.url).with_flags(&["--policy", "churn.*"]);
    let catch_up = || timed(&mut ferry.command("run", &["--until-caught-up"])).0;
    source.sql(&workload("setup.hql"));
    let since = repl(&mut source, &mut theirs, "");
    catch_up();

    let last_event = |source: &mut Warehouse| source.sql(LAST_EVENT)[0].parse::<f64>().unwrap();
    let churn = workload("churn.hql");
    let before = last_event(&mut source);
    // After its opening comment, each paragraph is a round.
    let rounds: Vec<&str> = churn.split("\n\n").skip(1).collect();
    source.sql(&rounds[..options.sized(rounds.len() as u64) as usize].join("\n"));
    let events = last_event(&mut source) - before;
    let started = Instant::now();
    repl(&mut source, &mut theirs, &since);
    let their_seconds = started.elapsed().as_secs_f64();
    let our_seconds = catch_up();
    assert_eq!(theirs.contents(), source.contents());
    assert_eq!(ours.contents(), source.contents());

    let row = |name: &str, seconds: f64| {
        (
            name.to_owned(),
            vec![events, seconds, events / seconds, their_seconds / seconds],
        )
    };
    vec![row("REPL", their_seconds), row("txferry", our_seconds)]
}

/// A bootstrap of many partitions and a long backlog, each at two sizes.
fn round_of_sizes(options: &Options) -> Vec<Figures> {
    let [mut source, mut target] = [(); 2].map(|()| Warehouse::start());
    let from = source.url.clone();
    let to = target.url.clone();
    let ferry = |db: &str| {
        Ferry::new(&from, &to)
            .with_flags(&["--policy", &format!("{db}.*")])
            .with(|ferry| ferry.name = db.to_owned())
    };
    let measure = |job: String, ferry: &Ferry| {
        let started = Instant::now();
        let (megabytes, calls) = ferry.watch_catching_up();
        let calls = calls.matches(" took ").count() as f64;
        (
            job,
            vec![started.elapsed().as_secs_f64(), calls, megabytes as f64],
        )
    };
    let mut table = Vec::new();
    for count in [1000, 10_000].map(|size| options.sized(size)) {
        let db = format!("wide{count}");
        source.sql(&format!(
            "CREATE DATABASE {db}; CREATE TABLE {db}.t (id INT) PARTITIONED BY (k INT)"
        ));
        source.add_partitions(&db, count);
        table.push(measure(
            format!("Bootstrap of {count} partitions"),
            &ferry(&db),
        ));
        assert_eq!(
            target.sql(&format!("SHOW PARTITIONS {db}.t")).len() as u64,
            count
        );
    }
    for count in [10_000, 100_000].map(|size| options.sized(size)) {
        let db = format!("long{count}");
        let ferry = ferry(&db);
        source.sql(&format!(
            "CREATE DATABASE {db}; CREATE TABLE {db}.t (id INT)"
        ));
        ferry.catch_up();
        source.sql(&workload("backlog.hql").replace("${count}", &count.to_string()));
        table.push(measure(format!("Backlog of {count} events"), &ferry));
        assert!(ferry.status()["events_read"].as_u64() >= Some(count));
    }
    table
}
