//! Tables, views and composite types.
//!
//! A table is made on its own, with every column in the source's order, and then joined to its
//! parents. That keeps the order of columns that a parent gained later, which INHERITS would not.

use txferry_pgwire::{ident, literal};

use super::sql::{self, prefixed, when};
use super::{Phase, Planner};
use crate::record::Relation;
use crate::{Record, Schema};

/// A view with the right columns that needs nothing else.
pub(super) fn stub(schema: &Schema, view: &Record) -> String {
    let columns = view
        .relation()
        .into_iter()
        .flat_map(Relation::live)
        .map(|column| {
            format!(
                "NULL::{}{} AS {}",
                column.type_name,
                prefixed(" COLLATE ", column.collation.as_ref()),
                ident(&column.name)
            )
        });
    format!(
        "CREATE OR REPLACE VIEW {} AS SELECT {}",
        schema.name_of(view),
        sql::list(columns)
    )
}

impl<'a> Planner<'a> {
    pub(super) fn relation(
        &mut self,
        old: Option<&'a Record>,
        new: &'a Record,
        relation: &'a Relation,
        circular: bool,
    ) {
        let former = old.and_then(Record::relation);
        match former {
            None => self.create_relation(new, relation, circular),
            Some(former) => self.alter_relation(new, former, relation),
        }
        self.column_properties(new, former, relation);
        if relation.is_table() {
            self.link(new, former, relation);
            self.table_flags(new, former, relation);
        }
        if relation.relkind == 'm' {
            self.refresh(new, former, relation);
        }
    }

    fn create_relation(&mut self, new: &'a Record, relation: &'a Relation, circular: bool) {
        let name = self.name(new);
        let method = prefixed(" USING ", relation.method.as_deref().map(ident).as_ref());
        let columns = || {
            sql::list(
                relation
                    .live()
                    .map(|column| self.column_definition(column, true)),
            )
        };
        let sql = match relation.relkind {
            'v' if circular && !self.describing => {
                self.emit(Phase::Define, stub(self.after, new));
                self.owner(None, new);
                return self.emit_after_rows(Phase::Defaults, self.view(new, relation, true));
            }
            'v' => self.view(new, relation, false),
            'm' => format!(
                "CREATE MATERIALIZED VIEW {name}{method} AS {} WITH NO DATA",
                query(relation)
            ),
            'c' => format!("CREATE TYPE {name} AS ({})", columns()),
            'f' => {
                let server = ident(relation.server.as_deref().unwrap_or_default());
                format!(
                    "CREATE FOREIGN TABLE {name} ({}) SERVER {server}{}",
                    columns(),
                    sql::initial_options(&new.options)
                )
            }
            relkind => {
                let unlogged = when(
                    relation.unlogged && (relkind == 'r' || self.settings.target_version < 18),
                    "UNLOGGED ",
                );
                let partitioning = prefixed(" PARTITION BY ", relation.partition_key.as_ref());
                format!(
                    "CREATE {unlogged}TABLE {name} ({}){partitioning}{method}",
                    columns()
                )
            }
        };
        self.emit(Phase::Define, sql);
        // What follows may run the relation's code, and does that as its owner.
        self.owner(None, new);
        if self.may_be_done_by_script(new) {
            self.take_over_table(new, relation);
        }
    }

    fn view(&self, new: &Record, relation: &Relation, replace: bool) -> String {
        let options = sql::storage_clauses(&[], &new.storage)
            .concat()
            .replacen("SET", " WITH", 1);
        format!(
            "CREATE {}VIEW {}{options} AS {}",
            when(replace, "OR REPLACE "),
            self.name(new),
            query(relation)
        )
    }

    fn alter_relation(&mut self, new: &'a Record, former: &'a Relation, relation: &'a Relation) {
        self.rename_columns(new, former, relation);
        let alter = format!("ALTER {}", self.reference(new));
        match relation.relkind {
            // A query can change when it is read back from its text, so the script's own is kept.
            'v' if new.is_member() && self.may_be_done_by_script(new) => {}
            'v' if former.query != relation.query => {
                self.emit(Phase::Define, self.view(new, relation, true))
            }
            'v' | 'm' => {}
            _ => self.alter_columns(new, former, relation),
        }
        if former.unlogged != relation.unlogged && relation.relkind == 'r' {
            self.emit(
                Phase::Define,
                format!("{alter} SET {}LOGGED", when(relation.unlogged, "UN")),
            );
        }
        if former.method != relation.method {
            self.emit(
                Phase::Define,
                format!(
                    "{alter} SET ACCESS METHOD {}",
                    ident(relation.method.as_deref().unwrap_or("heap"))
                ),
            );
        }
    }

