//! PostgreSQL servers. Starting one takes a second, so each is lent to one test after another, and
//! cleaned in between.

use std::path::PathBuf;

use parking_lot::Mutex;
use txferry_pgserver::Server;

use crate::{Database, tool};

/// The servers that no test holds at present.
static IDLE: Mutex<Vec<(Version, Server)>> = Mutex::new(Vec::new());

/// Removes all that a test has made. The last statement fails if the test used `ALTER SYSTEM`.
const CLEAN_UP: &str = r"
    select count(pg_terminate_backend(pid, 5000)) from pg_stat_activity
     where pid <> pg_backend_pid() and backend_type in ('client backend', 'walsender');
    select format('drop database %I with (force)', datname) from pg_database
     where datname !~ '^(postgres|template.)$' \gexec
    select format('drop role %I', rolname) from pg_roles where rolname !~ '^(postgres$|pg_)' \gexec
    select count(pg_drop_replication_slot(slot_name)) from pg_replication_slots;
    select count(pg_replication_origin_drop(roname)) from pg_replication_origin;
    select 1 / (count(*) = 0)::int from pg_file_settings where sourcefile ~ 'auto';";

/// Which PostgreSQL a server runs.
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
    /// `Usual` or `Newest`, chosen by the running test's name so that the suite uses both.
    /// `TEST_PG` overrides the choice.
    pub fn of_this_test() -> Self {
        let thread = std::thread::current();
        let test_name = thread.name().unwrap_or_default();
        Self::of_turn(test_name.bytes().map(usize::from).sum())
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

    /// The folder of this version's programs.
    pub fn bin(self) -> PathBuf {
        let bin = match self {
            Self::Usual => return txferry_pgserver::programs().unwrap(),
            Self::Newest => match std::env::var_os("PG18_BIN") {
                Some(bin) => PathBuf::from(bin),
                None => tool("postgresql-18/bin"),
            },
            Self::Major(major) => {
                let debian = tool(&format!("debian/usr/lib/postgresql/{major}/bin"));
                if debian.exists() {
                    debian
                } else {
                    tool(&format!("postgresql-{major}/bin"))
                }
            }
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
    /// The version under which the server goes back among the idle ones. `None` if it is private.
    lent_as: Option<Version>,
}

impl Cluster {
    /// A server with the default settings. Change them only by `ALTER SYSTEM`, after which it is
    /// not lent again.
    pub fn lease(version: Version) -> Self {
        let server = match take_idle(version) {
            Some(server) => server,
            None => Server::start_from(&version.bin(), &[]).unwrap(),
        };
        Self {
            server: Some(server),
            lent_as: Some(version),
        }
    }

    /// A new server, which no other test will get.
    pub fn private(version: Version, settings: &[(&str, &str)]) -> Self {
        Self::own(Server::start_from(&version.bin(), settings).unwrap())
    }

    pub(crate) fn own(server: Server) -> Self {
        Self {
            server: Some(server),
            lent_as: None,
        }
    }

    /// Starts the server again on the same port, crashing it first if it is up.
    ///
    /// PostgreSQL fails its first recovery with "File exists" if the crash has lost the rollback of
    /// a transaction that made an unlogged table. The second recovery succeeds.
    pub fn restart(&self) -> Result<(), impl std::fmt::Debug> {
        let server: &Server = self;
        server.restart().or_else(|_| server.restart())
    }

    /// A handle on a database of this server, which need not exist yet.
    pub fn database(&self, name: &str) -> Database {
        Database {
            url: self.url(name),
            name: name.to_owned(),
            bin: self.bin().to_owned(),
            version: self.version(),
            is_restorable: true,
        }
    }

    /// The database `postgres`.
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

    /// How much WAL the server has written in all.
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
        let Some(version) = self.lent_as else {
            return;
        };
        if std::thread::panicking() {
            return;
        }
        // A server that cannot be cleaned, for instance because of a prepared transaction, is
        // thrown away.
        let is_clean = self.admin().try_sql(CLEAN_UP).is_ok();
        if is_clean && let Some(server) = self.server.take() {
            IDLE.lock().push((version, server));
        }
    }
}

fn take_idle(version: Version) -> Option<Server> {
    let mut idle = IDLE.lock();
    let place = idle.iter().position(|(other, _)| *other == version)?;
    let (_, server) = idle.swap_remove(place);
    Some(server)
}
