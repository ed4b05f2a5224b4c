//! One database, as PostgreSQL's own programs show it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::process::isolated;
use crate::run;

/// So that equal values print alike at both ends, and no statement hangs a test.
const PINNED: &str = "-c timezone=UTC -c datestyle=ISO -c intervalstyle=postgres -c extra_float_digits=3 \
    -c bytea_output=hex -c statement_timeout=2min";

const CONTENTS: &str = r"
    select case when relkind = 'S'
      then format('select %L, last_value, is_called from %s', c.oid::regclass, c.oid::regclass)
      else format($q$select %L, count(*), sum(('x' || left(md5(convert_to(row(t.*)::text, 'UTF8')), 15))::bit(60)::bigint)
                     from only %s t$q$, c.oid::regclass, c.oid::regclass) end
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'm', 'S') and relispopulated and relpersistence = 'p'
      and nspname not in ('pg_catalog', 'information_schema', 'txferry')
    order by convert_to(c.oid::regclass::text, 'UTF8') \gexec";

/// `pg_dump` prints nothing of an extension's tables, nor of what users have put on them.
const EXTENSIONS_TABLES: &str = "
    with member as (select objid as oid from pg_depend join pg_class c on c.oid = objid
                    where classid = 'pg_class'::regclass and deptype = 'e' and relkind in ('r', 'p'))
    select concat_ws(' ', oid::regclass, relowner::regrole, relrowsecurity, nullif(relacl, acldefault('r', relowner)))
      from pg_class join member using (oid)
    union all select concat_ws(' ', oid::regclass, attname, format_type(atttypid, atttypmod), attnotnull,
      (select pg_get_expr(adbin, adrelid) from pg_attrdef where (adrelid, adnum) = (attrelid, attnum)))
      from pg_attribute join member on oid = attrelid where attnum > 0 and not attisdropped
    union all select pg_get_indexdef(indexrelid) from pg_index join member on oid = indrelid
    union all select concat_ws(' ', conrelid::regclass, conname, pg_get_constraintdef(k.oid))
      from pg_constraint k join member m on m.oid = conrelid where contype <> 'n'
    union all select pg_get_triggerdef(t.oid) from pg_trigger t join member m on m.oid = tgrelid
      where not tgisinternal and tgname !~ '^txferry'
    union all select concat_ws(' ', polrelid::regclass, polname, pg_get_expr(polqual, polrelid))
      from pg_policy join member m on m.oid = polrelid
    order by 1";

const INSTALLED: &str = "select nspname from pg_namespace where nspname ~ '^txferry'
    union all select pubname from pg_publication union all select evtname from pg_event_trigger where evtname ~ '^txferry'
    union all select slot_name from pg_replication_slots where not temporary and database = current_database()
    union all select roname from pg_replication_origin union all select gid from pg_prepared_xacts order by 1";

#[derive(Clone, Debug)]
pub struct Database {
    pub url: String,
    pub name: String,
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

