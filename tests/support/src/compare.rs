//! Compares two databases through `pg_dump` and `psql` alone.

use std::path::Path;

use crate::{Database, run};

/// A row count and a digest of each table, and the value of each sequence.
const CONTENTS: &str = r"
    select case when relkind = 'S'
      then format('select %L, last_value, is_called from %s', c.oid::regclass, c.oid::regclass)
      else format($q$
        select %L, count(*),
               sum(('x' || left(md5(convert_to(row(t.*)::text, 'UTF8')), 15))::bit(60)::bigint)
        from only %s t$q$, c.oid::regclass, c.oid::regclass) end
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'm', 'S') and relispopulated and relpersistence = 'p'
      and nspname not in ('pg_catalog', 'information_schema', 'txferry')
    order by convert_to(c.oid::regclass::text, 'UTF8') \gexec";

/// `pg_dump` prints nothing of an extension's tables, nor of what users have put on them.
const EXTENSIONS_TABLES: &str = "
    with member as (
      select objid as oid from pg_depend join pg_class c on c.oid = objid
      where classid = 'pg_class'::regclass and deptype = 'e' and relkind in ('r', 'p'))
    select concat_ws(' ', oid::regclass, relowner::regrole, relrowsecurity,
                     nullif(relacl, acldefault('r', relowner)))
      from pg_class join member using (oid)
    union all
    select concat_ws(' ', oid::regclass, attname, format_type(atttypid, atttypmod), attnotnull,
                     (select pg_get_expr(adbin, adrelid) from pg_attrdef
                      where (adrelid, adnum) = (attrelid, attnum)))
      from pg_attribute join member on oid = attrelid where attnum > 0 and not attisdropped
    union all
    select pg_get_indexdef(indexrelid) from pg_index join member on oid = indrelid
    union all
    select concat_ws(' ', conrelid::regclass, conname, pg_get_constraintdef(k.oid))
      from pg_constraint k join member m on m.oid = conrelid where contype <> 'n'
    union all
    select pg_get_triggerdef(t.oid) from pg_trigger t join member m on m.oid = tgrelid
      where not tgisinternal and tgname !~ '^txferry'
    union all
    select concat_ws(' ', polrelid::regclass, polname, pg_get_expr(polqual, polrelid))
      from pg_policy join member m on m.oid = polrelid
    order by 1";

/// Lines that describe a database, or the error text of the program that could not read it.
type Description = Result<Vec<String>, String>;

impl Database {
    /// The schema, then a count and a digest for each table, and each sequence's value.
    #[track_caller]
    pub fn visible(&self) -> Vec<String> {
        self.try_visible().unwrap()
    }

    /// As [`Database::visible`], without the schema.
    #[track_caller]
    pub fn contents(&self) -> Vec<String> {
        self.lines_of(CONTENTS).unwrap()
    }

    fn try_visible(&self) -> Description {
        let mut lines = self.schema()?;
        lines.extend(self.lines_of(EXTENSIONS_TABLES)?);
        lines.extend(self.lines_of(CONTENTS)?);
        Ok(lines)
    }

    fn lines_of(&self, query: &str) -> Description {
        Ok(self.try_sql(query)?.lines().map(str::to_owned).collect())
    }

    /// The statements of `pg_dump`, in the order of their objects' names.
    fn schema(&self) -> Description {
        let mut entries = self.dump_entries(&self.bin)?;
        entries.sort_unstable();
        Ok(statement_lines(&entries)
            .filter(|line| !is_noise(line))
            .map(str::to_owned)
            .collect())
    }

    /// What the `pg_dump` in `bin` prints of the schema, less what replication installs. Each entry
    /// starts with its name.
    fn dump_entries(&self, bin: &Path) -> Description {
        let flags = [
            "-s",
            "-E",
            "UTF8",
            "--no-publications",
            "--no-subscriptions",
            "-N",
            "txferry",
        ];
        let database = Self {
            bin: bin.to_owned(),
            ..self.clone()
        };
        let dump = run(&mut database.program("pg_dump", &flags), "");
        if dump.code != Some(0) {
            return Err(dump.stderr);
        }
        let entries = dump.stdout.split("--\n-- Name: ").skip(1);
        Ok(entries
            .filter(|entry| !entry.split("; Type: ").next().unwrap().contains("txferry"))
            .map(str::to_owned)
            .collect())
    }

