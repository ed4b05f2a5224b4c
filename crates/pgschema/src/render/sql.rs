//! Pieces of SQL that several kinds of object share.

use txferry_pgwire::sqlstate::WARNING_FOR_USER;
use txferry_pgwire::{ident, literal};

use crate::record::Def;
use crate::{Record, Schema};

/// The errors of a statement that another replication has already run.
pub(super) const DONE_BY_ANOTHER: &str = "duplicate_object OR duplicate_table \
    OR duplicate_function OR duplicate_schema OR duplicate_column OR undefined_object \
    OR undefined_table OR undefined_function OR undefined_column OR invalid_schema_name \
    OR dependent_objects_still_exist";

/// A PL/pgSQL block as one statement.
pub(super) fn block(body: &str) -> String {
    format!("DO {}", literal(&format!("BEGIN {body} END")))
}

/// A statement inside a block, where its own text cannot be mistaken for PL/pgSQL.
pub(super) fn execute(sql: &str) -> String {
    format!("EXECUTE {};", literal(sql))
}

pub(super) fn tolerant(sql: &str, errors: &str) -> String {
    block(&format!(
        "{} EXCEPTION WHEN {errors} THEN NULL;",
        execute(sql)
    ))
}

/// A handler for the errors that say nothing about the statement, and after which it is tried again
/// or the load stops.
pub(super) const RAISE_IF_PASSING: &str = "WHEN transaction_rollback OR insufficient_resources \
    OR lock_not_available OR operator_intervention OR system_error THEN RAISE;";

/// Tells the user of a difference, from inside a block. Each `%` in `message` takes one of the SQL
/// expressions.
///
/// Unlike a WARNING, an INFO is sent whatever `client_min_messages` is.
pub(super) fn warn(subject: &str, message: &str, expressions: &[&str]) -> String {
    let format = literal(&format!("{}{message}", subject.replace('%', "%%")));
    let arguments: String = expressions
        .iter()
        .map(|expression| format!(", {expression}"))
        .collect();
    format!("RAISE INFO {format}{arguments} USING ERRCODE = '{WARNING_FOR_USER}';")
}

/// Runs a statement with one setting changed.
pub(super) fn with_setting(setting: &str, value: &str, sql: &str) -> String {
    let set = |value: &str| format!("PERFORM pg_catalog.set_config('{setting}', {value}, true);");
    let change = set(&literal(value));
    let restore = set("former");
    block(&format!(
        "DECLARE former pg_catalog.text := pg_catalog.current_setting('{setting}'); BEGIN \
         {change} {} {restore} END;",
        execute(sql)
    ))
}

/// Runs a statement as `role`. If that role is missing or lacks a right, or the session may not
/// become it, the session runs the statement as itself.
pub(super) fn as_role_if_allowed(role: &str, sql: &str) -> String {
    let as_role = execute(&with_setting("role", role, sql));
    let as_loader = execute(sql);
    block(&format!(
        "{as_role} EXCEPTION WHEN insufficient_privilege OR invalid_parameter_value \
         THEN {as_loader}"
    ))
}

pub(super) fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// `text` where the condition holds.
pub(super) fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

pub(super) fn prefixed(prefix: &str, text: Option<&String>) -> String {
    text.map_or(String::new(), |text| format!("{prefix}{text}"))
}

/// The table or domain that a record is a part of.
pub(super) fn whole(schema: &Schema, part: &Record) -> String {
    part.parent
        .and_then(|parent| schema.sql_name(parent))
        .unwrap_or_default()
}

pub(super) fn is_on_domain(schema: &Schema, part: &Record) -> bool {
    part.parent
        .and_then(|parent| schema.get(parent))
        .is_some_and(|whole| whole.keyword == "DOMAIN")
}

