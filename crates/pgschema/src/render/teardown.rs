//! Drops: of objects, each before those that it needs, and of what a surviving table loses. All use
//! the old names.

use txferry_core::ObjectId;
use txferry_pgwire::{ident, literal};

use super::sql::{self, when};
use super::{Phase, Planner, order, silence};
use crate::advance::Delta;
use crate::record::{Attribute, Def, Relation};
use crate::schema::DEFAULT_PRIVILEGES;
use crate::{Record, Schema};

/// Drops what a first copy made, however far it got.
pub(crate) fn undo(schema: &Schema) -> Vec<String> {
    let is_whole = |record: &&Record| match &record.def {
        Def::Schema | Def::Extension { .. } | Def::DefaultPrivileges { .. } => false,
        Def::Sequence(sequence) => !sequence.identity && !record.is_member(),
        _ => record.parent.or(record.extension).is_none() && !schema.is_shared(record),
    };
    let (ordered, _) = order::creation(schema, schema.records().filter(is_whole).collect());
    let drop = |record: &Record| {
        let sql = format!(
            "DROP {} IF EXISTS {}",
            record.keyword,
            sql::identity(schema, record)
        );
        format!("{sql} CASCADE")
    };
    let mut statements: Vec<String> = ordered.into_iter().rev().map(drop).collect();
    // The copy may have made a table or a sequence, and ended before it added that to its
    // extension.
    let may_be_left = |record: &&Record| match record.sequence() {
        Some(sequence) => !sequence.identity,
        None => record.keyword == "TABLE" && !record.brought,
    };
    let members = schema.records().filter(|record| record.is_member());
    for member in members.filter(may_be_left) {
        let is_ours = super::extensions::is_no_member(&schema.name_of(member));
        statements.push(sql::block(&format!(
            "IF {is_ours} THEN {} END IF;",
            sql::execute(&drop(member))
        )));
    }
    statements.extend(reset_default_privileges(schema));
    statements
}

/// A copy sets the default privileges last. If they stayed, they would be granted on all that the
/// next copy makes.
fn reset_default_privileges(schema: &Schema) -> Vec<String> {
    let nothing = Schema::empty(schema.settings.clone());
    let delta = Delta::default();
    let mut planner = Planner::new(schema, &nothing, &delta);
    for record in schema.referrers(DEFAULT_PRIVILEGES) {
        if !schema.is_shared(record) {
            planner.default_privileges(Some(record), None);
        }
    }
    let never_set = "invalid_schema_name OR undefined_object OR insufficient_privilege";
    let actions = planner.finish().into_iter();
    actions
        .map(|action| sql::tolerant(&action.sql, never_set))
        .collect()
}

impl<'a> Planner<'a> {
    pub(super) fn tear_down(&mut self) {
        let affected = self
            .delta
            .touched
            .iter()
            .filter_map(|id| self.before.present(*id));
        let affected =
            affected.filter(|old| self.dropped.contains(&old.id) || old.relation().is_some());
        let (ordered, circular) = order::creation(self.before, affected.collect());
        for old in ordered.into_iter().rev() {
            self.subject = Some(old);
            match (
                old.relation(),
                self.after.get(old.id).and_then(Record::relation),
            ) {
                (Some(former), Some(relation)) => self.strip(old, former, relation),
                _ if circular.contains(&old.id) => {
                    self.emit(Phase::Loosen, super::relations::stub(self.before, old));
                    self.drop(old);
                }
                _ => self.drop(old),
            }
        }
        self.empty_tables();
    }

    fn is_dropped(&self, id: ObjectId) -> bool {
        self.dropped.contains(&id)
    }

    fn drop(&mut self, old: &'a Record) {
        let with_whole = old.parent.is_some_and(|whole| self.is_dropped(whole));
        let entangled = old
            .needs
            .iter()
            .any(|id| Some(*id) != old.parent && Some(*id) != old.schema && self.is_dropped(*id));
        if with_whole && !entangled && !matches!(old.def, Def::UserMapping) {
            return;
        }
        if old.extension.is_some() && !self.release_for_drop(old) {
            return;
        }
        let whole = sql::whole(self.before, old);
        let name = ident(&old.name);
        let sql = match &old.def {
            Def::DefaultPrivileges { .. }
                if old.schema.is_some_and(|schema| self.is_dropped(schema)) =>
            {
                return;
            }
            Def::DefaultPrivileges { .. } => return self.default_privileges(Some(old), None),
            Def::Sequence(sequence) if sequence.identity => return,
            Def::Sequence(sequence)
                if sequence
                    .owned_by
                    .is_some_and(|(table, _)| self.is_dropped(table)) =>
            {
                return;
            }
            _ if self.before.origin(old).is_some() && !self.is_lost_in_detach(old) => return,
            Def::Check(_) if sql::is_on_domain(self.before, old) => {
                format!("ALTER DOMAIN {whole} DROP CONSTRAINT IF EXISTS {name}")
            }
            Def::Check(_) => return self.drop_check(old),
            Def::ForeignKey(_) => format!("ALTER TABLE {whole} DROP CONSTRAINT IF EXISTS {name}"),
            Def::Index(index) if index.constraint.is_some() => {
                format!("ALTER TABLE {whole} DROP CONSTRAINT IF EXISTS {name}")
            }
            _ => {
                self.drop_entangled_defaults(old);
                let has_types = matches!(old.keyword.as_str(), "ROUTINE" | "OPERATOR" | "CAST");
                let fresh = self
                    .delta
                    .identities
                    .get(&old.id)
                    .filter(|identity| has_types && !identity.is_empty());
                let identity = match fresh {
                    Some(signature) if old.keyword == "ROUTINE" => sql::by_inputs(signature),
                    Some(identity) => identity.clone(),
                    None => sql::identity(self.before, old),
                };
                if old
                    .statement()
                    .is_some_and(|statement| statement.shell && !statement.unfinished)
                {
                    drop_with_own_functions(&identity)
                } else {
                    format!("DROP {} IF EXISTS {identity}", old.keyword)
                }
            }
        };
        self.emit(Phase::Teardown, sql);
    }

