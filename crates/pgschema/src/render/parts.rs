//! The parts of a table: indexes, constraints, triggers, rules and policies.
//!
//! The server copies a parent's checks, foreign keys and triggers to its children, so such copies
//! are not made here. Indexes are: each is built on its own table under its own name, and then
//! attached.

use txferry_core::ObjectId;
use txferry_pgwire::{ident, literal};

use super::sql::{self, prefixed, when};
use super::validity::MAY_MARK;
use super::{Phase, Planner, confine};
use crate::record::{Check, ForeignKey, Hook, Index, Policy};
use crate::{Record, Schema};

/// SQL that disables the chosen triggers and rules which fire for a replica too, and SQL that
/// restores them.
pub(crate) fn silence(
    schema: &Schema,
    table: ObjectId,
    chosen: impl Fn(&Record) -> bool,
) -> (Vec<String>, Vec<String>) {
    let hooks = schema
        .parts(table)
        .filter_map(|part| Some((part, part.hook()?.enabled)));
    let firing = hooks.filter(|(part, enabled)| matches!(enabled, 'A' | 'R') && chosen(part));
    firing
        .map(|(part, enabled)| (enable(schema, part, 'D'), enable(schema, part, enabled)))
        .unzip()
}

/// A domain checks each value that is read in, so one that its NOT VALID check rejects could not be
/// loaded. The definition is kept in a setting meanwhile, since the record's may name a function
/// that has been renamed.
pub(crate) fn lift_domain_checks(schema: &Schema, table: ObjectId) -> Vec<(String, String)> {
    let domains = schema
        .types_within(table)
        .into_iter()
        .filter(|record| record.keyword == "DOMAIN");
    let checks = domains
        .flat_map(|domain| schema.parts(domain.id))
        .filter(|part| part.check().is_some_and(|c| c.not_valid));
    let lift = |check: &Record| {
        let domain = sql::whole(schema, check);
        let name = ident(&check.name);
        let setting = format!("'txferry.check_{}'", check.id);
        let row = format!(
            "FROM pg_catalog.pg_constraint WHERE contypid = \
             {}::pg_catalog.regtype::pg_catalog.oid AND conname = {}",
            literal(&domain),
            literal(&check.name)
        );
        let drop = sql::execute(&format!(
            "ALTER DOMAIN {domain} DROP CONSTRAINT IF EXISTS {name}"
        ));
        let add = literal(&format!("ALTER DOMAIN {domain} ADD CONSTRAINT {name} "));
        let comment = |text: &str| {
            sql::execute(&format!(
                "COMMENT ON {} IS {}",
                sql::reference(schema, check),
                literal(text)
            ))
        };
        let comment = check.comment.as_deref().map(comment).unwrap_or_default();
        let add = format!("{add} || pg_catalog.current_setting({setting})");
        let definition = check.check().map_or("", |check| &check.sql);
        let add = if schema.parses_code(check, definition) {
            confine::confined(schema, check, &add, &schema.runner_of(check), false)
        } else {
            format!("EXECUTE {add};")
        };
        (
            sql::block(&format!(
                "PERFORM pg_catalog.set_config({setting}, pg_catalog.pg_get_constraintdef(oid), \
                 true) {row}; {drop}"
            )),
            sql::block(&format!(
                "IF NOT EXISTS (SELECT {row}) THEN {add} {comment} END IF;"
            )),
        )
    };
    checks.map(lift).collect()
}

fn enable(schema: &Schema, hook: &Record, enabled: char) -> String {
    let verb = match enabled {
        'D' => "DISABLE",
        'A' => "ENABLE ALWAYS",
        'R' => "ENABLE REPLICA",
        _ => "ENABLE",
    };
    format!(
        "ALTER TABLE ONLY {} {verb} {} {}",
        sql::whole(schema, hook),
        hook.keyword,
        ident(&hook.name)
    )
}