/// What follows the keyword in ALTER, DROP and COMMENT ON.
pub(super) fn identity(schema: &Schema, record: &Record) -> String {
    let name = schema.name_of(record);
    match &record.def {
        Def::Check(_) | Def::ForeignKey(_) | Def::Hook(_) | Def::Policy(_) => {
            format!(
                "{name} ON {}{}",
                when(is_on_domain(schema, record), "DOMAIN "),
                whole(schema, record)
            )
        }
        Def::UserMapping => format!(
            "FOR {} SERVER {}",
            role(schema, &record.name),
            whole(schema, record)
        ),
        Def::DefaultPrivileges { .. } => {
            let owner = record
                .owner
                .as_deref()
                .filter(|_| !schema.settings.roles.no_owner);
            let owner = owner.map_or(String::new(), |owner| {
                format!("FOR ROLE {}", role(schema, owner))
            });
            format!(
                "{owner}{}",
                prefixed(
                    " IN SCHEMA ",
                    schema.schema_name(record).map(ident).as_ref()
                )
            )
        }
        _ if record.keyword == "ROUTINE" => by_inputs(&format!("{name}{}", record.suffix)),
        _ => format!("{name}{}", record.suffix),
    }
}

/// A routine's name and input types, marked as such. Without any mode, the list could also be taken
/// for all the parameters of a procedure that has OUT ones.
pub(super) fn by_inputs(signature: &str) -> String {
    let mut is_quoted = false;
    let opening = signature.find(|c| {
        is_quoted ^= c == '"';
        c == '(' && !is_quoted
    });
    match opening.map(|at| signature.split_at(at + 1)) {
        Some((name, types)) if types != ")" => format!("{name}IN {types}"),
        _ => signature.to_owned(),
    }
}

pub(super) fn reference(schema: &Schema, record: &Record) -> String {
    format!("{} {}", record.keyword, identity(schema, record))
}

/// A source role on the target. No role can be called `public`.
pub(super) fn role(schema: &Schema, role: &str) -> String {
    if role == "public" {
        "PUBLIC".to_owned()
    } else {
        ident(schema.settings.roles.on_target(role))
    }
}

fn split(option: &str) -> (&str, &str) {
    option.split_once('=').unwrap_or((option, ""))
}

/// The RESET and SET clauses that leave storage parameters in the source's order.
pub(super) fn storage_clauses(old: &[String], new: &[String]) -> Vec<String> {
    let name = |option: &str| {
        split(option)
            .0
            .split('.')
            .map(ident)
            .collect::<Vec<_>>()
            .join(".")
    };
    let gone = list(
        old.iter()
            .map(|option| name(option))
            .filter(|key| new.iter().all(|option| name(option) != *key)),
    );
    let set = list(
        new.iter()
            .map(|option| format!("{} = {}", name(option), literal(split(option).1))),
    );
    let clauses = [("RESET", gone), ("SET", set)]
        .into_iter()
        .filter(|(_, items)| old != new && !items.is_empty());
    clauses
        .map(|(verb, items)| format!("{verb} ({items})"))
        .collect()
}

/// The OPTIONS clause that changes a foreign object's options.
pub(super) fn options_clause(old: &[String], new: &[String]) -> Option<String> {
    let has = |options: &[String], key: &str| options.iter().any(|option| split(option).0 == key);
    let gone = old
        .iter()
        .map(|option| split(option).0)
        .filter(|key| !has(new, key));
    let mut items: Vec<String> = gone.map(|key| format!("DROP {}", ident(key))).collect();
    for (key, value) in new
        .iter()
        .filter(|option| !old.contains(option))
        .map(|option| split(option))
    {
        items.push(format!(
            "{} {} {}",
            if has(old, key) { "SET" } else { "ADD" },
            ident(key),
            literal(value)
        ));
    }
    (!items.is_empty()).then(|| format!("OPTIONS ({})", list(items)))
}

/// The OPTIONS of a CREATE, where a validator may insist on some.
pub(super) fn initial_options(options: &[String]) -> String {
    let items = list(
        options
            .iter()
            .map(|option| split(option))
            .map(|(key, value)| format!("{} {}", ident(key), literal(value))),
    );
    if items.is_empty() {
        items
    } else {
        format!(" OPTIONS ({items})")
    }
}
