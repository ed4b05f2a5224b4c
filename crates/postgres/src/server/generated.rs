//! Stored generated columns. No statement can write them, so the target computes them itself.
//!
//! The target gets other values than the source if a function is not as immutable as it says, or
//! depends on the server's locale. The queries here find such columns.

use txferry_pgschema::install::PORTABLE_ENCODING;
use txferry_pgschema::{Generated, Table};
use txferry_pgwire::{Row, ident};

/// The names of a table's stored generated columns.
pub fn columns(table: &Table) -> Vec<String> {
    table
        .columns
        .iter()
        .filter(|column| column.generated == Generated::Stored)
        .map(|column| column.name.clone())
        .collect()
}

/// A query for one row of checksums over the relation `from`.
///
/// The first checksum covers the columns `others`. Then comes one for each column in `generated`,
/// which covers that column together with the `others`.
pub fn sums(from: &str, others: &[String], generated: &[String]) -> String {
    let mut sums = vec![sum_of_hashes(others)];
    for column in generated {
        sums.push(sum_of_hashes(others.iter().chain([column])));
    }
    format!("select {} from {from}", sums.join(", "))
}

fn sum_of_hashes<'a>(columns: impl IntoIterator<Item = &'a String>) -> String {
    format!("pg_catalog.sum({})", portable_hash(&row_as_text(columns)))
}

/// An SQL expression for the values of some columns as one text.
pub fn row_as_text<'a>(columns: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<String> = columns.into_iter().map(|name| ident(name)).collect();
    format!("row({})::text", names.join(", "))
}

/// An SQL expression that hashes the expression `text`, with the same result on any server.
pub fn portable_hash(text: &str) -> String {
    let bytes = format!("pg_catalog.convert_to({text}, ({PORTABLE_ENCODING})::pg_catalog.name)");
    let digest = format!("pg_catalog.sha256({bytes})");
    format!("('x' || pg_catalog.encode(pg_catalog.substr({digest}, 1, 8), 'hex'))::bit(64)::int8")
}

/// The generated columns that differ although all other columns are equal, judged by the two
/// ends' answers to [`sums`].
pub fn differing<'a>(generated: &'a [String], source: &Row, target: &Row) -> Vec<&'a str> {
    let mut differing = Vec::new();
    if source.opt(0) != target.opt(0) {
        return differing;
    }
    for (index, column) in generated.iter().enumerate() {
        if source.opt(index + 1) != target.opt(index + 1) {
            differing.push(column.as_str());
        }
    }
    differing
}

/// What the user is told about a column that [`differing`] has returned.
pub fn explain(column: &str) -> String {
    format!(
        "the target computes other values for the stored generated column {column}; its \
         expression depends on more than the row, or on the server"
    )
}
