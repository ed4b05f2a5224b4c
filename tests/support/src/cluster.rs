//! PostgreSQL servers, lent to one test at a time and swept in between, because starting one takes
//! a second.

use std::path::PathBuf;
use std::sync::Mutex;

use txferry_pgserver::Server;

use crate::{Database, tool};

static IDLE: Mutex<Vec<(Version, Server)>> = Mutex::new(Vec::new());

const SWEEP: &str = r"
    select count(pg_terminate_backend(pid, 5000)) from pg_stat_activity
     where pid <> pg_backend_pid() and backend_type in ('client backend', 'walsender');
    select format('drop database %I with (force)', datname) from pg_database where datname !~ '^(postgres|template.)$' \gexec
    select format('drop role %I', rolname) from pg_roles where rolname !~ '^(postgres$|pg_)' \gexec
    select count(pg_drop_replication_slot(slot_name)) from pg_replication_slots;
    select count(pg_replication_origin_drop(roname)) from pg_replication_origin;
    select 1 / (count(*) = 0)::int from pg_file_settings where sourcefile ~ 'auto';";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// `PG_BIN`, which `scripts/test` sets to the newest release among the system's packages.
    Usual,
    /// 18: `PG18_BIN`, or else the one that `scripts/test` installs.
    Newest,
    /// This major version, as `scripts/test-versions` installs it.
    Major(u32),
}

impl Version {
    /// One of the first two, by the running test's name, so that the suite uses both. `TEST_PG`
    /// chooses another.
    pub fn of_this_test() -> Self {
        Self::of_turn(
            std::thread::current()
                .name()
                .unwrap_or_default()
                .bytes()
                .map(usize::from)
                .sum(),
        )
    }

    /// As [`Version::of_this_test`], for a test that takes them in turns.
    pub fn of_turn(turn: usize) -> Self {
        Self::ends_of_turn(turn)[0]
    }

    /// The versions of a source and a target. They differ if `TEST_PG` is a pair, such as `15-18`.
    pub fn ends_of_turn(turn: usize) -> [Self; 2] {
        let Ok(chosen) = std::env::var("TEST_PG") else {
            return [[Self::Usual, Self::Newest][turn % 2]; 2];
        };
        let (source, target) = chosen.split_once('-').unwrap_or((&chosen, &chosen));
        [source, target].map(|name| match name {
            "usual" => Self::Usual,
            "newest" | "18" => Self::Newest,
            _ => Self::Major(
                name.parse()
                    .expect("TEST_PG is usual, newest, a major version, or a pair such as 15-18"),
            ),
        })
    }

    pub fn bin(self) -> PathBuf {
        let bin = match self {
            Self::Usual => return txferry_pgserver::programs().unwrap(),
            Self::Newest => std::env::var_os("PG18_BIN")
                .map_or_else(|| tool("postgresql-18/bin"), PathBuf::from),
            Self::Major(major) => Some(tool(&format!("debian/usr/lib/postgresql/{major}/bin")))
                .filter(|debian| debian.exists())
                .unwrap_or_else(|| tool(&format!("postgresql-{major}/bin"))),
        };
        assert!(
            bin.join("initdb").exists(),
            "{} has no server: run scripts/test or scripts/test-versions",
            bin.display()
        );
        bin
    }
}

/// A [`Server`] that one test has to itself.
#[derive(Debug)]
pub struct Cluster {
    server: Option<Server>,
    /// Whether, and as what, it is lent again.
    lent_as: Option<Version>,
}

impl Cluster {
    /// A server with the default settings. Change them only by `ALTER SYSTEM`, after which it is
    /// not lent again.
    pub fn lease(version: Version) -> Self {
        let mut idle = IDLE.lock().unwrap();
        let server = idle
            .iter()
            .position(|(idle, _)| *idle == version)
            .map(|place| idle.swap_remove(place).1);
        drop(idle);
        let server = server.unwrap_or_else(|| Server::start_from(&version.bin(), &[]).unwrap());
        Self {
            server: Some(server),
            lent_as: Some(version),
        }
    }

    /// A new server, which no other test will get.
    pub fn private(version: Version, settings: &[(&str, &str)]) -> Self {
        Self {
            server: Some(Server::start_from(&version.bin(), settings).unwrap()),
            lent_as: None,
        }
    }

    pub fn database(&self, name: &str) -> Database {
        Database {
            url: self.url(name),
            name: name.to_owned(),
            bin: self.bin().to_owned(),
            version: self.version(),
            is_restorable: true,
        }
    }

    pub fn admin(&self) -> Database {
        self.database("postgres")
    }

    /// Makes an empty database, in place of any of that name. `options` are those of `CREATE
    /// DATABASE`.
    #[track_caller]
    pub fn create(&self, name: &str, options: &str) -> Database {
        self.admin().sql(&format!(
            r#"drop database if exists "{name}" with (force); create database "{name}" {options}"#
        ));
        self.database(name)
    }

    pub fn wal_bytes(&self) -> u64 {
        self.admin()
            .sql("select pg_current_wal_insert_lsn() - '0/0'")
            .parse()
            .unwrap()
    }
}

impl std::ops::Deref for Cluster {
    type Target = Server;

    fn deref(&self) -> &Server {
        self.server.as_ref().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // A server that cannot be swept, for instance because of a prepared transaction, is thrown
        // away.
        if let Some(version) = self.lent_as.filter(|_| !std::thread::panicking())
            && self.admin().try_sql(SWEEP).is_ok()
        {
            IDLE.lock()
                .unwrap()
                .extend(self.server.take().map(|server| (version, server)));
        }
    }
}
