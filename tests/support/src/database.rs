//! One database, as PostgreSQL's own programs show it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::process::isolated;
use crate::{run, wait_for};

/// Settings under which equal values print alike at both ends, and no statement hangs a test.
const PINNED: &str = "-c timezone=UTC -c datestyle=ISO -c intervalstyle=postgres \
    -c extra_float_digits=3 -c bytea_output=hex -c statement_timeout=2min";

const INSTALLED: &str = "
    select nspname from pg_namespace where nspname ~ '^txferry'
    union all select pubname from pg_publication
    union all select evtname from pg_event_trigger where evtname ~ '^txferry'
    union all select slot_name from pg_replication_slots
               where not temporary and database = current_database()
    union all select roname from pg_replication_origin
    union all select gid from pg_prepared_xacts
    order by 1";

/// A database on a test's server.
#[derive(Clone, Debug)]
pub struct Database {
    pub url: String,
    pub name: String,
    /// The server's major version.
    pub version: u32,
    /// Whether its `pg_dump` can be restored. If not, only its contents are compared across
    /// versions.
    pub is_restorable: bool,
    pub(crate) bin: PathBuf,
}

impl Database {
    /// The same database, reached as another role.
    pub fn as_role(&self, role: &str) -> Self {
        Self {
            url: self.url.replacen("//postgres@", &format!("//{role}@"), 1),
            ..self.clone()
        }
    }

    /// `psql`, `pgbench` or the like, aimed at this database.
    pub fn program(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = isolated(self.bin.join(name));
        command
            .args(arguments)
            .arg(&self.url)
            .env("PGCLIENTENCODING", "UTF8");
        command
    }

    /// A `psql` that prints bare rows and stops at the first error.
    pub fn psql(&self, arguments: &[&str]) -> Command {
        self.program(
            "psql",
            &[&["-XqAt", "-v", "ON_ERROR_STOP=1"], arguments].concat(),
        )
    }

    /// Runs a `psql` script. Gives a line for each row, with `|` between the columns.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        match self.try_sql(script) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {:.400}", script),
        }
    }

    /// As [`Database::sql`], but a failure gives `psql`'s error text.
    pub fn try_sql(&self, script: &str) -> Result<String, String> {
        self.run_script(script, PINNED)
    }

    /// As [`Database::try_sql`], without the start-up options that a pooler would refuse.
    pub fn try_sql_plainly(&self, script: &str) -> Result<String, String> {
        self.run_script(script, "")
    }

    fn run_script(&self, script: &str, options: &str) -> Result<String, String> {
        let outcome = run(self.psql(&["-f", "-"]).env("PGOPTIONS", options), script);
        if outcome.code == Some(0) {
            Ok(outcome.stdout.trim().to_owned())
        } else {
            Err(outcome.stderr)
        }
    }

    /// Runs a file as an application would, under the database's own settings.
    #[track_caller]
    pub fn file(&self, path: &Path) {
        run(&mut self.psql(&["-f", path.to_str().unwrap()]), "").succeeded();
    }

    /// Whether a query of one value gives true.
    #[track_caller]
    pub fn holds(&self, query: &str) -> bool {
        self.sql(query) == "t"
    }

    /// Waits until a query of one value gives true. `what` says in words what that means.
    #[track_caller]
    pub fn wait_until(&self, what: &str, query: &str) {
        wait_for(what, || self.holds(query));
    }

    /// Opens a connection that lasts until the result is dropped.
    pub fn session(&self) -> Session {
        let mut psql = self.psql(&[]);
        let mut child = psql
            .env("PGOPTIONS", PINNED)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Session {
            output: BufReader::new(child.stdout.take().unwrap()),
            child,
        }
    }

    /// The names of all that a replication installs or leaves pending.
    pub fn installed(&self) -> String {
        self.sql(INSTALLED)
    }
}

/// A connection that stays open, to hold a transaction while something else happens.
#[derive(Debug)]
pub struct Session {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Session {
    /// Runs a script, and waits for its rows.
    #[track_caller]
    pub fn sql(&mut self, script: &str) -> String {
        writeln!(
            self.child.stdin.as_mut().unwrap(),
            "{script};\n\\echo @done"
        )
        .unwrap();
        let mut text = String::new();
        while !text.ends_with("@done\n") {
            assert!(
                self.output.read_line(&mut text).unwrap() > 0,
                "psql ended during: {script:.400}"
            );
        }
        text.trim_end_matches("@done\n").trim().to_owned()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
