//! The statements that make the target's roles follow the source's. This does no I/O.

use std::collections::BTreeMap;

use txferry_pgschema::Roles;
use txferry_pgwire::{ident, literal};

use super::read::{Catalog, Membership, Role, is_reserved};
use crate::state::made_roles::{self, MadeRole};
use crate::sync::settings::{name_of, reset_clause, set_clause};

/// One transaction on the target. If it fails, the others go on.
pub struct Step {
    pub role: String,
    /// What it carries of the role, for messages. The SQL may hold a hash.
    pub part: String,
    pub sql: String,
}

pub const PASSWORD: &str = "password";

impl Step {
    fn new(role: &str, part: impl Into<String>, sql: String) -> Self {
        Self {
            role: role.to_owned(),
            part: part.into(),
            sql,
        }
    }
}

/// The two servers' roles at one time.
pub struct Plan<'a> {
    /// The replication's name, and its source's identity.
    pub name: &'a str,
    pub origin: &'a str,
    pub mapping: &'a Roles,
    pub source: &'a Catalog,
    pub target: &'a Catalog,
    pub made: &'a BTreeMap<String, MadeRole>,
    /// The hashes that have been given to a target which does not show them.
    pub given_passwords: &'a BTreeMap<String, Option<String>>,
}

impl Plan<'_> {
    /// The source's roles that the target is to have under the same name.
    fn carried(&self) -> impl Iterator<Item = &Role> {
        let roles = self.source.roles.values();
        roles.filter(|role| !is_reserved(&role.name) && !self.mapping.map.contains_key(&role.name))
    }

    /// The target's role of this name, if txferry may change it.
    fn ours(&self, name: &str) -> Option<&Role> {
        let role = self.target.roles.get(name)?;
        (self.made.contains_key(name) && !role.is_own).then_some(role)
    }

    fn list(&self, role: &str, origin: Option<&Role>) -> String {
        let origin = origin.map(|role| made_roles::origin(self.origin, role.oid));
        made_roles::list(self.name, role, origin.as_deref())
    }

    /// Each role that the source has renamed, with the name that it still has on the target.
    pub fn renamed(&self) -> Vec<(&Role, &str)> {
        let made = self.made.values();
        let by_origin =
            BTreeMap::from_iter(made.filter_map(|made| Some((made.origin.as_ref()?, &made.name))));
        let renamed = self.carried().filter_map(|role| {
            let former = by_origin.get(&made_roles::origin(self.origin, role.oid))?;
            (**former != role.name).then_some((role, former.as_str()))
        });
        renamed.collect()
    }

    /// Where the new name is taken, the role of that name follows the source's instead.
    pub fn renames(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for (role, former) in self.renamed() {
            let name = &role.name;
            let sql = if self.ours(former).is_some() && !self.target.roles.contains_key(name) {
                let list = self.list(name, Some(role));
                format!(
                    "alter role {} rename to {}; {list}",
                    ident(former),
                    ident(name)
                )
            } else {
                self.list(former, None)
            };
            steps.push(Step::new(name, "new name", sql));
        }
        steps
    }

    /// Makes the roles that are missing, with no rights, and takes up the stand-ins.
    pub fn creations(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        let mark = Some(made_roles::mark(self.origin));
        for role in self.target.roles.values() {
            let name = &role.name;
            if role.comment == mark && !role.is_own {
                let list = self.list(name, self.source.roles.get(name));
                let sql = format!("comment on role {} is null; {list}", ident(name));
                steps.push(Step::new(name, "comment", sql));
            }
        }
        for role in self.carried() {
            let (name, quoted) = (&role.name, ident(&role.name));
            let origin = Some(made_roles::origin(self.origin, role.oid));
            let mut sql = self.list(name, Some(role));
            if !self.target.roles.contains_key(name) {
                sql = format!("create role {quoted}; {sql}");
                // Only a member may give it objects.
                if !self.target.is_superuser() {
                    sql += &format!("; grant {quoted} to session_user");
                }
            } else if self.made.get(name).is_none_or(|made| made.origin == origin) {
                continue;
            }
            steps.push(Step::new(name, "existence", sql));
        }
        steps
    }

    /// txferry's roles that the source no longer has.
    pub fn unwanted(&self) -> impl Iterator<Item = &Role> {
        let is_wanted = |name: &String| {
            self.source.roles.contains_key(name) || self.mapping.map.values().any(|to| to == name)
        };
        let unwanted = self.made.keys().filter(move |name| !is_wanted(name));
        unwanted.filter_map(|name| self.ours(name))
    }

    /// Makes txferry's roles equal to the source's.
    pub fn alterations(&self) -> Vec<Step> {
        let pairs = self.carried();
        let pairs = pairs.filter_map(|wanted| Some((wanted, self.ours(&wanted.name)?)));
        let steps = pairs.flat_map(|(wanted, held)| self.differences(wanted, held));
        let mut steps = Vec::from_iter(steps);
        // Two roles may have changed places, and membership cannot go in a circle.
        steps.sort_by_key(|step| !step.sql.starts_with("revoke"));
        steps
    }

    /// Says what differs and is left so.
    pub fn shortfalls(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for wanted in self.carried() {
            let name = &wanted.name;
            let Some(held) = self.target.roles.get(name).filter(|held| !held.is_own) else {
                continue;
            };
            if self.made.contains_key(name) {
                for group in wanted.groups.keys().filter(|group| self.is_mightier(group)) {
                    lines.push(format!(
                        "the role {name} is not made a member of {group}, which has more rights on \
                         the target than on the source"
                    ));
                }
                continue;
            }
            let steps = self.differences(wanted, held).into_iter();
            let mut parts = Vec::from_iter(steps.map(|step| step.part));
            parts.retain(|part| part != PASSWORD || self.target.has_passwords);
            if !parts.is_empty() {
                lines.push(format!(
                    "txferry did not make the target's role {name}, and so leaves what differs: {}",
                    parts.join(", ")
                ));
            }
        }
        if !self.source.has_passwords {
            lines.push(
                "the source's role may not read pg_authid, so no password is carried; set the \
                 passwords on the target"
                    .to_owned(),
            );
        }
        lines
    }

    /// Whether a role of the target's own has a right that the source's of that name lacks.
    fn is_mightier(&self, group: &str) -> bool {
        const RIGHTS: [&str; 4] = ["superuser", "createrole", "replication", "bypassrls"];
        let on_target = self.mapping.on_target(group);
        let both = self
            .source
            .roles
            .get(group)
            .zip(self.target.roles.get(on_target));
        both.is_some_and(|(theirs, held)| {
            let has_more = |right: &&str| held.has(right) && !theirs.has(right);
            !self.made.contains_key(on_target)
                && !theirs.has("superuser")
                && RIGHTS.iter().any(has_more)
        })
    }

    /// The password comes first, so that no role can log in without it.
    fn differences(&self, wanted: &Role, held: &Role) -> Vec<Step> {
        let (name, quoted) = (&wanted.name, ident(&wanted.name));
        let mut steps = Vec::new();
        let mut alter = |part: &str, clause: String| {
            steps.push(Step::new(
                name,
                part,
                format!("alter role {quoted} {clause}"),
            ));
        };
        let held_password = if self.target.has_passwords {
            Some(&held.password)
        } else {
            self.given_passwords.get(name)
        };
        if self.source.has_passwords && held_password != Some(&wanted.password) {
            alter(PASSWORD, format!("password {}", or_null(&wanted.password)));
        }
        // A time cannot be taken away again, and infinity means the same.
        let valid_until = wanted.valid_until.as_deref().unwrap_or("infinity");
        if wanted.valid_until != held.valid_until
            && held.valid_until.as_deref() != Some(valid_until)
        {
            alter("expiry", format!("valid until {}", literal(valid_until)));
        }
        if wanted.connection_limit != held.connection_limit {
            let limit = wanted.connection_limit;
            alter("connection limit", format!("connection limit {limit}"));
        }
        for (attribute, is_on) in &wanted.attributes {
            if held.has(attribute) != *is_on {
                let no = if *is_on { "" } else { "no" };
                alter(&attribute.to_uppercase(), format!("{no}{attribute}"));
            }
        }
        for setting in &held.settings {
            let name = name_of(setting);
            if !wanted.settings.iter().any(|other| name_of(other) == name) {
                alter(&format!("setting {name}"), reset_clause(setting));
            }
        }
        for setting in &wanted.settings {
            if !held.settings.contains(setting) {
                alter(
                    &format!("setting {}", name_of(setting)),
                    set_clause(setting),
                );
            }
        }
        if wanted.comment != held.comment {
            let sql = format!("comment on role {quoted} is {}", or_null(&wanted.comment));
            steps.push(Step::new(name, "comment", sql));
        }
        steps.extend(self.memberships(wanted, held));
        steps
    }

    fn memberships(&self, wanted: &Role, held: &Role) -> Vec<Step> {
        let has_options = self.target.version >= 16;
        let mut groups = BTreeMap::new();
        for (group, membership) in &wanted.groups {
            // An older server would give every right to a member that is to have none.
            let can_be_said = has_options || membership.inherit || membership.set;
            if can_be_said && !self.is_mightier(group) {
                groups.insert(self.mapping.on_target(group), *membership);
            }
        }
        let member = ident(&wanted.name);
        let mut steps = Vec::new();
        let mut add = |group: &str, sql| {
            steps.push(Step::new(
                &wanted.name,
                format!("membership of {group}"),
                sql,
            ));
        };
        for group in held.groups.keys() {
            let is_providers = is_reserved(group) && !group.starts_with("pg_");
            if !groups.contains_key(group.as_str()) && !is_providers {
                add(group, format!("revoke {} from {member}", ident(group)));
            }
        }
        for (group, membership) in groups {
            let Membership {
                admin,
                inherit,
                set,
            } = membership;
            let quoted = ident(group);
            let grant = format!("grant {quoted} to {member}");
            let sql = match held.groups.get(group) {
                Some(held) if *held == membership || (!has_options && held.admin == admin) => {
                    continue;
                }
                _ if has_options => {
                    format!("{grant} with admin {admin}, inherit {inherit}, set {set}")
                }
                _ if admin => format!("{grant} with admin option"),
                Some(_) => format!("revoke admin option for {quoted} from {member}"),
                None => grant,
            };
            add(group, sql);
        }
        steps
    }
}

fn or_null(text: &Option<String>) -> String {
    text.as_deref().map_or("null".to_owned(), literal)
}
