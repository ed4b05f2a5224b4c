//! What all objects have (a name, an owner, properties, a comment), and the kinds that are no table
//! or part of one.

use txferry_pgwire::{ident, literal};

use super::sql::{self, when};
use super::{Phase, Planner};
use crate::Record;
use crate::record::{Clause, Def, Sequence, Statement};

pub(super) fn is_public_schema(record: &Record) -> bool {
    record.def == Def::Schema && record.name == "public"
}

impl<'a> Planner<'a> {
    pub(super) fn rename(&mut self, old: &'a Record, new: &'a Record) {
        let keyword = &new.keyword;
        // A table takes its indexes and sequences with it.
        let follows = new.index().is_some()
            || old
                .sequence()
                .is_some_and(|sequence| sequence.owned_by.is_some());
        let renamed = old.name != new.name;
        let moved = old.schema != new.schema && !follows;
        let origin = self.before.origin(old);
        let rebuilt_with_origin = self
            .after
            .origin(new)
            .is_some_and(|origin| self.delta.rebuilt.contains_key(&origin.id));
        let called = |name: &str, schema| {
            let stage = Record {
                name: name.to_owned(),
                schema,
                schema_name: old.schema_name.clone(),
                ..new.clone()
            };
            sql::identity(self.after, &stage)
        };
        let to = |name: &str| format!("RENAME TO {}", ident(name));
        let steps = match &new.def {
            _ if !renamed && !moved => return,
            Def::DefaultPrivileges { .. } | Def::UserMapping => return,
            Def::Schema => {
                return self.emit(
                    Phase::Schemas,
                    format!("ALTER SCHEMA {} {}", ident(&old.name), to(&new.name)),
                );
            }
            Def::Check(_) | Def::Hook(_) if origin.is_some() => return,
            _ if rebuilt_with_origin => return,
            Def::Check(_) | Def::ForeignKey(_) => {
                let keyword = if sql::is_on_domain(self.after, new) {
                    "DOMAIN"
                } else {
                    "TABLE"
                };
                let whole = sql::whole(self.after, new);
                let from = ident(&old.name);
                let to = ident(&new.name);
                return self.emit(
                    Phase::Rename,
                    format!("ALTER {keyword} {whole} RENAME CONSTRAINT {from} TO {to}"),
                );
            }
            _ if !moved => vec![(called(&old.name, new.schema), to(&new.name))],
            _ => {
                let set_schema = format!(
                    "SET SCHEMA {}",
                    ident(self.after.schema_name(new).unwrap_or_default())
                );
                // Neither name need be free in both schemas.
                let spare = format!("txferry_moving_{}", new.id);
                match renamed {
                    false => vec![(called(&old.name, old.schema), set_schema)],
                    true => vec![
                        (called(&old.name, old.schema), to(&spare)),
                        (called(&spare, old.schema), set_schema),
                        (called(&spare, new.schema), to(&new.name)),
                    ],
                }
            }
        };
        for (identity, action) in steps {
            self.emit(
                Phase::Rename,
                format!("ALTER {keyword} {identity} {action}"),
            );
        }
    }

    pub(super) fn owner(&mut self, old: Option<&Record>, new: &Record) {
        let Some(owner) = new.owner.as_ref().filter(|_| !self.settings.roles.no_owner) else {
            return;
        };
        // An ordinary role can add its own function to an extension that it has created.
        let extension = self.after.extension_of(new).map(|extension| &extension.def);
        let is_creators = matches!(
            extension,
            Some(Def::Extension { creator: Some(creator), .. }) if creator == owner
        );
        if old.is_none() && !new.has_users_access() && !is_creators && !self.describing {
            return;
        }
        let follows = new.sequence().is_some_and(|sequence| sequence.identity)
            || old
                .and_then(Record::sequence)
                .is_some_and(|sequence| sequence.owned_by.is_some());
        if !follows && old.is_none_or(|old| old.owner != new.owner || old.id != new.id) {
            let mut sql = format!(
                "ALTER {} OWNER TO {}",
                self.reference(new),
                sql::role(self.after, owner)
            );
            if matches!(
                new.keyword.as_str(),
                "FOREIGN DATA WRAPPER" | "EVENT TRIGGER"
            ) && !self.describing
            {
                sql = self.to_former_superuser(new, owner, &sql);
            } else if self.is_first_copy && !self.describing {
                sql = self.with_create_lent(new, owner, sql);
            }
            self.emit_unconfined(phase_of(new), sql);
        }
    }

    /// An ordinary role can give an object only to one who may create in its schema, and a first
    /// copy grants that last of all. So the privilege is lent for this statement.
    fn with_create_lent(&self, object: &Record, owner: &str, statement: String) -> String {
        let schema = object.schema.and_then(|id| self.after.get(id));
        let is_anothers = |schema: &&Record| schema.owner.as_deref() != Some(owner);
        let Some(schema) = schema
            .filter(is_anothers)
            .filter(|schema| super::access::lets_others_create(schema))
        else {
            return statement;
        };
        let (role, name) = (sql::role(self.after, owner), ident(&schema.name));
        let give = sql::execute(&statement);
        let lend = sql::execute(&format!("GRANT CREATE ON SCHEMA {name} TO {role}"));
        let take_back = sql::execute(&format!("REVOKE CREATE ON SCHEMA {name} FROM {role}"));
        sql::block(&format!(
            "IF pg_catalog.current_setting('is_superuser') = 'on' \
             OR pg_catalog.has_schema_privilege({}, {}, 'CREATE') THEN {give} \
             ELSE {lend} {give} {take_back} END IF;",
            literal(self.settings.roles.on_target(owner)),
            literal(&schema.name)
        ))
    }

