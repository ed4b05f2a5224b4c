//! Privileges. When any change, all are revoked and granted again, which keeps the source's order
//! and grantors.

use std::collections::BTreeSet;

use txferry_pgwire::{ident, literal};

use super::objects::is_public_schema;
use super::sql::{self, when};
use super::{Phase, Planner};
use crate::record::Def;
use crate::schema::DEFAULT_PRIVILEGES;
use crate::{Record, Roles};

const PUBLIC: &str = "public";

const PRIVILEGES: [(char, &str); 11] = [
    ('a', "INSERT"),
    ('r', "SELECT"),
    ('w', "UPDATE"),
    ('d', "DELETE"),
    ('D', "TRUNCATE"),
    ('x', "REFERENCES"),
    ('t', "TRIGGER"),
    ('m', "MAINTAIN"),
    ('X', "EXECUTE"),
    ('U', "USAGE"),
    ('C', "CREATE"),
];

/// An `aclitem`: `grantee=privileges/grantor`, with a star after each privilege that can be passed
/// on.
#[derive(Debug, PartialEq, Eq)]
struct Grant {
    grantee: String,
    privileges: String,
    grantor: String,
}

impl Grant {
    fn parse(item: &str) -> Grant {
        let mut fields = [String::new(), String::new(), String::new()];
        let mut at = 0;
        let mut quoted = false;
        let mut chars = item.chars().peekable();
        while let Some(c) = chars.next() {
            match c {
                '"' if quoted && chars.next_if_eq(&'"').is_some() => fields[at].push('"'),
                '"' => quoted = !quoted,
                '=' | '/' if !quoted && at < 2 => at += 1,
                _ => fields[at].push(c),
            }
        }
        let [grantee, privileges, grantor] = fields;
        Grant {
            grantee: if grantee.is_empty() {
                PUBLIC.to_owned()
            } else {
                grantee
            },
            privileges,
            grantor,
        }
    }
}

/// Each list of privileges on an object, with the column that it is for.
fn lists(record: &Record) -> impl Iterator<Item = (Option<&str>, &[String])> {
    let columns = record
        .relation()
        .into_iter()
        .flat_map(|relation| relation.live())
        .filter(|c| !c.acl.is_empty());
    record
        .acl
        .iter()
        .map(|acl| (None, &acl[..]))
        .chain(columns.map(|column| (Some(&column.name[..]), &column.acl[..])))
}

fn grants(record: &Record) -> impl Iterator<Item = Grant> {
    lists(record)
        .flat_map(|(_, acl)| acl)
        .map(|item| Grant::parse(item))
}

/// Whether a schema grants CREATE to anyone but its owner.
pub(super) fn lets_others_create(schema: &Record) -> bool {
    grants(schema).any(|grant| {
        grant.privileges.contains('C') && Some(&grant.grantee) != schema.owner.as_ref()
    })
}

/// The source's roles that an object's DDL names.
pub(crate) fn roles_named(record: &Record, roles: &Roles) -> Vec<String> {
    if !record.has_users_access() {
        return Vec::new();
    }
    let mut named: Vec<String> = grants(record)
        .flat_map(|grant| [grant.grantee, grant.grantor])
        .collect();
    named.extend(record.owner.clone());
    named.retain(|role| !roles.no_owner || Some(role) != record.owner.as_ref());
    match &record.def {
        Def::Policy(policy) => named.extend(policy.roles.iter().cloned()),
        Def::UserMapping => named.push(record.name.clone()),
        _ => {}
    }
    // The built-in roles need no making, and `pg_` is reserved for them.
    named.retain(|role| role != PUBLIC && !role.starts_with("pg_"));
    named
}

/// What GRANT calls the kind, and whether everyone has its privilege by default.
fn grantable(keyword: &str) -> Option<(&str, bool)> {
    Some(match keyword {
        "TABLE" | "VIEW" | "MATERIALIZED VIEW" | "FOREIGN TABLE" => ("TABLE", false),
        "SERVER" => ("FOREIGN SERVER", false),
        "SEQUENCE" | "SCHEMA" | "FOREIGN DATA WRAPPER" => (keyword, false),
        "ROUTINE" | "TYPE" | "DOMAIN" | "LANGUAGE" => (keyword, true),
        _ => return None,
    })
}

