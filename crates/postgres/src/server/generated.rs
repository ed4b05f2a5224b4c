//! Stored generated columns, which no statement can write, so that the target computes them itself.
//!
//! They come out otherwise where a function is not as immutable as it says, or depends on the
//! server's locale.

use txferry_pgschema::install::PORTABLE_ENCODING;
use txferry_pgschema::{Generated, Table};
use txferry_pgwire::{Row, ident};

pub fn columns(table: &Table) -> Vec<String> {
    let stored = table
        .columns
        .iter()
        .filter(|column| column.generated == Generated::Stored);
    stored.map(|column| column.name.clone()).collect()
}

/// A query for one row: a sum over the `others`, and then for each of `generated` a sum over it
/// with the `others`.
pub fn sums(from: &str, others: &[String], generated: &[String]) -> String {
    let sum = |last: Option<&String>| {
        let names: Vec<String> = others.iter().chain(last).map(|name| ident(name)).collect();
        format!(
            "pg_catalog.sum({})",
            portable_hash(&format!("row({})::text", names.join(", ")))
        )
    };
    let sums: Vec<String> = [None]
        .into_iter()
        .chain(generated.iter().map(Some))
        .map(sum)
        .collect();
    format!("select {} from {from}", sums.join(", "))
}

/// A hash of an SQL expression's text that is the same on any server.
pub fn portable_hash(text: &str) -> String {
    let digest = format!(
        "pg_catalog.sha256(pg_catalog.convert_to({text}, ({PORTABLE_ENCODING})::pg_catalog.name))"
    );
    format!("('x' || pg_catalog.encode(pg_catalog.substr({digest}, 1, 8), 'hex'))::bit(64)::int8")
}

/// The columns that differ although the others are equal, by the two ends' answers to [`sums`].
pub fn differing<'a>(generated: &'a [String], ours: &Row, theirs: &Row) -> Vec<&'a str> {
    if ours.opt(0) != theirs.opt(0) {
        return Vec::new();
    }
    let unequal = generated
        .iter()
        .zip(1..)
        .filter(|(_, at)| ours.opt(*at) != theirs.opt(*at));
    unequal.map(|(column, _)| column.as_str()).collect()
}

pub fn explain(column: &str) -> String {
    format!(
        "the target computes other values for the stored generated column {column}; its expression depends on more \
         than the row, or on the server"
    )
}
