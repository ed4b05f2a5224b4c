//! Reads the few forms of DDL that txferry's renderer makes of the simulated schema.

use crate::database::{Action, BASE_TABLE, Operation};

/// Returns `None` for a statement of any other form.
pub fn parse(sql: &str) -> Option<Vec<Operation>> {
    let tables: Vec<u32> = numbered_names(sql, 't');
    let columns: Vec<i16> = numbered_names(sql, 'c');
    let on_each = |actions: Vec<Action>| {
        let mut operations = Vec::new();
        for &table in &tables {
            operations.extend(
                actions
                    .iter()
                    .cloned()
                    .map(|action| Operation { table, action }),
            );
        }
        Some(operations)
    };
    let added = columns.iter().copied().map(Action::AddColumn);
    if sql.contains("REFRESH MATERIALIZED VIEW") {
        Some(vec![Operation {
            table: BASE_TABLE,
            action: Action::Refresh,
        }])
    } else if sql.starts_with("CREATE TABLE") {
        on_each(std::iter::once(Action::Create).chain(added).collect())
    } else if sql.starts_with("DROP TABLE") {
        on_each(vec![Action::Drop])
    } else if sql.starts_with("TRUNCATE") {
        on_each(vec![Action::Truncate])
    } else if sql.starts_with("ALTER TABLE") && sql.contains(" ADD ") {
        on_each(added.collect())
    } else if sql.starts_with("ALTER TABLE") && sql.contains(" DROP ") {
        on_each(columns.iter().copied().map(Action::DropColumn).collect())
    } else {
        None
    }
}

/// The numbers of the names such as `t20000` or `c3`.
fn numbered_names<T: std::str::FromStr>(sql: &str, prefix: char) -> Vec<T> {
    let words = sql.split(|character: char| !character.is_ascii_alphanumeric());
    words
        .filter_map(|word| word.strip_prefix(prefix)?.parse().ok())
        .collect()
}
