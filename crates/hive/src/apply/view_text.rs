//! Renames a database in the text of a view.

/// In a view's expanded query, Hive writes each table as `` `db`.`table` `` and each column as ``
/// `alias`.`column` ``. So a database is renamed only where a table is due, or before a function.
pub fn rename_database(query: &str, from: &str, to: &str) -> String {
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
    let tokens = tokens(query);
    let words: Vec<usize> = (0..tokens.len())
        .filter(|at| !tokens[*at].trim().is_empty())
        .collect();
    let word = |nth: usize| {
        words
            .get(nth)
            .map_or(String::new(), |at| tokens[*at].to_lowercase())
    };
    // For each open parenthesis, whether it has a query, and whether that is in its FROM clause.
    let (mut levels, mut is_table_due, mut out) = (vec![(true, false)], false, tokens.clone());
    let renamed = format!("`{to}`");
    for nth in 0..words.len() {
        let (this, level) = (word(nth), levels.len() - 1);
        if this.trim_matches('`') == from
            && word(nth + 1) == "."
            && (is_table_due || word(nth + 3) == "(")
        {
            out[words[nth]] = &renamed;
        }
        match this.as_str() {
            "(" => levels.push((is_table_due, is_table_due)),
            ")" if level > 0 => _ = levels.pop(),
            "from" => levels[level].1 = levels[level].0,
            clause if CLAUSES.contains(&clause) => {
                levels[level] = (levels[level].0 || clause == "select", false)
            }
            _ => {}
        }
        is_table_due =
            levels[levels.len() - 1].1 && ["from", "join", ",", "("].contains(&this.as_str());
    }
    out.concat()
}

fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let mut is_escaped = false;
        let is_end = |c: char| {
            let is_end = c == first && !is_escaped;
            is_escaped = c == '\\' && first != '`' && !is_escaped;
            is_end
        };
        let length = match first {
            '`' | '\'' | '"' => text[1..].find(is_end).map(|at| at + 2),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_databases_of_a_view_are_renamed() {
        let query = "SELECT `s`.`a`, @.`f`(`s`.`b`), '`s`.`t`', extract(day FROM `s`.`c`) FROM @.`s`, @.`u` \
            JOIN (SELECT `s`.`a`, `s`.`b` FROM @.`s` WHERE `s`.`a` > 1) `v` ON (`s`.`a` = `v`.`a`) JOIN `other`.`s` ORDER BY 1, `s`.`a`";
        assert_eq!(
            rename_database(&query.replace('@', "`s`"), "s", "d"),
            query.replace('@', "`d`")
        );
    }
}