    /// Whether the table joins a parent that the target has already, whose constraints it must have
    /// first.
    pub(super) fn links_late(&self, table: &Record) -> bool {
        let known = self.before.get(table.id).map_or(&[][..], Record::parents);
        table
            .parents()
            .iter()
            .any(|parent| !known.contains(parent) && self.before.get(*parent).is_some())
    }

    fn link(&mut self, new: &'a Record, former: Option<&Relation>, relation: &Relation) {
        let name = self.name(new);
        let phase = if self.links_late(new) {
            Phase::Link
        } else {
            Phase::Define
        };
        if let Some(of) = relation.of_type
            && former.and_then(|former| former.of_type) != Some(of)
            && let Some(of) = self.after.sql_name(of)
        {
            self.emit(Phase::Define, format!("ALTER TABLE {name} OF {of}"));
        }
        for parent in relation
            .parents
            .iter()
            .filter(|parent| former.is_none_or(|f| !f.parents.contains(parent)))
        {
            let Some(parent) = self.after.sql_name(*parent) else {
                continue;
            };
            if self.settings.source_version < 18 && self.settings.target_version >= 18 {
                self.emit(phase, take_not_null_names(&name, &parent));
            }
            self.emit(
                phase,
                match &relation.bound {
                    Some(bound) => format!("ALTER TABLE {parent} ATTACH PARTITION {name} {bound}"),
                    None => format!("ALTER TABLE {name} INHERIT {parent}"),
                },
            );
        }
        if former != Some(relation) {
            self.locality(new);
        }
    }

    /// No DDL marks a column or a constraint as merely inherited, so the catalog is corrected where
    /// it differs, as pg_upgrade does. Without the right to do so the target keeps them as the
    /// table's own, which no row can tell.
    pub(super) fn locality(&mut self, table: &Record) {
        let Some(relation) = table
            .relation()
            .filter(|relation| !relation.parents.is_empty())
        else {
            return;
        };
        let checks = self
            .after
            .parts(table.id)
            .filter_map(|part| part.check().map(|c| (&part.name, c.inherited, c.borrowed)));
        let not_nulls = relation
            .live()
            .filter_map(|column| column.not_null.as_ref());
        let not_nulls = not_nulls.filter_map(|n| Some((n.name.as_ref()?, n.inherited, n.borrowed)));
        let constraints: Vec<_> = checks
            .chain(not_nulls.filter(|_| self.settings.target_version >= 18))
            .collect();
        if relation.bound.is_some()
            && constraints
                .iter()
                .all(|(_, inherited, borrowed)| *borrowed || *inherited == 0)
        {
            return;
        }
        let names = |mut names: Vec<&String>| {
            names.sort();
            format!(
                "ARRAY[{}]::pg_catalog.name[]",
                sql::list(names.into_iter().map(|name| literal(name)))
            )
        };
        let columns = names(
            relation
                .live()
                .filter(|column| column.borrowed)
                .map(|column| &column.name)
                .collect(),
        );
        let borrowed = names(
            constraints
                .iter()
                .filter(|(.., borrowed)| *borrowed)
                .map(|(name, ..)| *name)
                .collect(),
        );
        let oid = format!(
            "{}::pg_catalog.regclass::pg_catalog.oid",
            literal(&self.name(table))
        );
        // Before 18 a child loses NOT NULL with its parent, as one that is merely inherited does
        // from 18 on.
        let or_not_null = when(
            self.settings.source_version < 18 && !self.describing,
            " OR contype = 'n'",
        );
        let body = format!(
            "UPDATE pg_catalog.pg_attribute SET attislocal = NOT attislocal \
             WHERE attrelid = {oid} AND attinhcount > 0 \
             AND attislocal = (attname = ANY ({columns})); \
             UPDATE pg_catalog.pg_constraint SET conislocal = NOT conislocal \
             WHERE conrelid = {oid} AND coninhcount > 0 AND contype IN ('c', 'n') \
             AND conislocal = (conname = ANY ({borrowed}){or_not_null}); \
             EXCEPTION WHEN insufficient_privilege THEN NULL;"
        );
        self.emit(Phase::Finish, sql::block(&body));
    }

