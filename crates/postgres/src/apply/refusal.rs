//! What the user is told when the target refuses a DDL statement. The server's code decides the
//! remedy, since not every refusal can be put right on the target.

use txferry_core::{Error, ErrorKind};
use txferry_job::as_argument;
use txferry_pgschema::Ddl;
use txferry_pgwire::sqlstate::{
    CLASS_INSUFFICIENT_RESOURCES, DEPENDENT_OBJECTS_STILL_EXIST, DUPLICATE_COLUMN,
    DUPLICATE_FUNCTION, DUPLICATE_OBJECT, DUPLICATE_SCHEMA, DUPLICATE_TABLE, FEATURE_NOT_SUPPORTED,
    INSUFFICIENT_PRIVILEGE, INVALID_SCHEMA_NAME, INVALID_TABLE_DEFINITION, RAISE_EXCEPTION,
    READ_ONLY_SQL_TRANSACTION, SYNTAX_ERROR, UNDEFINED_COLUMN, UNDEFINED_FILE, UNDEFINED_FUNCTION,
    UNDEFINED_OBJECT, UNDEFINED_TABLE,
};
use txferry_stream::loader::retry::{encoding_help, is_about_rows, offer_skip};

use super::sandbox;

/// Names the statement that the target refused, and the way out.
pub fn schema_error(error: Error, ddl: &Ddl) -> Error {
    const SHOWN_CHARS: usize = 200;
    if error.kind() != ErrorKind::Failed {
        return error;
    }
    // The options of a user mapping hold passwords.
    let before_options = ddl.sql.split(" OPTIONS").next().unwrap_or_default();
    let head: String = before_options.chars().take(SHOWN_CHARS).collect();
    let help = if error.code() == Some(INSUFFICIENT_PRIVILEGE) && sandbox::may_open(&ddl.sql) {
        "this may run a user's code, and so runs as the object's owner: give the owner that right \
         on the target, let txferry's role be a member of the owner, and run again"
    } else {
        remedy(&error)
    };
    let error = error
        .context(format!("the target refused `{head}`"))
        .with_help(help);
    match &ddl.object {
        Some(object) => offer_skip(error, object),
        None => error,
    }
}

pub fn sequence_error(error: Error, name: &str) -> Error {
    let help = format!(
        "if it was changed or dropped on the target, `txferry resync {}` makes it again",
        as_argument(name)
    );
    let error = error.context(format!("cannot set the sequence {name}"));
    offer_skip(error.with_help(help), name)
}

pub fn remedy(error: &Error) -> &'static str {
    if let Some(help) = encoding_help(error) {
        return help;
    }
    let code = error.code().unwrap_or_default();
    match code {
        UNDEFINED_OBJECT => {
            "create what is missing on the target, and run again; for a role, --roles, \
             --map-role or --no-owner will do too"
        }
        UNDEFINED_TABLE | UNDEFINED_COLUMN | INVALID_SCHEMA_NAME => {
            "if what is missing was dropped or renamed on the target, put it back and run again, or \
             have `txferry resync` make it again"
        }
        UNDEFINED_FUNCTION => {
            "if the function was dropped on the target, put it back and run again; if the \
             target's version of PostgreSQL lacks it, stop using it on the source and run with \
             --reconcile"
        }
        UNDEFINED_FILE => "install the missing file on the target's server, and run again",
        DUPLICATE_TABLE
        | DUPLICATE_COLUMN
        | DUPLICATE_FUNCTION
        | DUPLICATE_OBJECT
        | DUPLICATE_SCHEMA
        | INVALID_TABLE_DEFINITION
        | DEPENDENT_OBJECTS_STILL_EXIST => {
            "drop or rename the target's own object that is in the way, and run again"
        }
        INSUFFICIENT_PRIVILEGE => {
            "give txferry's role that right on the target, or connect as a superuser, and run again"
        }
        RAISE_EXCEPTION => {
            "a function raised this on the target, such as that of an event trigger: put that \
             right there, and run again"
        }
        SYNTAX_ERROR | FEATURE_NOT_SUPPORTED => {
            "the target's server may lack this feature: use one with the source's version and \
             build, or stop using the feature on the source and run with --reconcile"
        }
        _ if code == READ_ONLY_SQL_TRANSACTION
            || code.starts_with(CLASS_INSUFFICIENT_RESOURCES) =>
        {
            "put that right on the target's server, and run again"
        }
        _ if is_about_rows(error) => {
            "a value does not fit: if it was changed on the target, undo that and run again; if \
             the source has it too, correct it there and run with --reconcile"
        }
        _ => {
            "if a change on the target explains this, undo it and run again; otherwise change the \
             object on the source, and run with --reconcile"
        }
    }
}