    /// Only a superuser can be given such an object, but it stays with a role that ceases to be
    /// one. So the role is made one for that statement, which no other session can see. Where
    /// that is not allowed, the difference is named.
    fn to_former_superuser(&self, object: &Record, owner: &str, statement: &str) -> String {
        let make = |attribute: &str| {
            sql::execute(&format!(
                "ALTER ROLE {} {attribute}",
                sql::role(self.after, owner)
            ))
        };
        let warning = sql::warn(
            &self.label(object),
            " keeps another owner on the target (%)",
            &["SQLERRM"],
        );
        let give = sql::execute(statement);
        let raise = make("SUPERUSER");
        let lower = make("NOSUPERUSER");
        let role = literal(self.settings.roles.on_target(owner));
        sql::block(&format!(
            "IF (SELECT NOT rolsuper FROM pg_catalog.pg_roles WHERE rolname = {role}) \
             AND pg_catalog.current_setting('is_superuser') = 'on' THEN {raise} {give} {lower} \
             ELSE {give} END IF; \
             EXCEPTION WHEN insufficient_privilege THEN {warning}"
        ))
    }

    pub(super) fn properties(&mut self, old: Option<&Record>, new: &Record) {
        let alter = format!("ALTER {}", self.reference(new));
        let inline = new.index().is_some_and(|index| index.constraint.is_none())
            || new.relkind() == Some('v');
        let storage = old
            .or(inline.then_some(new))
            .map_or(&[][..], |old| &old.storage);
        let options = old.and_then(|old| sql::options_clause(&old.options, &new.options));
        for clause in sql::storage_clauses(storage, &new.storage)
            .into_iter()
            .chain(options)
        {
            self.emit(Phase::Define, format!("{alter} {clause}"));
        }
        let may_exist = new.keyword == "TEXT SEARCH DICTIONARY" && self.may_be_done_by_script(new);
        let known: &[Clause] = old.map_or(&[], |old| &old.clauses);
        for gone in known
            .iter()
            .filter(|known| new.clauses.iter().all(|clause| clause.key != known.key))
        {
            if let Some(unset) = &gone.unset {
                self.emit(phase_of(new), format!("{alter} {unset}"));
            }
        }
        for clause in new
            .clauses
            .iter()
            .filter(|clause| old.is_some() || !clause.inline || may_exist)
        {
            if !known
                .iter()
                .any(|known| known.key == clause.key && (clause.fixed || known.set == clause.set))
            {
                // A wrapper's validator may be newer than options that it would refuse.
                let is_late =
                    clause.late || (self.is_first_copy && new.keyword == "FOREIGN DATA WRAPPER");
                self.emit(
                    if is_late {
                        Phase::Defaults
                    } else {
                        phase_of(new)
                    },
                    format!("{alter} {}", clause.set),
                );
            }
        }
    }

    pub(super) fn comment(&mut self, reference: &str, old: Option<&String>, new: Option<&String>) {
        if old != new {
            let text = new.map_or("NULL".to_owned(), |text| literal(text));
            let sql = format!("COMMENT ON {reference} IS {text}");
            let phase = self
                .subject
                .map_or(Phase::Finish, |record| phase_of(record).max(Phase::Finish));
            match self
                .subject
                .is_some_and(|record| record.keyword == "EXTENSION")
            {
                true => self.emit(phase, sql::tolerant(&sql, "insufficient_privilege")),
                false => self.emit(phase, sql),
            }
        }
    }

    pub(super) fn schema(&mut self, old: Option<&Record>, new: &Record) {
        if old.is_none() {
            self.emit(
                Phase::Schemas,
                format!("CREATE SCHEMA IF NOT EXISTS {}", ident(&new.name)),
            );
            if is_public_schema(new) && new.comment.is_none() {
                self.emit(Phase::Finish, "COMMENT ON SCHEMA public IS NULL".to_owned());
            }
        }
    }