    /// PostgreSQL 14 can drop a partition's copy of a foreign key as it detaches it, where later
    /// versions keep it.
    fn is_lost_in_detach(&self, part: &Record) -> bool {
        let table = part.parent.and_then(|table| self.after.get(table));
        part.foreign_key().is_some() && table.is_some_and(|table| table.parents().is_empty())
    }

    /// A default can need an object that needs the default's own table.
    fn drop_entangled_defaults(&mut self, old: &Record) {
        let is_own = |id| {
            self.before
                .get(id)
                .and_then(Record::sequence)
                .and_then(|s| s.owned_by)
                .is_some_and(|(t, _)| t == old.id)
        };
        if !old
            .uses
            .iter()
            .any(|id| self.is_dropped(*id) && !is_own(*id))
        {
            return;
        }
        let name = self.before.name_of(old);
        match old.relation() {
            None => self.emit(Phase::Loosen, format!("ALTER DOMAIN {name} DROP DEFAULT")),
            Some(relation) => {
                for column in relation.live().filter(|column| has_default(column)) {
                    self.emit(
                        Phase::Loosen,
                        format!(
                            "ALTER TABLE ONLY {name} ALTER {} DROP DEFAULT",
                            ident(&column.name)
                        ),
                    );
                }
            }
        }
    }

    fn drop_check(&mut self, old: &'a Record) {
        let copies = self.before.copies(old);
        let kept_alone = |copy: &&Record| {
            !self.is_dropped(copy.id)
                && copy.check().is_some_and(|c| c.borrowed && c.inherited == 1)
        };
        let direct = |copy: &&&Record| {
            self.before
                .origin(copy)
                .is_some_and(|origin| origin.id == old.id)
        };
        let only = copies.iter().filter(direct).any(kept_alone);
        for copy in copies
            .into_iter()
            .filter(|copy| self.dropped.contains(&copy.id))
            .collect::<Vec<_>>()
        {
            if copy.id == old.id || only || copy.check().is_some_and(|check| !check.borrowed) {
                let only = when(only, "ONLY ");
                let table = sql::whole(self.before, copy);
                self.emit(
                    Phase::Teardown,
                    format!(
                        "ALTER TABLE {only}{table} DROP CONSTRAINT IF EXISTS {}",
                        ident(&copy.name)
                    ),
                );
            }
        }
    }

    /// Takes from a relation the parents, defaults, identities and columns that it no longer has.
    fn strip(&mut self, old: &'a Record, former: &'a Relation, relation: &Relation) {
        let name = self.before.name_of(old);
        for parent in former
            .parents
            .iter()
            .filter(|parent| !relation.parents.contains(parent))
        {
            let Some(parent) = self.before.sql_name(*parent) else {
                continue;
            };
            self.emit(
                Phase::Loosen,
                match former.bound {
                    Some(_) => format!("ALTER TABLE {parent} DETACH PARTITION {name}"),
                    None => format!("ALTER TABLE {name} NO INHERIT {parent}"),
                },
            );
        }
        if former.of_type.is_some() && former.of_type != relation.of_type {
            self.emit(Phase::Loosen, format!("ALTER TABLE {name} NOT OF"));
        }
        for column in former.live() {
            let now = relation.column(column.attnum);
            let quoted = ident(&column.name);
            if has_default(column)
                && now.is_none_or(|now| now.expression.is_none() || now.type_key != column.type_key)
            {
                self.emit(
                    Phase::Loosen,
                    format!("ALTER TABLE ONLY {name} ALTER {quoted} DROP DEFAULT"),
                );
            }
            let sequence = super::columns::identity_sequence(self.before, old.id, column.attnum);
            if now.is_some() && sequence.is_some_and(|sequence| self.is_dropped(sequence.id)) {
                self.emit(
                    Phase::Loosen,
                    format!("ALTER TABLE {name} ALTER {quoted} DROP IDENTITY IF EXISTS"),
                );
            }
        }
        // A generated column goes before those that it is made from.
        let mut gone: Vec<&Attribute> = former
            .live()
            .filter(|column| relation.column(column.attnum).is_none())
            .collect();
        gone.sort_by_key(|column| column.generated.is_none());
        for column in gone
            .into_iter()
            .filter(|column| column.inherited == 0 && former.of_type.is_none())
        {
            self.drop_column(old, column);
        }
    }

