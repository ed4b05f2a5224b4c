//! A source, an empty target and a replication between them: where most tests start.

use std::time::{Duration, Instant};

use crate::{
    Background, Cluster, Database, Ferry, Outcome, PATIENCE, Version, assert_equal, differences,
    wait_for,
};

/// Two databases on servers of their own, and the options of a replication between them.
#[derive(Debug)]
pub struct Trial {
    pub source: Database,
    pub target: Database,
    pub ferry: Ferry,
    pub source_cluster: Cluster,
    pub target_cluster: Cluster,
}

impl Trial {
    /// Both databases are called `trial`, and `setup` has run on the source. txferry has not run
    /// yet.
    #[track_caller]
    pub fn new(setup: &str) -> Self {
        Self::on(Version::of_this_test(), setup)
    }

    /// As [`Trial::new`], with both servers of this version.
    #[track_caller]
    pub fn on(version: Version, setup: &str) -> Self {
        Self::between(Cluster::lease(version), Cluster::lease(version), setup)
    }

    /// As [`Trial::new`], on these servers.
    #[track_caller]
    pub fn between(source_cluster: Cluster, target_cluster: Cluster, setup: &str) -> Self {
        let source = source_cluster.create("trial", "");
        let target = target_cluster.create("trial", "");
        source.sql(setup);
        Self {
            ferry: Ferry::new(&source.url, &target.url),
            source,
            target,
            source_cluster,
            target_cluster,
        }
    }

    /// As [`Trial::new`], with the first copy made.
    #[track_caller]
    pub fn started(setup: &str) -> Self {
        let trial = Self::new(setup);
        trial.ferry.catch_up();
        trial
    }

    /// Has the source stream transactions while they are in progress, to connections made from now
    /// on.
    pub fn stream_early(&self) {
        self.source
            .sql("alter database trial set logical_decoding_work_mem = '64kB'");
    }

    /// Drops the target database and creates it again.
    pub fn empty_target(&self) {
        self.target_cluster.create(&self.target.name, "");
    }

    #[track_caller]
    pub fn assert_equal(&self) {
        assert_equal(&self.source, &self.target);
    }

    /// Catches up, and checks that the two ends are equal.
    #[track_caller]
    pub fn carry(&self) -> Outcome {
        let outcome = self.ferry.catch_up();
        self.assert_equal();
        outcome
    }

    /// Waits for a following txferry to make the two ends equal.
    #[track_caller]
    pub fn settle(&self, runner: &mut Background) {
        let started = Instant::now();
        loop {
            // An object can vanish while it is being read, so an error is only a reason to look
            // again.
            let lines = differences(&self.source, &self.target);
            if lines.as_ref().is_ok_and(Vec::is_empty) {
                return;
            }
            assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
            assert!(
                started.elapsed() < PATIENCE / 2,
                "the target still differs: {lines:#?}\n{}",
                runner.text()
            );
            std::thread::sleep((started.elapsed() / 2).min(Duration::from_secs(2)));
        }
    }

    /// Waits for a following txferry to make a query true on the target.
    #[track_caller]
    pub fn arrives(&self, runner: &mut Background, query: &str) {
        wait_for(query, || {
            assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
            self.target.try_sql(query).is_ok_and(|answer| answer == "t")
        });
    }

    /// Waits until the source has noticed that txferry has gone, and has released its slot.
    #[track_caller]
    pub fn wait_for_idle_slot(&self) {
        let is_idle = "select not bool_or(active) from pg_replication_slots";
        self.source.wait_until("the slot is released", is_idle);
    }

    /// Drops the replication's slot, as an administrator whose disk fills up would.
    pub fn lose_slot(&self) {
        self.wait_for_idle_slot();
        self.source
            .sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    }

    /// Checks that a command is refused, names its cause (see [`Outcome::names`]), and leaves both
    /// ends as they were.
    #[track_caller]
    pub fn refuses(&self, ferry: &Ferry, verb: &str, cause: &str) -> Outcome {
        let identities = "select relname from pg_class where relreplident = 'f' order by 1";
        let both = || {
            [&self.source, &self.target]
                .map(|end| (end.visible(), end.installed(), end.sql(identities)))
        };
        let before = both();
        let outcome = ferry.call(verb, &[]);
        assert!(
            matches!(outcome.code, Some(1 | 2)),
            "`{verb}` was not refused: {outcome:?}"
        );
        assert_eq!(
            before,
            both(),
            "`{verb}` was refused, yet changed something:\n{}",
            outcome.text()
        );
        outcome.names(cause)
    }
}