    pub(super) fn enumeration(
        &mut self,
        old: Option<&Record>,
        new: &Record,
        labels: &[(u32, String)],
    ) {
        let name = self.name(new);
        let Some(Def::Enum { labels: known, .. }) = old.map(|old| &old.def) else {
            let labels = sql::list(labels.iter().map(|(_, label)| literal(label)));
            return self.emit(
                Phase::Define,
                format!("CREATE TYPE {name} AS ENUM ({labels})"),
            );
        };
        for (at, (oid, label)) in labels.iter().enumerate() {
            let label_sql = literal(label);
            let action = match known.iter().find(|known| known.0 == *oid) {
                Some((_, former)) if former == label => continue,
                Some((_, former)) if self.is_shared(new) => {
                    let sql = format!(
                        "ALTER TYPE {name} RENAME VALUE {} TO {label_sql}",
                        literal(former)
                    );
                    self.emit(
                        Phase::Define,
                        sql::tolerant(&sql, "invalid_parameter_value"),
                    );
                    continue;
                }
                Some((_, former)) => format!("RENAME VALUE {} TO {label_sql}", literal(former)),
                None => {
                    let next = labels[at..]
                        .iter()
                        .find_map(|later| known.iter().find(|known| known.0 == later.0));
                    format!(
                        "ADD VALUE IF NOT EXISTS {label_sql}{}",
                        sql::prefixed(" BEFORE ", next.map(|l| literal(&l.1)).as_ref())
                    )
                }
            };
            self.emit(Phase::Define, format!("ALTER TYPE {name} {action}"));
        }
    }

    pub(super) fn sequence(&mut self, old: Option<&Record>, new: &Record, sequence: &Sequence) {
        let (
            name,
            Sequence {
                type_name,
                parameters,
                ..
            },
        ) = (self.name(new), sequence);
        let former = old.and_then(Record::sequence);
        let owner = sequence.owned_by.and_then(|(table, attnum)| {
            let table = self.after.get(table)?;
            Some((table, table.relation()?.column(attnum)?))
        });
        let mut unlogged = former.is_some_and(|former| former.unlogged);
        match (former, owner) {
            (None, Some((table, column))) if sequence.identity => {
                let kind = super::columns::identity_kind(column);
                let identity =
                    format!("GENERATED {kind} AS IDENTITY (SEQUENCE NAME {name} {parameters})");
                self.emit(
                    Phase::Define,
                    format!(
                        "ALTER TABLE {} ALTER {} ADD {identity}",
                        self.name(table),
                        ident(&column.name)
                    ),
                );
                if *type_name != column.type_name {
                    self.emit(
                        Phase::Define,
                        format!("ALTER SEQUENCE {name} AS {type_name} {parameters}"),
                    );
                }
                unlogged = table.relation().is_some_and(|relation| relation.unlogged);
            }
            (None, _) => self.emit(
                Phase::Define,
                format!("CREATE SEQUENCE {name} AS {type_name} {parameters}"),
            ),
            (Some(former), _)
                if (&former.type_name, &former.parameters) != (type_name, parameters) =>
            {
                // The target's value may lie outside the new bounds. The source's own arrives with
                // the other sequences.
                let alter = format!("ALTER SEQUENCE {name} AS {type_name} {parameters}");
                let keep = sql::execute(&alter);
                let restart = sql::execute(&format!("{alter} RESTART"));
                self.emit(
                    Phase::Define,
                    sql::block(&format!(
                        "{keep} EXCEPTION WHEN invalid_parameter_value THEN {restart}"
                    )),
                );
            }
            _ => {}
        }
        if unlogged != sequence.unlogged && self.settings.target_version >= 15 {
            self.emit(
                Phase::Defaults,
                format!(
                    "ALTER SEQUENCE {name} SET {}LOGGED",
                    when(sequence.unlogged, "UN")
                ),
            );
        }
        if !sequence.identity && former.and_then(|former| former.owned_by) != sequence.owned_by {
            let column = owner
                .map(|(table, column)| format!("{}.{}", self.name(table), ident(&column.name)));
            self.emit(
                Phase::Defaults,
                format!(
                    "ALTER SEQUENCE {name} OWNED BY {}",
                    column.as_deref().unwrap_or("NONE")
                ),
            );
        }
    }

    pub(super) fn user_mapping(&mut self, old: Option<&Record>, new: &Record) {
        // The target may have a password of its own.
        let shown = new
            .options
            .iter()
            .filter(|option| !self.describing || !option.contains("password"));
        let options = sql::initial_options(&shown.cloned().collect::<Vec<_>>());
        if old.is_none() {
            self.emit(
                Phase::Define,
                format!("CREATE {}{options}", self.reference(new)),
            );
        }
    }

    pub(super) fn statement(&mut self, old: Option<&Record>, new: &Record, statement: &Statement) {
        let known = old.and_then(Record::statement);
        // A shell would be made before the extension, and stand in its script's way.
        if statement.shell && self.may_be_done_by_script(new) {
            return;
        }
        if known.is_none() && (statement.shell || statement.unfinished) {
            self.emit(Phase::Shells, format!("CREATE TYPE {}", self.name(new)));
        }
        let due = known.is_none_or(|known| {
            known.unfinished || (statement.replaces && known.sql != statement.sql)
        });
        if due && !statement.unfinished {
            let sql = format!("{}{}", statement.sql, sql::initial_options(&new.options));
            let sql = if known.is_some() {
                self.keeping_search_path(new, self.confine(phase_of(new), sql))
            } else {
                sql
            };
            self.emit(phase_of(new), sql);
        }
    }
}

fn phase_of(record: &Record) -> Phase {
    if record.keyword == "EVENT TRIGGER" {
        Phase::Last
    } else {
        Phase::Define
    }
}
