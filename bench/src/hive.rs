//! Hive: a race with its own `REPL DUMP` and `REPL LOAD`, and what ten times the job costs.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;
use txferry_test_support::Ferry;

use crate::rig::{project, timed};
use crate::{Options, table};

const CONTENTS: &str = "SHOW TABLES IN churn; SHOW PARTITIONS churn.facts; SELECT * FROM churn.facts; SELECT * FROM churn.summary";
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

    fn sql(&mut self, script: &str) -> Vec<String> {
        writeln!(
            self.session.stdin.as_mut().unwrap(),
            "{};\nSET session.done;",
            script.trim_end_matches([';', '\n'])
        )
        .unwrap();
        let lines = (&mut self.answers)
            .lines()
            .map(Result::unwrap)
            .chain(std::iter::from_fn(|| panic!("Hive failed")));
        lines
            .take_while(|line| line != "session.done=yes")
            .collect()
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

/// Carries what came after an event, or everything, and gives the last event.
fn repl(source: &mut Warehouse, target: &mut Warehouse, since: &str) -> String {
    let dumped = source.sql(&format!("REPL DUMP churn {since}")).remove(0);
    let (path, last) = dumped.split_once('\t').unwrap();
    target.sql(&format!("REPL LOAD churn FROM '{path}'"));
    format!("FROM {last}")
}

fn workload(name: &str) -> String {
    std::fs::read_to_string(project().join("tests/hivekit/workloads").join(name)).unwrap()
}

/// Each contender carries the same backlog to a warehouse of its own.
pub fn race(options: &Options) {
    let [mut source, mut theirs, mut ours] = [(); 3].map(|()| Warehouse::start());
    let ferry = Ferry::new(&source.url, &ours.url).with_flags(&["--policy", "churn.*"]);
    let catch_up = || timed(&mut ferry.command("run", &["--until-caught-up"])).0;
    source.sql(&workload("setup.hql"));
    let since = repl(&mut source, &mut theirs, "");
    catch_up();

    let last_event = |source: &mut Warehouse| source.sql(LAST_EVENT)[0].parse::<f64>().unwrap();
    let (churn, before) = (workload("churn.hql"), last_event(&mut source));
    // After its opening comment, each paragraph is a round.
    let rounds: Vec<&str> = churn.split("\n\n").skip(1).collect();
    source.sql(&rounds[..options.sized(rounds.len() as u64) as usize].join("\n"));
    let (events, started) = (last_event(&mut source) - before, Instant::now());
    repl(&mut source, &mut theirs, &since);
    let (their_seconds, our_seconds) = (started.elapsed().as_secs_f64(), catch_up());
    assert_eq!(
        [theirs.contents(), ours.contents()],
        [source.contents(), source.contents()]
    );

    table(
        &format!("Hive 3.1.3, a backlog of {events} events"),
        "Contender | Seconds | Events a second | Speed",
    );
    for (name, seconds) in [("REPL", their_seconds), ("txferry", our_seconds)] {
        println!(
            "| {name} | {seconds:.2} | {:.0} | {:.1}x |",
            events / seconds,
            their_seconds / seconds
        );
    }
}

/// A bootstrap of many partitions and a long backlog, each at two sizes.
pub fn scale(options: &Options) {
    let [mut source, mut target] = [(); 2].map(|()| Warehouse::start());
    let (from, to) = (source.url.clone(), target.url.clone());
    let ferry = |db: &str| {
        Ferry::new(&from, &to)
            .with_flags(&["--policy", &format!("{db}.*")])
            .with(|ferry| ferry.name = db.to_owned())
    };
    let measure = |job: String, ferry: &Ferry| {
        let (started, (megabytes, calls)) = (Instant::now(), ferry.watch_catching_up());
        println!(
            "| {job} | {:.1} | {} | {megabytes} |",
            started.elapsed().as_secs_f64(),
            calls.matches(" took ").count()
        );
    };
    table(
        "Hive 3.1.3, ten times the job",
        "Job | Seconds | Calls | Peak memory, MB",
    );
    for count in [1000, 10_000].map(|size| options.sized(size)) {
        let db = format!("wide{count}");
        source.sql(&format!(
            "CREATE DATABASE {db}; CREATE TABLE {db}.t (id INT) PARTITIONED BY (k INT)"
        ));
        for keys in Vec::from_iter(0..count).chunks(500) {
            let mut add = format!("ALTER TABLE {db}.t ADD");
            for k in keys {
                let folder = source
                    .folder
                    .path()
                    .join(format!("warehouse/{db}.db/t/k={k}"));
                std::fs::create_dir_all(&folder)
                    .and_then(|()| std::fs::write(folder.join("0"), "1\n"))
                    .unwrap();
                add += &format!(" PARTITION (k = {k})");
            }
            source.sql(&add);
        }
        measure(format!("Bootstrap of {count} partitions"), &ferry(&db));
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
        measure(format!("Backlog of {count} events"), &ferry);
        assert!(ferry.status()["events_read"].as_u64() >= Some(count));
    }
}
