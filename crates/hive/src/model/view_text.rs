//! Renames a database in the text of a view.
//!
//! In a view's expanded query, Hive writes each table as `db.table` and each column as
//! `alias.column`, with every name in backticks. An alias may have the name of a database. So a
//! name is changed only where a table must stand, or before a function.

/// The keywords that end a FROM clause.
const CLAUSES: [&str; 14] = [
    "select",
    "where",
    "group",
    "having",
    "order",
    "sort",
    "cluster",
    "distribute",
    "limit",
    "union",
    "window",
    "lateral",
    "intersect",
    "except",
];

/// The whole text, or what an open parenthesis holds.
#[derive(Clone, Copy)]
struct Nesting {
    /// It is a query or a join. Elsewhere FROM can be part of an expression, as in `extract`.
    is_query: bool,
    is_in_from_clause: bool,
}

pub fn rename_database(query: &str, from: &str, to: &str) -> String {
    let renamed = format!("`{to}`");
    let mut tokens = tokens(query);
    // The tokens that are not white space, in lower case, each with its index.
    let words: Vec<(usize, String)> = tokens
        .iter()
        .enumerate()
        .filter(|(_, token)| !token.trim().is_empty())
        .map(|(index, token)| (index, token.to_lowercase()))
        .collect();
    let is_word = |nth: usize, text: &str| words.get(nth).is_some_and(|(_, word)| word == text);
    let mut outer = Vec::new();
    let mut nesting = Nesting {
        is_query: true,
        is_in_from_clause: false,
    };
    let mut is_table_due = false;
    for (nth, (index, word)) in words.iter().enumerate() {
        let is_qualifier = word.trim_matches('`') == from && is_word(nth + 1, ".");
        if is_qualifier && (is_table_due || is_word(nth + 3, "(")) {
            tokens[*index] = &renamed;
        }
        match word.as_str() {
            "(" => {
                outer.push(nesting);
                nesting.is_query = is_table_due;
                nesting.is_in_from_clause = is_table_due;
            }
            ")" => nesting = outer.pop().unwrap_or(nesting),
            "from" => nesting.is_in_from_clause = nesting.is_query,
            clause if CLAUSES.contains(&clause) => {
                nesting.is_query |= clause == "select";
                nesting.is_in_from_clause = false;
            }
            _ => {}
        }
        is_table_due =
            nesting.is_in_from_clause && ["from", "join", ",", "("].contains(&word.as_str());
    }
    tokens.concat()
}

/// Cuts a text into quoted names, strings, comments, words and single characters.
fn tokens(mut text: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let length = match first {
            '`' | '\'' | '"' => quoted_length(text, first),
            '-' if text.starts_with("--") => text.find('\n'),
            _ if is_word(first) => text.find(|c| !is_word(c)),
            _ => Some(first.len_utf8()),
        };
        let (token, rest) = text.split_at(length.unwrap_or(text.len()));
        tokens.push(token);
        text = rest;
    }
    tokens
}

/// The length of the quoted token that starts a text. A backslash escapes in strings, not in names.
fn quoted_length(text: &str, quote: char) -> Option<usize> {
    let mut is_escaped = false;
    for (at, c) in text.char_indices().skip(1) {
        if c == quote && !is_escaped {
            return Some(at + 1);
        }
        is_escaped = c == '\\' && quote != '`' && !is_escaped;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_databases_of_a_view_are_renamed() {
        // Each `@` stands for the database. Every `s` is an alias, a table or part of a string.
        let query = "SELECT `s`.`a`, @.`f`(`s`.`b`), '`s`.`t`', extract(day FROM `s`.`c`) \
            FROM @.`s`, @.`u` \
            JOIN (SELECT `s`.`a`, `s`.`b` FROM @.`s` WHERE `s`.`a` > 1) `v` ON (`s`.`a` = `v`.`a`) \
            JOIN `other`.`s` ORDER BY 1, `s`.`a`";
        assert_eq!(
            rename_database(&query.replace('@', "`s`"), "s", "d"),
            query.replace('@', "`d`")
        );
    }
}