    /// The schema that `pg_dump` and `psql` would make of this one on the server of `other`, as
    /// that server prints it.
    fn schema_restored_beside(&self, other: &Database) -> Description {
        let entries = self.dump_entries(&other.bin)?;
        let lines: Vec<String> = statement_lines(&entries)
            .filter(|line| !line.starts_with("\\unrestrict"))
            .map(without_attver)
            .collect();
        let (server, _) = other.url.rsplit_once('/').unwrap();
        let restored = Self {
            url: format!("{server}/restored"),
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

/// The lines of a dump's entries, less the first of each, which is its name.
fn statement_lines(entries: &[String]) -> impl Iterator<Item = &str> {
    entries.iter().flat_map(|entry| entry.lines().skip(1))
}

/// Whether a line of a dump says nothing about the schema, or sets the replica identity that
/// txferry gives to a source's table without a key.
fn is_noise(line: &str) -> bool {
    let starts = ["--", "SET ", "\\restrict", "\\unrestrict"];
    line.is_empty()
        || starts.iter().any(|start| line.starts_with(start))
        || (line.starts_with("ALTER TABLE ONLY ") && line.ends_with(" REPLICA IDENTITY FULL;"))
}

/// Takes the column option `pg_attver` out of a dump's line. The server keeps that option for
/// itself and refuses to have it set, but a `pg_dump` that is older than the option prints it.
fn without_attver(line: &str) -> String {
    if !line.contains("pg_attver=") {
        return line.to_owned();
    }
    let Some((head, options)) = line.split_once(" SET (") else {
        return line.to_owned();
    };
    let others: Vec<&str> = options
        .trim_end_matches(");")
        .split(", ")
        .filter(|option| !option.starts_with("pg_attver="))
        .collect();
    if others.is_empty() {
        format!("{head} RESET (pg_attver);")
    } else {
        format!("{head} SET ({});", others.join(", "))
    }
}

/// A line of a newer server's schema, less the features that the source's version does not have.
fn without_newer_features(line: &str, source_version: u32) -> String {
    let mut line = line.to_owned();
    // From 17 on, ALL includes the privilege MAINTAIN.
    if source_version < 17 {
        line = line.replace(
            "GRANT SELECT,INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE ON",
            "GRANT ALL ON",
        );
    }
    // From 18 on, a NOT NULL constraint has a name.
    if source_version < 18
        && let Some((head, rest)) = line.split_once(" CONSTRAINT ")
        && let Some((name, tail)) = rest.split_once(" NOT NULL")
        && !name.contains('(')
    {
        return format!("{head} NOT NULL{tail}");
    }
    line
}

/// The lines of [`Database::visible`] that differ.
///
/// Versions print equal schemas differently, so across versions each is first restored on the
/// target's server.
pub fn differences(source: &Database, target: &Database) -> Result<Vec<String>, String> {
    if source.version == target.version {
        return Ok(compare(&source.try_visible()?, &target.try_visible()?));
    }
    let in_contents = compare(&source.lines_of(CONTENTS)?, &target.lines_of(CONTENTS)?);
    if !in_contents.is_empty() || !source.is_restorable {
        return Ok(in_contents);
    }
    let restored_schema = |database: &Database| -> Description {
        let lines = database.schema_restored_beside(target)?;
        Ok(lines
            .iter()
            .map(|line| without_newer_features(line, source.version))
            .collect())
    };
    Ok(compare(
        &restored_schema(source)?,
        &restored_schema(target)?,
    ))
}

/// The first place where two descriptions differ, and then the lines that only one of them has.
fn compare(source: &[String], target: &[String]) -> Vec<String> {
    let length = source.len().max(target.len());
    let Some(first) = (0..length).find(|line| source.get(*line) != target.get(*line)) else {
        return Vec::new();
    };
    let mut report = vec![format!(
        "first at {:?}, against {:?}",
        source.get(first),
        target.get(first)
    )];
    for line in source.iter().filter(|line| !target.contains(line)) {
        report.push(format!("only on the source: {line:.160}"));
    }
    for line in target.iter().filter(|line| !source.contains(line)) {
        report.push(format!("only on the target: {line:.160}"));
    }
    report
}

/// Fails the test, with the first few differences, unless the databases are equal.
#[track_caller]
pub fn assert_equal(source: &Database, target: &Database) {
    let lines = differences(source, target).unwrap();
    assert!(
        lines.is_empty(),
        "the target differs from the source:\n{}",
        lines[..lines.len().min(16)].join("\n")
    );
}