    fn drop_column(&mut self, old: &'a Record, column: &Attribute) {
        let quoted = ident(&column.name);
        if old.relkind() == Some('c') {
            let sql = format!(
                "ALTER TYPE {} DROP ATTRIBUTE IF EXISTS {quoted} CASCADE",
                self.before.name_of(old)
            );
            return self.emit(Phase::Teardown, sql);
        }
        // Each table's own copy of the column, and whether it survives.
        let after = self.after;
        let copy = |table: &'a Record| {
            let copy = table.relation()?.named(&column.name)?;
            Some((
                copy,
                after
                    .get(table.id)?
                    .relation()?
                    .column(copy.attnum)
                    .is_some(),
            ))
        };
        let only = self
            .before
            .children(old.id)
            .filter_map(copy)
            .any(|(copy, kept)| kept && copy.borrowed && copy.inherited == 1);
        for table in self.before.family(old.id) {
            if copy(table).is_some_and(|(copy, kept)| !kept && (only || !copy.borrowed)) {
                let only = when(only, "ONLY ");
                let name = self.before.name_of(table);
                self.emit(
                    Phase::Teardown,
                    format!("ALTER TABLE {only}{name} DROP COLUMN IF EXISTS {quoted}"),
                );
            }
        }
    }

    /// Tables whose rows will all arrive again, or will no longer arrive at all.
    fn empty_tables(&mut self) {
        for old in self
            .delta
            .touched
            .iter()
            .chain(&self.delta.reloaded)
            .collect::<std::collections::BTreeSet<_>>()
        {
            let (Some(old), Some(new)) = (self.before.get(*old), self.after.get(*old)) else {
                continue;
            };
            let (Some(former), Some(relation)) = (old.relation(), new.relation()) else {
                continue;
            };
            let unseen = (relation.unlogged && !former.unlogged) || (new.brought && !old.brought);
            if relation.relkind != 'r' || !(unseen || self.delta.reloaded.contains(&old.id)) {
                continue;
            }
            self.subject = Some(old);
            // TRUNCATE refuses a table that a foreign key refers to. Only a reload drops those, and
            // only the source's.
            let deletes = unseen || old.extension.is_some();
            let (off, on) = silence(self.before, old.id, |part| {
                !self.is_dropped(part.id) && (deletes || part.hook().is_some_and(|h| h.on_truncate))
            });
            let empty = if deletes {
                self.before.delete_rows(old.id)
            } else {
                self.before.truncate(&[old.id])
            };
            for sql in off.into_iter().chain(empty).chain(on) {
                self.emit(Phase::Empty, sql);
            }
        }
    }
}

pub(super) fn has_default(column: &Attribute) -> bool {
    column.expression.is_some() && column.generated.is_none()
}

/// A base type and its input and output functions need each other, so only CASCADE drops them. It
/// is used once nothing else is seen to depend on them. Otherwise the plain statement fails, and
/// names what does.
fn drop_with_own_functions(name: &str) -> String {
    let drop = format!("DROP TYPE IF EXISTS {name}");
    let others = format!(
        "WITH RECURSIVE own (classid, objid) AS (\
           SELECT 'pg_catalog.pg_type'::pg_catalog.regclass::pg_catalog.oid, \
           pg_catalog.to_regtype({})::pg_catalog.oid \
           UNION SELECT d.classid, d.objid FROM pg_catalog.pg_depend d JOIN own \
           ON (d.refclassid, d.refobjid) = (own.classid, own.objid) WHERE d.deptype = 'i' \
           OR EXISTS (\
             SELECT FROM pg_catalog.pg_depend back \
             WHERE (back.classid, back.objid, back.refclassid, back.refobjid) \
             = (own.classid, own.objid, d.classid, d.objid))) \
         SELECT FROM pg_catalog.pg_depend d JOIN own \
         ON (d.refclassid, d.refobjid) = (own.classid, own.objid) \
         WHERE (d.classid, d.objid) NOT IN (SELECT classid, objid FROM own)",
        literal(name)
    );
    let alone = sql::execute(&drop);
    let cascading = sql::execute(&format!("{drop} CASCADE"));
    sql::block(&format!(
        "IF EXISTS ({others}) THEN {alone} ELSE {cascading} END IF;"
    ))
}
