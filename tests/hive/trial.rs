//! One database, replicated from one warehouse to another.

use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::{Mutex, MutexGuard};
use txferry_test_support::{Background, Ferry, S3Server, wait_for};

use crate::compare::DatabaseFacts;
use crate::kit::{FIRST, SECOND, Session, Warehouse};

pub const ACID: &str = "STORED AS ORC TBLPROPERTIES ('transactional' = 'true')";
pub const EXPIRE: &str = "!metastore DELETE FROM NOTIFICATION_LOG";
pub const LEDGER: &str = "CREATE TABLE ledger (id INT) ${acid}; INSERT INTO ledger VALUES (0)";

/// Tests count a warehouse's transactions and events, time them out and expire them, so only one
/// runs at a time.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
}

/// A database of a warehouse, which need not exist yet. In its HiveQL, `${db}` is its name,
/// `${dir}` a folder outside it, and `${acid}` is [`ACID`].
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

    pub fn expand(&self, script: &str) -> String {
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

    /// Opens a transaction and does some work in it. Returns its session and its id.
    #[track_caller]
    pub fn begin(&self, work: &str) -> (Session, u64) {
        let mut session = self.warehouse.session();
        session.sql(&self.expand("START TRANSACTION"));
        let txn = *self.warehouse.open_txns().last().unwrap();
        session.sql(&self.expand(work));
        (session, txn)
    }

    /// Queues a compaction of a table, runs all queued ones, and then runs the cleaner.
    #[track_caller]
    pub fn compact(&self, table: &str, kind: &str) {
        const QUEUED: &str = "SELECT CQ_ID FROM COMPACTION_QUEUE WHERE CQ_STATE = 'i'";
        self.sql(&format!(
            "!run initiator; ALTER TABLE {table} COMPACT '{kind}'"
        ));
        loop {
            self.sql("!run worker");
            if self.warehouse.metastore(QUEUED).is_empty() {
                break;
            }
        }
        self.sql("!run cleaner; !run initiator");
    }

    /// The location of one of its tables.
    #[track_caller]
    pub fn location(&self, table: &str) -> String {
        let query = format!(
            "SELECT LOCATION FROM SDS s JOIN TBLS t ON t.SD_ID = s.SD_ID JOIN DBS d ON d.DB_ID = t.DB_ID \
             WHERE d.NAME = '{}' AND TBL_NAME = '{table}'",
            self.name
        );
        self.warehouse.metastore(&query).remove(0)
    }

    /// The path of a table's folder, which must be on the local disk.
    #[track_caller]
    pub fn folder_of(&self, table: &str) -> std::path::PathBuf {
        self.location(table).strip_prefix("file:").unwrap().into()
    }

    /// The path of its folder. Its warehouse must keep its files on the local disk.
    pub fn folder(&self) -> std::path::PathBuf {
        self.warehouse
            .folder
            .join(format!("warehouse/{}.db", self.name))
    }
}

/// A replication of one database, or of one of its tables.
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

    /// From HDFS to the local disk, where a test can look at the target's files.
    pub fn to_disk(setup: &str) -> Self {
        Self::between(&SECOND, &FIRST, setup)
    }

    pub fn between(from: &'static Warehouse, to: &'static Warehouse, setup: &str) -> Self {
        let source = Database::create(from, "");
        source.sql(setup);
        Self::of(&source, to, "*")
    }

    pub fn of(source: &Database, to: &'static Warehouse, tables: &str) -> Self {
        let name = source.name.clone();
        let policy = format!("{name}.{tables}");
        let mut ferry =
            Ferry::new(&source.warehouse.url, &to.url).with_flags(&["--policy", &policy]);
        ferry.name = name.clone();
        ferry.environment = S3Server::shared().environment();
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

    /// The txn map as the target's metastore has it: each source and target transaction.
    pub fn mapped_txns(&self) -> Vec<(u64, u64)> {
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
        let target_txn = entry["target_txn"].as_u64().unwrap();
        assert_eq!(entry["policy"], self.policy);
        assert_eq!(entry["state"], "open");
        assert!(self.mapped_txns().contains(&(txn, target_txn)));
        assert!(self.target.warehouse.open_txns().contains(&target_txn));
        target_txn
    }

    #[track_caller]
    pub fn assert_matches(&self, source: &DatabaseFacts) {
        let differences = source.differences(&self.source, &self.target);
        assert!(
            differences.is_empty(),
            "the target (+) differs from the source (-):\n{}",
            differences.join("\n")
        );
    }

    #[track_caller]
    pub fn assert_equal(&self) {
        self.assert_matches(&DatabaseFacts::of(&self.source).unwrap());
    }

    /// Both the metastore and `status` have nothing left in the txn map.
    #[track_caller]
    pub fn assert_map_is_empty(&self) {
        assert_eq!(self.mapped_txns(), []);
        let listed = self.ferry.txn_map();
        assert!(listed.is_empty(), "{listed:?}");
    }

    /// The target equals the source, with nothing left in the txn map.
    #[track_caller]
    pub fn assert_settled(&self) {
        self.assert_equal();
        self.assert_map_is_empty();
    }

    /// Waits until a running txferry has made the target equal to the source.
    #[track_caller]
    pub fn settle(&self, runner: &mut Background, source: &DatabaseFacts) {
        wait_for("the target equals the source", || {
            assert!(runner.is_running(), "txferry ended:\n{}", runner.text());
            source.differences(&self.source, &self.target).is_empty()
        });
    }
}