fn deferral(deferrable: bool, deferred: bool) -> String {
    format!(
        "{}DEFERRABLE INITIALLY {}",
        when(!deferrable, "NOT "),
        if deferred { "DEFERRED" } else { "IMMEDIATE" }
    )
}

impl<'a> Planner<'a> {
    fn table_links_late(&self, part: &Record) -> bool {
        part.parent
            .and_then(|table| self.after.get(table))
            .is_some_and(|table| self.links_late(table))
    }

    /// An index's table, if its replica identity is an index that has no record.
    fn table_without_identity_index(&self, index: &Record) -> Option<&'a Record> {
        let table = self.after.get(index.parent?)?;
        let is_identity = |part: &Record| part.index().is_some_and(|index| index.identity);
        let lacks_it =
            table.relation()?.identity == 'i' && !self.after.parts(table.id).any(is_identity);
        lacks_it.then_some(table)
    }

    pub(super) fn index(&mut self, old: Option<&Record>, new: &Record, index: &Index) {
        let table = sql::whole(self.after, new);
        let name = ident(&new.name);
        let alter = format!("ALTER TABLE ONLY {table}");
        let known = old.and_then(Record::index);
        // Rebuilding a partitioned index completes it.
        let origins = self.after.closure(new.id, |index| {
            self.after.origin(index).into_iter().collect()
        });
        let completed = origins
            .iter()
            .any(|origin| self.delta.rebuilt.contains_key(&origin.id));
        match (known, index.constraint) {
            (None, _) if completed => {}
            (None, None) => self.emit(Phase::Define, self.with_search_path(new, index.sql.clone())),
            (None, Some(_)) => {
                self.emit(
                    Phase::Define,
                    self.with_search_path(
                        new,
                        format!("{alter} ADD CONSTRAINT {name} {}", index.sql),
                    ),
                );
            }
            (
                Some(Index {
                    constraint: None, ..
                }),
                Some(kind),
            ) => {
                let kind = if kind == 'p' { "PRIMARY KEY" } else { "UNIQUE" };
                let deferral = deferral(index.deferrable, index.deferred);
                self.emit(
                    Phase::Define,
                    format!("{alter} ADD CONSTRAINT {name} {kind} USING INDEX {name} {deferral}"),
                );
            }
            (Some(_), _) => {}
        }
        if let Some(origin) = self
            .after
            .origin(new)
            .filter(|_| old.is_none_or(|old| old.from.is_none()))
        {
            let sql = format!(
                "ALTER INDEX {} ATTACH PARTITION {}",
                self.name(origin),
                self.name(new)
            );
            self.emit_after_rows(
                if self.table_links_late(new) {
                    Phase::Attach
                } else {
                    Phase::Define
                },
                self.attaching(new, origin, sql),
            );
        }
        if index.identity && known.is_none_or(|known| !known.identity) {
            self.emit(
                Phase::Finish,
                format!("{alter} REPLICA IDENTITY USING INDEX {name}"),
            );
        }
        if known.is_some_and(|known| known.identity)
            && let Some(table) = self.table_without_identity_index(new)
        {
            self.lose_identity_index(Phase::Finish, table);
        }
        match (known.is_some_and(|known| known.clustered), index.clustered) {
            (false, true) => self.emit(Phase::Finish, format!("{alter} CLUSTER ON {name}")),
            (true, false) => self.emit(Phase::Define, format!("{alter} SET WITHOUT CLUSTER")),
            _ => {}
        }
        let comment = known.and_then(|known| known.constraint_comment.as_ref());
        self.comment(
            &format!("CONSTRAINT {name} ON {table}"),
            comment,
            index.constraint_comment.as_ref(),
        );
    }

    pub(super) fn check(&mut self, old: Option<&Record>, new: &Record, check: &Check) {
        let add = format!(
            "ALTER {} ADD CONSTRAINT {} {}",
            self.owner_of(new),
            ident(&new.name),
            check.sql
        );
        if old.is_none() {
            self.wait_for_writers(new);
        }
        let origin = self.after.origin(new).and_then(Record::check);
        let mut known = old.and_then(Record::check);
        if known.is_none() && check.borrowed && !self.table_links_late(new) {
            known = origin;
        }
        match known {
            None if origin.is_some() && !self.table_links_late(new) => {
                // The parent's has just been copied here. Whether the server takes this as the
                // table's own varies.
                self.emit(
                    Phase::Define,
                    sql::tolerant(
                        &self.evaluating(new, add),
                        "duplicate_object OR invalid_object_definition",
                    ),
                );
                if !check.not_valid && origin.is_some_and(|origin| origin.not_valid) {
                    self.emit(Phase::Define, self.validate(new));
                }
            }
            None if check.not_valid => self.emit_unconfined(Phase::Define, self.parsing(new, add)),
            None if self.is_first_copy
                && !self.describing
                && sql::is_on_domain(self.after, new) =>
            {
                self.domain_check_after_rows(new, check, &add);
            }
            None => self.emit(Phase::Define, self.add_valid(new, &check.sql)),
            Some(known) if known.not_valid && !check.not_valid => {
                self.emit(Phase::Define, self.validate(new))
            }
            Some(_) => {}
        }
        let table = new.parent.and_then(|table| self.after.get(table));
        let unchanged = |table: &&Record| {
            self.before.get(table.id).and_then(Record::relation) == table.relation()
        };
        if let Some(table) = table
            .filter(unchanged)
            .filter(|_| check.inherited > 0 && old != Some(new))
        {
            self.locality(table);
        }
    }

    /// A first copy adds a domain's check after the rows, which may break it. But it cannot be
    /// validated once an array or a composite of the domain is in a table, so there a role that
    /// cannot mark it valid adds it first.
    fn domain_check_after_rows(&mut self, new: &Record, check: &Check, add: &str) {
        let nests = |user: &Record| match user.relation() {
            Some(relation) => {
                relation.relkind == 'c'
                    || relation
                        .live()
                        .any(|column| column.type_name.ends_with("[]"))
            }
            None => matches!(user.keyword.as_str(), "TYPE" | "DOMAIN"),
        };
        let mut late = self.add_valid(new, &check.sql);
        if new
            .parent
            .is_some_and(|domain| self.after.referrers(domain).any(nests))
        {
            self.emit(
                Phase::Define,
                sql::block(&format!(
                    "IF NOT {MAY_MARK} THEN {} END IF;",
                    sql::execute(&self.evaluating(new, add.to_owned()))
                )),
            );
            late = sql::block(&format!(
                "IF {MAY_MARK} THEN {} END IF;",
                sql::execute(&late)
            ));
        }
        self.emit_after_rows(Phase::Define, late);
    }

    pub(super) fn foreign_key(&mut self, old: Option<&Record>, new: &Record, key: &ForeignKey) {
        let alter = format!("ALTER TABLE {}", sql::whole(self.after, new));
        let name = ident(&new.name);
        let origin = self.after.origin(new);
        let Some(known) = old.and_then(Record::foreign_key) else {
            let same = |origin: &Record| {
                origin.name == new.name
                    && origin
                        .foreign_key()
                        .is_some_and(|k| k.not_valid == key.not_valid)
            };
            if !origin.is_some_and(same) {
                let definition = self.foreign_key_sql(new, key);
                let add = if key.not_valid {
                    self.parsing(new, format!("{alter} ADD CONSTRAINT {name} {definition}"))
                } else {
                    self.add_valid(new, &definition)
                };
                self.emit_unconfined(Phase::Define, add);
            }
            return;
        };
        if origin.is_none() && (known.deferrable, known.deferred) != (key.deferrable, key.deferred)
        {
            self.emit(
                Phase::Define,
                format!(
                    "{alter} ALTER CONSTRAINT {name} {}",
                    deferral(key.deferrable, key.deferred)
                ),
            );
        }
        if origin.is_none() && known.not_enforced != key.not_enforced {
            self.emit(
                Phase::Define,
                format!(
                    "{alter} ALTER CONSTRAINT {name} {}ENFORCED",
                    when(key.not_enforced, "NOT ")
                ),
            );
        }
        if known.not_valid && !key.not_valid {
            self.emit(Phase::Finish, self.validate(new));
        }
    }

    fn foreign_key_sql(&self, record: &Record, key: &ForeignKey) -> String {
        let names = |table: Option<ObjectId>, attnums: &[i16], period: bool| {
            let relation = table.and_then(|table| self.after.get(table)?.relation());
            sql::list(attnums.iter().enumerate().map(|(at, attnum)| {
                let name = relation
                    .and_then(|relation| relation.column(*attnum))
                    .map_or("", |column| &column.name);
                format!(
                    "{}{}",
                    when(period && at + 1 == attnums.len(), "PERIOD "),
                    ident(name)
                )
            }))
        };
        let own = names(record.parent, &key.columns, key.period);
        let theirs = names(Some(key.table), &key.table_columns, key.period);
        let set = Some(names(record.parent, &key.set_columns, false)).filter(|set| !set.is_empty());
        format!(
            "FOREIGN KEY ({own}) REFERENCES {} ({theirs}) {}{} {}{}",
            self.after.sql_name(key.table).unwrap_or_default(),
            key.actions,
            set.map_or(String::new(), |set| format!(" ({set})")),
            deferral(key.deferrable, key.deferred),
            if key.not_enforced {
                " NOT ENFORCED"
            } else {
                when(key.not_valid, " NOT VALID")
            },
        )
    }

    /// CREATE OR REPLACE on a partitioned table turns the partitions' own triggers of that name
    /// into its copies.
    fn takes_over_triggers(&self, trigger: &Record) -> bool {
        let copies = self.after.copies(trigger);
        copies.iter().any(|copy| self.old(copy.id).is_some())
    }

    pub(super) fn hook(&mut self, old: Option<&Record>, new: &Record, hook: &Hook) {
        let known = old.and_then(Record::hook);
        let is_copy = self.after.origin(new).is_some();
        let replaced = known.is_some_and(|known| known.shape != hook.shape);
        let replace = hook.sql.replacen("CREATE", "CREATE OR REPLACE", 1);
        match known {
            _ if is_copy => {}
            None if self.takes_over_triggers(new) => self.emit(Phase::Define, replace),
            None => self.emit(Phase::Define, hook.sql.clone()),
            Some(_) if replaced => self.emit(Phase::Define, replace),
            Some(_) => {}
        }
        // A copy begins in whichever state its origin has at that moment.
        let state = known.map_or((!is_copy).then_some('O'), |known| {
            (!replaced).then_some(known.enabled)
        });
        let is_view = new
            .parent
            .and_then(|table| self.after.get(table))
            .is_some_and(|table| table.relkind() == Some('v'));
        if state != Some(hook.enabled) && !is_view {
            self.emit(Phase::Finish, enable(self.after, new, hook.enabled));
        }
    }

    pub(super) fn policy(&mut self, old: Option<&Record>, new: &Record, policy: &Policy) {
        let roles = sql::list(policy.roles.iter().map(|role| sql::role(self.after, role)));
        let clause = |word, expression: &Option<String>| {
            prefixed(word, expression.as_ref().map(|e| format!("({e})")).as_ref())
        };
        let rest = format!(
            "TO {roles}{}{}",
            clause(" USING ", &policy.using),
            clause(" WITH CHECK ", &policy.check)
        );
        if old.is_none() {
            self.emit(
                Phase::Define,
                format!("CREATE {} {} {rest}", self.reference(new), policy.mode),
            );
        }
        // A script may have made a policy that the user has altered since.
        if old.map_or(self.may_be_done_by_script(new), |old| old.def != new.def) {
            self.emit(
                Phase::Define,
                format!("ALTER {} {rest}", self.reference(new)),
            );
        }
    }
}