    fn table_flags(&mut self, new: &Record, former: Option<&Relation>, relation: &Relation) {
        let alter = format!("ALTER TABLE ONLY {}", self.name(new));
        if former.is_some_and(|former| former.row_security) != relation.row_security {
            let verb = if relation.row_security {
                "ENABLE"
            } else {
                "DISABLE"
            };
            self.emit(Phase::Finish, format!("{alter} {verb} ROW LEVEL SECURITY"));
        }
        if former.is_some_and(|former| former.force_row_security) != relation.force_row_security {
            self.emit(
                Phase::Finish,
                format!(
                    "{alter} {}FORCE ROW LEVEL SECURITY",
                    when(!relation.force_row_security, "NO ")
                ),
            );
        }
        let identity = |relation: &Relation| {
            if relation.full_for_nothing {
                'f'
            } else {
                relation.identity
            }
        };
        if relation.relkind == 'f' || former.map_or('d', identity) == identity(relation) {
            return;
        }
        let phase = if former.is_some() {
            Phase::Rename
        } else {
            Phase::Define
        };
        let set = |identity: &str| format!("{alter} REPLICA IDENTITY {identity}");
        match identity(relation) {
            'd' => self.emit(phase, set("DEFAULT")),
            'f' => self.emit(phase, set("FULL")),
            'i' if self
                .after
                .parts(new.id)
                .any(|part| part.index().is_some_and(|index| index.identity)) => {}
            // Its identity index has been dropped, which is how the target gets there too.
            'i' if former.is_none() && !self.describing => {
                let column = relation.live().find(|column| column.not_null.is_some());
                let table = self.name(new);
                let schema = ident(self.after.schema_name(new).unwrap_or_default());
                let steps = [
                    format!(
                        "CREATE UNIQUE INDEX txferry_identity ON {table} ({})",
                        ident(column.map_or("", |c| &c.name))
                    ),
                    set("USING INDEX txferry_identity"),
                    format!("DROP INDEX {schema}.txferry_identity"),
                ];
                let steps = steps.map(|sql| sql::execute(&sql)).concat();
                self.emit(
                    phase,
                    sql::block(&format!(
                        "{steps} EXCEPTION WHEN OTHERS THEN {}",
                        sql::execute(&set("NOTHING"))
                    )),
                );
            }
            'i' if !self.describing => self.lose_identity_index(phase, new),
            _ => self.emit(phase, set("NOTHING")),
        }
    }

    /// Gives a table that may have rows the identity of an index that it lacks, such as an invalid
    /// one. No DDL does that, so the catalog is written if the role may. NOTHING acts the same.
    pub(super) fn lose_identity_index(&mut self, phase: Phase, table: &Record) {
        let name = self.name(table);
        self.emit(
            phase,
            format!("ALTER TABLE ONLY {name} REPLICA IDENTITY NOTHING"),
        );
        let update = format!(
            "UPDATE pg_catalog.pg_class SET relreplident = 'i' WHERE oid = {}::pg_catalog.regclass",
            txferry_pgwire::literal(&name)
        );
        self.emit(phase, sql::tolerant(&update, "insufficient_privilege"));
    }
}

fn query(relation: &Relation) -> &str {
    relation
        .query
        .as_deref()
        .unwrap_or_default()
        .trim()
        .trim_end_matches(';')
}

/// PostgreSQL 18 names NOT NULL constraints, and cannot change a column's type if a child's name
/// for one differs.
fn take_not_null_names(table: &str, parent: &str) -> String {
    let of = |table: &str| {
        format!(
            "(SELECT attname, conname, coninhcount FROM pg_catalog.pg_constraint \
             JOIN pg_catalog.pg_attribute \
             ON attrelid = conrelid AND attnum = conkey[1] WHERE contype = 'n' \
             AND conrelid = {}::pg_catalog.regclass::pg_catalog.oid)",
            literal(table)
        )
    };
    let own = of(table);
    let theirs = of(parent);
    sql::block(&format!(
        "DECLARE own pg_catalog.name; theirs pg_catalog.name; BEGIN \
         FOR own, theirs IN SELECT o.conname, t.conname FROM {own} o \
         JOIN {theirs} t USING (attname) \
         WHERE o.conname <> t.conname AND o.coninhcount = 0 LOOP \
         EXECUTE pg_catalog.concat('ALTER TABLE ', {}::pg_catalog.text, ' RENAME CONSTRAINT ', \
         pg_catalog.quote_ident(own), ' TO ', pg_catalog.quote_ident(theirs)); END LOOP; END;",
        literal(table)
    ))
}
