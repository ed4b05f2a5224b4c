//! One database, replicated from one warehouse to another.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use txferry_test_support::{Background, Ferry, S3Server, wait_for};

use crate::compare::Snapshot;
use crate::kit::{FIRST, SECOND, Session, Warehouse};

pub const ACID: &str = "STORED AS ORC TBLPROPERTIES ('transactional' = 'true')";
pub const LEDGER: &str = "CREATE TABLE ledger (id INT) ${acid}; INSERT INTO ledger VALUES (0)";

/// Tests count a warehouse's transactions and events, time them out and expire them, so only one
/// runs at a time.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It need not exist. In its HiveQL, `${db}` is its name, `${dir}` a folder outside it, and
/// `${acid}` is [`ACID`].
#[derive(Clone)]
pub struct Database {
    pub warehouse: &'static Warehouse,
    pub name: String,
}

impl Database {
    pub fn create(warehouse: &'static Warehouse, clauses: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let name = format!("db{}x", COUNT.fetch_add(1, Ordering::Relaxed));
        warehouse.sql(&format!(
            "CREATE DATABASE {name} {clauses} WITH DBPROPERTIES ('repl.source.for' = '1')"
        ));
        Self { warehouse, name }
    }

    fn expand(&self, script: &str) -> String {
        let outside = format!("{}/outside/{}", self.warehouse.files, self.name);
        let script = script
            .replace("${db}", &self.name)
            .replace("${dir}", &outside)
            .replace("${acid}", ACID);
        format!("USE {};\n{script}", self.name)
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> Vec<String> {
        self.warehouse.sql(&self.expand(script))
    }

    #[track_caller]
    pub fn rows(&self, table: &str) -> Vec<String> {
        let mut rows = self.sql(&format!("SELECT * FROM {table}"));
        rows.sort();
        rows
    }

    /// Opens a transaction, and gives its id too.
    #[track_caller]
    pub fn begin(&self, work: &str) -> (Session, u64) {
        let mut session = self.warehouse.session();
        session.sql(&self.expand("START TRANSACTION"));
        let txn = *self.warehouse.open_txns().last().unwrap();
        session.sql(&self.expand(work));
        (session, txn)
    }

    /// Runs every queued compaction after one more, and the cleaner.
    #[track_caller]
    pub fn compact(&self, table: &str, kind: &str) {
        self.sql(&format!(
            "!run initiator; ALTER TABLE {table} COMPACT '{kind}'"
        ));
        while !self
            .sql("!run worker; !metastore SELECT CQ_ID FROM COMPACTION_QUEUE WHERE CQ_STATE = 'i'")
            .is_empty()
        {}
        self.sql("!run cleaner; !run initiator");
    }

    /// The path of its folder, in a warehouse whose files are in one.
    pub fn folder(&self) -> std::path::PathBuf {
        self.warehouse
            .folder
            .join(format!("warehouse/{}.db", self.name))
    }
}

#[derive(Clone)]
pub struct Trial {
    pub source: Database,
    pub target: Database,
    pub ferry: Ferry,
    pub policy: String,
}

impl Trial {
    /// Between the two warehouses of Hive 3.
    pub fn new(setup: &str) -> Self {
        Self::between(&FIRST, &SECOND, setup)
    }

    pub fn between(from: &'static Warehouse, to: &'static Warehouse, setup: &str) -> Self {
        let source = Database::create(from, "");
        source.sql(setup);
        Self::of(&source, to, "*")
    }

    pub fn of(source: &Database, to: &'static Warehouse, tables: &str) -> Self {
        let (policy, name) = (format!("{}.{tables}", source.name), source.name.clone());
        let mut ferry =
            Ferry::new(&source.warehouse.url, &to.url).with_flags(&["--policy", &policy]);
        (ferry.name, ferry.environment) = (name.clone(), S3Server::shared().environment());
        Self {
            source: source.clone(),
            target: Database {
                warehouse: to,
                name,
            },
            ferry,
            policy,
        }
    }

    /// The same, after its bootstrap.
    #[track_caller]
    pub fn started(self) -> Self {
        self.ferry.catch_up();
        self
    }

    #[track_caller]
    pub fn dump_and_load(&self) {
        self.ferry.succeeds("dump", &[]);
        self.ferry.succeeds("load", &[]);
    }

    pub fn pairs(&self) -> Vec<(u64, u64)> {
        self.target.warehouse.txn_map(&self.policy)
    }

    /// The open target transaction that stands for one of the source, once txferry and the
    /// metastore agree on it.
    #[track_caller]
    pub fn target_txn(&self, txn: u64) -> u64 {
        let find = || {
            self.ferry
                .txn_map()
                .into_iter()
                .find(|entry| entry["source_txn"] == txn)
        };
        wait_for("the transaction is in the map", || find().is_some());
        let entry = find().unwrap();
        let theirs = entry["target_txn"].as_u64().unwrap();
        assert_eq!(
            (&entry["policy"], &entry["state"]),
            (&self.policy.as_str().into(), &"open".into())
        );
        assert!(
            self.pairs().contains(&(txn, theirs))
                && self.target.warehouse.open_txns().contains(&theirs)
        );
        theirs
    }

    #[track_caller]
    pub fn assert_matches(&self, source: &Snapshot) {
        let differences = source.differences(&self.source, &self.target);
        assert!(
            differences.is_empty(),
            "the target (+) differs from the source (-):\n{}",
            differences.join("\n")
        );
    }

    #[track_caller]
    pub fn assert_equal(&self) {
        self.assert_matches(&Snapshot::of(&self.source).unwrap());
    }

    /// Equal, with nothing left in the map.
    #[track_caller]
    pub fn assert_settled(&self) {
        self.assert_equal();
        assert_eq!((self.pairs(), self.ferry.txn_map()), (vec![], vec![]));
    }

    #[track_caller]
    pub fn settle(&self, runner: &mut Background, source: &Snapshot) {
        wait_for("the target equals the source", || {
            assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
            source.differences(&self.source, &self.target).is_empty()
        });
    }
}