    pub fn try_sql(&self, script: &str) -> Result<String, String> {
        let outcome = run(self.psql(&["-f", "-"]).env("PGOPTIONS", PINNED), script);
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

    #[track_caller]
    pub fn holds(&self, query: &str) -> bool {
        self.sql(query) == "t"
    }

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

    /// The schema, then a count and a digest for each table, and each sequence's value.
    #[track_caller]
    pub fn visible(&self) -> Vec<String> {
        self.describe(true).unwrap()
    }

    /// As [`Database::visible`], without the schema.
    #[track_caller]
    pub fn contents(&self) -> Vec<String> {
        self.describe(false).unwrap()
    }

    fn describe(&self, with_schema: bool) -> Result<Vec<String>, String> {
        let mut lines = Vec::new();
        if with_schema {
            lines = self.schema()?;
            lines.extend(self.try_sql(EXTENSIONS_TABLES)?.lines().map(str::to_owned));
        }
        lines.extend(self.try_sql(CONTENTS)?.lines().map(str::to_owned));
        Ok(lines)
    }

    fn schema(&self) -> Result<Vec<String>, String> {
        let mut entries = self.dump_entries(&self.bin)?;
        entries.sort_unstable();
        let is_noise = |line: &&str| {
            line.is_empty()
                || ["--", "SET ", "\\restrict", "\\unrestrict"]
                    .iter()
                    .any(|start| line.starts_with(start))
                || (line.starts_with("ALTER TABLE ONLY ")
                    && line.ends_with(" REPLICA IDENTITY FULL;"))
        };
        let lines = entries.iter().flat_map(|entry| entry.lines().skip(1));
        Ok(lines
            .filter(|line| !is_noise(line))
            .map(str::to_owned)
            .collect())
    }

    /// What the `pg_dump` in `bin` prints of the schema, less what replication installs. Each entry
    /// starts with its name.
    fn dump_entries(&self, bin: &Path) -> Result<Vec<String>, String> {
        let flags = [
            "-s",
            "-E",
            "UTF8",
            "--no-publications",
            "--no-subscriptions",
            "-N",
            "txferry",
        ];
        let dump = run(
            &mut Self {
                bin: bin.to_owned(),
                ..self.clone()
            }
            .program("pg_dump", &flags),
            "",
        );
        if dump.code != Some(0) {
            return Err(dump.stderr);
        }
        let entries = dump.stdout.split("--\n-- Name: ").skip(1);
        Ok(entries
            .filter(|entry| !entry.split(';').next().unwrap().contains("txferry"))
            .map(str::to_owned)
            .collect())
    }

    /// The schema that `pg_dump` and `psql` would make of this one on another server, as that
    /// server prints it.
    fn schema_restored_beside(&self, other: &Database) -> Result<Vec<String>, String> {
        let entries = self.dump_entries(&other.bin)?;
        let lines = entries.iter().flat_map(|entry| entry.lines().skip(1));
        let lines: Vec<String> = lines
            .filter(|line| !line.starts_with("\\unrestrict"))
            .map(without_attver)
            .collect();
        let url = format!("{}/restored", other.url.rsplit_once('/').unwrap().0);
        let restored = Self {
            url,
            name: "restored".into(),
            ..other.clone()
        };
        other.try_sql("drop database if exists restored; create database restored")?;
        restored.try_sql(&format!(
            "set check_function_bodies = off; set search_path = '';\n{}",
            lines.join("\n")
        ))?;
        restored.schema()
    }
}

/// A `pg_dump` that is older than the column option `pg_attver` takes it for the user's, and no
/// server takes it back.
fn without_attver(line: &str) -> String {
    match line
        .split_once(" SET (")
        .filter(|_| line.contains("pg_attver="))
    {
        Some((head, options)) => {
            let options = options.trim_end_matches(");").split(", ");
            let own: Vec<&str> = options
                .filter(|option| !option.starts_with("pg_attver="))
                .collect();
            if own.is_empty() {
                format!("{head} RESET (pg_attver);")
            } else {
                format!("{head} SET ({});", own.join(", "))
            }
        }
        None => line.to_owned(),
    }
}

/// A line of a newer server's schema, less what an older source had nothing to say about.
fn without_novelties(line: &str, source_version: u32) -> String {
    let mut line = line.to_owned();
    if source_version < 17 {
        line = line.replace(
            "GRANT SELECT,INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE ON",
            "GRANT ALL ON",
        );
    }
    // From 18 on, a NOT NULL constraint has a name.
    let named = line
        .split_once(" CONSTRAINT ")
        .and_then(|(head, rest)| Some((head, rest.split_once(" NOT NULL")?)));
    match named {
        Some((head, (name, tail))) if source_version < 18 && !name.contains('(') => {
            format!("{head} NOT NULL{tail}")
        }
        _ => line,
    }
}

/// The lines of [`Database::visible`] that differ.
///
/// Versions print equal schemas differently, so across versions each is first restored on the
/// target's server.
pub fn differences(source: &Database, target: &Database) -> Result<Vec<String>, String> {
    let is_same_version = source.version == target.version;
    let (mut ours, mut theirs) = (
        source.describe(is_same_version)?,
        target.describe(is_same_version)?,
    );
    if !is_same_version && source.is_restorable && ours == theirs {
        let comparable = |lines: Vec<String>| {
            lines
                .iter()
                .map(|line| without_novelties(line, source.version))
                .collect()
        };
        (ours, theirs) = (
            comparable(source.schema_restored_beside(target)?),
            comparable(target.schema_restored_beside(target)?),
        );
    }
    let Some(first) =
        (0..ours.len().max(theirs.len())).find(|line| ours.get(*line) != theirs.get(*line))
    else {
        return Ok(Vec::new());
    };
    let only = |end: &str, these: &[String], those: &[String]| -> Vec<String> {
        these
            .iter()
            .filter(|line| !those.contains(line))
            .map(|line| format!("only on the {end}: {line:.160}"))
            .collect()
    };
    let first = format!(
        "first at {:?}, against {:?}",
        ours.get(first),
        theirs.get(first)
    );
    Ok([
        vec![first],
        only("source", &ours, &theirs),
        only("target", &theirs, &ours),
    ]
    .concat())
}

#[track_caller]
pub fn assert_equal(source: &Database, target: &Database) {
    let lines = differences(source, target).unwrap();
    assert!(
        lines.is_empty(),
        "the target differs from the source:\n{}",
        lines[..lines.len().min(16)].join("\n")
    );
}

/// A connection that stays open, to hold a transaction while something else happens.
#[derive(Debug)]
pub struct Session {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Session {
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
