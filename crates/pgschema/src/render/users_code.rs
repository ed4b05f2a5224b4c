//! Which objects hold code that a user has chosen, as far as their records tell. In doubt they do.

use std::collections::BTreeSet;

use txferry_core::ObjectId;

use crate::record::Def;
use crate::{Record, Schema};

/// Built-in functions that checks often call, and that depend on nothing but their arguments and
/// the clock. Some others run queries, or read and write files.
const HARMLESS: &str = "abs array_length array_ndims btrim cardinality char_length \
    character_length date_part date_trunc isempty jsonb_array_length jsonb_typeof left length \
    lower mod now num_nonnulls num_nulls octet_length right round substr substring upper";

/// Whether SQL that the server has printed calls a function that is not known to be harmless. The
/// server writes its keywords in capitals, and a function's name right before the parenthesis.
fn calls_unknown_function(sql: &str) -> bool {
    sql.match_indices('(').any(|(at, _)| {
        let before = &sql[..at];
        let name = match before.strip_suffix('"') {
            Some(quoted) => quoted.rsplit('"').next(),
            None => before
                .rsplit(|c: char| !c.is_alphanumeric() && c != '_')
                .next(),
        };
        let name = name.unwrap_or_default();
        name.contains(char::is_lowercase) && !HARMLESS.split(' ').any(|known| known == name)
    })
}

impl Schema {
    /// Whether the object's own expressions call such code.
    pub(super) fn calls_code(&self, record: &Record) -> bool {
        let needs_code = || {
            let mut needs = record.needs.iter().filter_map(|id| self.get(*id));
            needs.any(|need| {
                matches!(
                    need.keyword.as_str(),
                    "ROUTINE" | "OPERATOR" | "CAST" | "EXTENSION"
                )
            })
        };
        match &record.def {
            Def::Check(check) => needs_code() || calls_unknown_function(&check.sql),
            Def::Hook(hook) => matches!(hook.enabled, 'A' | 'R'),
            Def::Index(_) | Def::Statement(_) => needs_code(),
            Def::Relation(relation) => {
                let computes = relation.partition_key.is_some()
                    || relation.live().any(|column| column.generated.is_some());
                computes && needs_code()
            }
            _ => false,
        }
    }

    /// Whether reading a value of this type, or of this table's columns, may run such code.
    pub(super) fn checks_values(&self, id: ObjectId) -> bool {
        let types = self.types_within(id).into_iter();
        let mut domains = types.filter(|record| record.keyword == "DOMAIN");
        domains.any(|domain| self.parts(domain.id).any(|check| self.calls_code(check)))
    }

    /// Whether the table or the domain holds such code itself.
    fn holds_code(&self, whole: &Record) -> bool {
        let has_cast = |user: &Record| self.referrers(user.id).any(|other| other.keyword == "CAST");
        self.calls_code(whole)
            || self.parts(whole.id).any(|part| self.calls_code(part))
            || self.checks_values(whole.id)
            || self.types_within(whole.id).into_iter().any(has_cast)
    }

    /// The tables that a statement on this one reaches through inheritance, or as its typed tables.
    fn kin(&self, id: ObjectId) -> Vec<&Record> {
        let is_typed = |table: &&Record| table.relation().is_some_and(|of| of.of_type == Some(id));
        let mut kin = self.family(id);
        kin.extend(self.lineage(id).into_iter().skip(1));
        kin.extend(self.referrers(id).filter(is_typed));
        kin
    }

    pub(super) fn kin_holds_code(&self, id: ObjectId) -> bool {
        self.kin(id).into_iter().any(|table| self.holds_code(table))
    }

    /// Whether a statement that alters the table or the domain may run such code. It may also scan
    /// the default partition beside the table, and the other ends of its foreign keys.
    pub(super) fn reaches_code(&self, id: ObjectId) -> bool {
        let kin = self.kin(id);
        let keys = kin.iter().flat_map(|table| self.referrers(table.id));
        let ends = keys.filter_map(|key| Some([key.parent?, key.foreign_key()?.table]));
        let ends: BTreeSet<ObjectId> = ends.flatten().collect();
        let mut reached: BTreeSet<ObjectId> = kin.iter().map(|table| table.id).collect();
        reached.extend(
            self.get(id)
                .into_iter()
                .flat_map(|table| self.tables_bound_by(table)),
        );
        for end in ends {
            if !reached.contains(&end) {
                reached.extend(self.kin(end).into_iter().map(Record::id));
            }
        }
        let mut tables = reached.into_iter().filter_map(|id| self.get(id));
        tables.any(|table| self.holds_code(table))
    }

    /// Whether a partition key in the table's tree calls such code.
    pub(super) fn routes_by_code(&self, id: ObjectId) -> bool {
        let is_partitioned = |table: &&Record| table.relkind() == Some('p');
        let mut keyed = self.kin(id).into_iter().filter(is_partitioned);
        keyed.any(|table| self.calls_code(table))
    }

    /// Whether the statement has a constant whose reading runs a domain's checks. The server does
    /// that as it parses an array, a composite or a range.
    pub(super) fn parses_code(&self, record: &Record, statement: &str) -> bool {
        let has_untyped_constant = statement.contains("INITCOND");
        if !has_untyped_constant && !statement.contains("'::") {
            return false;
        }
        let mut types = record.references().flat_map(|id| self.types_within(id));
        types.any(|found| {
            // A multirange has no record, and so no known name.
            let is_range = found
                .statement()
                .is_some_and(|def| def.sql.contains(" AS RANGE "));
            let is_named = statement.contains(&format!("'::{}", self.name_of(found)));
            (has_untyped_constant || is_range || is_named) && self.checks_values(found.id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::calls_unknown_function;

    #[test]
    fn only_known_functions_are_harmless() {
        let harmless = r#"CHECK ((("length"("a") > 0) AND (COALESCE("b", 1) = ANY (ARRAY[1]))))"#;
        assert!(!calls_unknown_function(harmless));
        assert!(calls_unknown_function(
            r#"CHECK (("lo_export"("a", 'x') > 0))"#
        ));
        assert!(calls_unknown_function(
            "CHECK ((query_to_xml(a, true) IS NULL))"
        ));
    }
}