impl Planner<'_> {
    fn grantee(&self, record: &Record, role: &str) -> String {
        let is_loader = self.settings.roles.no_owner
            && record.owner.as_deref() == Some(role)
            && !role.starts_with("pg_");
        if is_loader {
            "CURRENT_USER".to_owned()
        } else {
            sql::role(self.after, role)
        }
    }

    pub(super) fn privileges(&mut self, old: Option<&Record>, new: &Record) {
        let Some((kind, open)) = grantable(&new.keyword) else {
            return;
        };
        let mut holders: BTreeSet<String> = old
            .into_iter()
            .flat_map(grants)
            .map(|grant| grant.grantee)
            .collect();
        match old {
            Some(old) if lists(old).eq(lists(new)) => return,
            Some(_) => {}
            None if !new.has_users_access() && !self.describing => return,
            None if self.may_be_done_by_script(new) => {
                return self.replace_privileges(new, kind, open);
            }
            None => {
                // The default privileges of the loading role have just applied, which those of the
                // source's may not.
                let defaults = self.before.referrers(DEFAULT_PRIVILEGES);
                let defaults: Vec<&Record> = defaults
                    .filter(|d| d.schema.is_none() || d.schema == new.schema)
                    .collect();
                if defaults.is_empty() && lists(new).next().is_none() && !is_public_schema(new) {
                    return;
                }
                holders.extend(
                    defaults
                        .into_iter()
                        .flat_map(grants)
                        .map(|grant| grant.grantee),
                );
            }
        }
        if old.is_none() && new.def == Def::Schema && self.is_first_copy && !self.describing {
            holders.extend(self.grant_usage_early(new));
        }
        // A former owner's privileges have passed to the new one.
        holders.retain(|role| old.is_none_or(|old| old.owner.as_ref() != Some(role)));
        let on = format!("ON {kind} {}", sql::identity(self.after, new));
        let revoke = |roles: String| format!("REVOKE ALL {on} FROM {roles} CASCADE");
        let staying: BTreeSet<String> = grants(new)
            .map(|grant| grant.grantee)
            .filter(|role| holders.contains(role))
            .collect();
        let staying: BTreeSet<String> = staying
            .into_iter()
            .chain(new.owner.clone())
            .chain([PUBLIC.to_owned()])
            .collect();
        let mut statements = vec![revoke(sql::list(
            staying.iter().map(|role| self.grantee(new, role)),
        ))];
        // No trigger tells of a role that is renamed.
        let leaving = holders
            .difference(&staying)
            .map(|role| revoke(self.grantee(new, role)));
        statements.extend(leaving.map(|sql| sql::tolerant(&sql, "undefined_object")));
        statements.extend(self.grant_all(new, &on, open));
        // Everyone may call a new function, and this one lends its owner's rights.
        let lends_rights = new
            .statement()
            .is_some_and(|routine| routine.sql.contains(" SECURITY DEFINER"));
        let phase = if lends_rights && old.is_none() && !new.is_member() {
            Phase::Define
        } else {
            Phase::Grants
        };
        for sql in statements {
            self.emit(phase, sql);
        }
    }

    /// A first copy runs users' functions as the tables' owners, long before it grants privileges.
    /// Those functions must find what they name. Returns the roles that may use the schema.
    fn grant_usage_early(&mut self, schema: &Record) -> Vec<String> {
        let users = grants(schema).filter(|grant| grant.privileges.contains('U'));
        let users = Vec::from_iter(users.map(|grant| grant.grantee));
        if !users.is_empty() {
            let roles = sql::list(users.iter().map(|role| self.grantee(schema, role)));
            let grant = format!("GRANT USAGE ON SCHEMA {} TO {roles}", ident(&schema.name));
            self.emit(Phase::Define, grant);
        }
        users
    }

    /// A script may have made the object, and only the target knows to whom it granted what.
    fn replace_privileges(&mut self, new: &Record, kind: &str, open: bool) {
        let on = format!("ON {kind} {}", sql::identity(self.after, new));
        let granted = "SELECT DISTINCT grantee::pg_catalog.regrole FROM pg_catalog.pg_init_privs, \
            pg_catalog.aclexplode(initprivs) WHERE privtype = 'e' AND grantee <> 0 \
            AND EXISTS (SELECT FROM pg_catalog.pg_roles WHERE oid = grantee)";
        let revoke = format!(
            "DECLARE holder pg_catalog.text; BEGIN FOR holder IN {granted} LOOP \
             EXECUTE {} || holder || ' CASCADE'; END LOOP; END;",
            literal(&format!("REVOKE ALL {on} FROM "))
        );
        let holders: BTreeSet<String> = grants(new)
            .map(|grant| grant.grantee)
            .chain(new.owner.clone())
            .chain([PUBLIC.to_owned()])
            .collect();
        let holders = sql::list(holders.iter().map(|role| self.grantee(new, role)));
        let mut statements = vec![
            sql::block(&revoke),
            format!("REVOKE ALL {on} FROM {holders} CASCADE"),
        ];
        statements.extend(self.grant_all(new, &on, open));
        // As one statement, so that a role which may revoke but not grant takes nothing away.
        self.emit(
            Phase::Grants,
            sql::block(
                &statements
                    .iter()
                    .map(|sql| sql::execute(sql))
                    .collect::<String>(),
            ),
        );
    }

    fn grant_all(&self, record: &Record, on: &str, open: bool) -> Vec<String> {
        let mut statements = Vec::new();
        if record.acl.is_none() {
            statements.push(self.built_in_grant(record, on, open));
        }
        for (column, acl) in lists(record) {
            for grant in acl.iter().map(|item| Grant::parse(item)) {
                let given = self.grant(record, &grant, column, on).into_iter();
                statements.extend(given.map(|sql| self.as_grantor(record, &grant, sql)));
            }
        }
        // Before 17 an owner could vacuum, reindex and refresh whatever its privileges. From then
        // on that is one of them.
        let gains_maintain =
            self.settings.source_version < 17 && self.settings.target_version >= 17;
        if let Some(owner) = record
            .owner
            .as_ref()
            .filter(|_| gains_maintain && on.starts_with("ON TABLE "))
        {
            statements.push(format!(
                "GRANT MAINTAIN {on} TO {}",
                self.grantee(record, owner)
            ));
        }
        statements
    }

    fn built_in_grant(&self, record: &Record, on: &str, open: bool) -> String {
        format!(
            "GRANT ALL {on} TO {}{}",
            when(open, "PUBLIC, "),
            self.grantee(record, record.owner.as_deref().unwrap_or(PUBLIC))
        )
    }

    fn grant(&self, record: &Record, grant: &Grant, column: Option<&str>, on: &str) -> Vec<String> {
        let all_of_table = if self.settings.source_version >= 17 {
            8
        } else {
            7
        };
        let statement = |passed_on: bool| {
            let has = |letter: char| {
                grant.privileges.contains(letter)
                    && grant.privileges.contains(&format!("{letter}*")) == passed_on
            };
            let mut words: Vec<&str> = PRIVILEGES
                .iter()
                .filter(|(letter, _)| has(*letter))
                .map(|(_, word)| *word)
                .collect();
            if words.len() == all_of_table {
                words = vec!["ALL"];
            }
            words.retain(|word| *word != "MAINTAIN" || self.settings.target_version >= 17);
            let column = column.map_or(String::new(), |column| format!(" ({})", ident(column)));
            let words = Some(sql::list(
                words.iter().map(|word| format!("{word}{column}")),
            ))
            .filter(|w| !w.is_empty())?;
            Some(format!(
                "GRANT {words} {on} TO {}{}",
                self.grantee(record, &grant.grantee),
                when(passed_on, " WITH GRANT OPTION")
            ))
        };
        [false, true].into_iter().filter_map(statement).collect()
    }

    fn as_grantor(&self, record: &Record, grant: &Grant, sql: String) -> String {
        if record.owner.as_ref() == Some(&grant.grantor) {
            return sql;
        }
        sql::with_setting("role", self.settings.roles.on_target(&grant.grantor), &sql)
    }

    /// The source removes the entry when it is back to the built-in privileges.
    pub(super) fn default_privileges(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let Some(
            record @ Record {
                def: Def::DefaultPrivileges { on },
                ..
            },
        ) = new.or(old)
        else {
            return;
        };
        if old.map(|old| &old.acl) == new.map(|new| &new.acl) {
            return;
        }
        let (phase, schema) = if new.is_some() {
            (Phase::Last, self.after)
        } else {
            (Phase::Teardown, self.before)
        };
        let holders = old.into_iter().flat_map(grants).map(|grant| grant.grantee);
        let holders: BTreeSet<String> = holders
            .chain(record.owner.clone())
            .chain([PUBLIC.to_owned()])
            .collect();
        let open = matches!(on.as_str(), "FUNCTIONS" | "TYPES");
        let on = format!("ON {on}");
        let holders = sql::list(holders.iter().map(|role| self.grantee(record, role)));
        let mut statements = vec![format!("REVOKE ALL {on} FROM {holders}")];
        match new {
            Some(new) => {
                statements.extend(grants(new).flat_map(|grant| self.grant(new, &grant, None, &on)))
            }
            None if record.schema.is_none() => {
                statements.push(self.built_in_grant(record, &on, open))
            }
            None => {}
        }
        for sql in statements {
            self.emit(
                phase,
                format!("ALTER {} {sql}", sql::reference(schema, record)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Grant;

    #[test]
    fn quoted_roles_are_read_whole() {
        let grant = Grant::parse(r#""a=b/""c"=r*w/"own er""#);
        assert_eq!(
            grant,
            Grant {
                grantee: r#"a=b/"c"#.into(),
                privileges: "r*w".into(),
                grantor: "own er".into()
            }
        );
        assert_eq!(Grant::parse("=X/postgres").grantee, "public");
    }
}
