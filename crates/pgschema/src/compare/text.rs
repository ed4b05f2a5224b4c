//! Statements as text: when two that a server has printed mean the same, and how one is shown to
//! the user.

/// The most of a statement that a difference quotes.
const QUOTED_CHARS: usize = 200;

/// Part of a statement on one line, without secrets. If it is long, that is the part where it
/// departs from `other`.
pub(super) fn excerpt(sql: &str, other: &str) -> String {
    let on_one_line = |sql: &str| {
        hide_secrets(sql)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    let line = on_one_line(sql);
    let other = on_one_line(other);
    let shared = line
        .chars()
        .zip(other.chars())
        .take_while(|(ours, theirs)| ours == theirs)
        .count();
    let skipped = if shared > QUOTED_CHARS * 3 / 4 {
        shared - QUOTED_CHARS / 2
    } else {
        0
    };
    let shown: String = line.chars().skip(skipped).take(QUOTED_CHARS).collect();
    let ellipsis = |is_cut: bool| if is_cut { "…" } else { "" };
    format!(
        "{}{shown}{}",
        ellipsis(skipped > 0),
        ellipsis(line.chars().count() > skipped + QUOTED_CHARS)
    )
}

/// Leaves out the values of a user mapping's options, and those of any other options that look like
/// secrets.
fn hide_secrets(mut sql: &str) -> String {
    const IN_NAMES: [&str; 7] = [
        "pass",
        "pwd",
        "secret",
        "token",
        "key",
        "credential",
        "auth",
    ];
    /// Of a connection string or a URL with a login.
    const IN_VALUES: [&str; 6] = ["password", "pwd", "secret", "token", "key=", "@"];
    let has_any =
        |text: &str, signs: &[&str]| signs.iter().any(|sign| text.to_lowercase().contains(sign));
    let is_mapping = sql.starts_with("CREATE USER MAPPING");
    let mut shown = String::new();
    let mut in_options = false;
    let mut name = "";
    while let Some((token, rest)) = split_token(sql) {
        match token {
            "OPTIONS" | ")" => in_options = token != ")",
            _ if token.starts_with('"') => name = token,
            _ => {}
        }
        let is_value = in_options && token.starts_with('\'');
        let is_secret =
            is_value && (is_mapping || has_any(name, &IN_NAMES) || has_any(token, &IN_VALUES));
        shown += if is_secret { "…" } else { token };
        sql = rest;
    }
    shown
}

/// A token, or a name with its qualifiers.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Word<'a> {
    parts: Vec<&'a str>,
    /// It is a quoted name, and stands where neither a function nor a type must.
    may_be_column: bool,
}

impl Word<'_> {
    fn is(&self, token: &str) -> bool {
        self.parts == [token]
    }

    /// Whether this is `bare` with a qualifier that a server may leave out.
    fn qualifies(&self, bare: &Word) -> bool {
        self.parts.split_first().is_some_and(|(qualifier, rest)| {
            rest == bare.parts && (self.may_be_column || *qualifier == "\"pg_catalog\"")
        })
    }
}

/// Whether the last words are `EXTRACT(`. An opening parenthesis is kept as an empty word.
fn opens_extract(words: &[Word]) -> bool {
    matches!(words, [.., name, open] if name.is("EXTRACT") && open.is(""))
}

/// A statement less what changes when the server reads it back from its own text: casts to text
/// move into an array, and nested ANDs and ORs flatten.
pub(super) fn essence(sql: &str) -> Vec<Word<'_>> {
    const OPERATORS: [&str; 11] = ["AND", "OR", "+", "-", "*", "/", "%", "^", "|", "&", "#"];
    let word = |token| Word {
        parts: vec![token],
        may_be_column: false,
    };
    let tokens = tokens(sql);
    let mut kept: Vec<Word> = Vec::new();
    // For each open parenthesis: its place in `kept`, and its operator.
    let mut open: Vec<(usize, &str)> = Vec::new();
    // The depths at which the first arm of a set operation has ended. The other arms' labels mean
    // nothing.
    let mut later_arms: Vec<usize> = Vec::new();
    let mut rest = tokens.as_slice();
    loop {
        later_arms.retain(|depth| *depth <= open.len());
        if matches!(rest, ["UNION" | "INTERSECT" | "EXCEPT", ..]) {
            later_arms.push(open.len());
        }
        rest = match rest {
            [] => return kept.into_iter().filter(|word| !word.is("")).collect(),
            [":", ":", "\"text\"", "[", "]", rest @ ..] | [":", ":", "\"text\"", rest @ ..] => rest,
            ["AS", label, rest @ ..]
                if label.starts_with('"') && later_arms.contains(&open.len()) =>
            {
                rest
            }
            // XMLSERIALIZE's default, printed from 16 on.
            ["NO", "INDENT", rest @ ..] => rest,
            // A keyword from 17 on, and then printed without quotes.
            ["json", rest @ ..] => {
                kept.push(word("\"json\""));
                rest
            }
            ["(", rest @ ..] => {
                if let Some(function) = kept.last_mut() {
                    function.may_be_column = false;
                }
                open.push((kept.len(), ""));
                kept.push(word(""));
                rest
            }
            [")", rest @ ..] => {
                if let Some((at, operator)) = open.pop() {
                    let is_in_its_like = rest.first() == Some(&operator)
                        || open.last().is_some_and(|outer| outer.1 == operator);
                    let flattens = matches!(operator, "AND" | "OR") && is_in_its_like;
                    if !operator.is_empty() && !flattens {
                        kept[at] = word("(");
                        kept.push(word(")"));
                    }
                }
                rest
            }
            [".", part, rest @ ..]
                if kept
                    .last()
                    .is_some_and(|name| name.parts[0].starts_with('"')) =>
            {
                if let Some(name) = kept.last_mut() {
                    name.parts.push(part);
                }
                rest
            }
            // Only some releases quote the field.
            [field, rest @ ..] if opens_extract(&kept) => {
                kept.push(word(field.trim_matches('"')));
                rest
            }
            [token, rest @ ..] => {
                if let Some(innermost) = open.last_mut().filter(|_| OPERATORS.contains(token)) {
                    innermost.1 = token;
                }
                let is_type = kept.last().is_some_and(|before| before.is(":"));
                kept.push(Word {
                    may_be_column: token.starts_with('"') && !is_type,
                    ..word(token)
                });
                rest
            }
        };
    }
}

/// An object's name in DDL, in a form that does not depend on the version that printed it.
pub(super) fn key(name: &str) -> String {
    essence(name)
        .iter()
        .map(|word| word.parts.join("."))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Whether two versions could print one statement so. Either may leave out a column's qualifier or
/// its label, but where both print one, it must be the same.
pub(super) fn are_alike<'a>(mut one: &'a [Word<'a>], mut other: &'a [Word<'a>]) -> bool {
    let after_label = |words: &'a [Word<'a>]| match words {
        [word, label, rest @ ..] if word.is("AS") && label.parts[0].starts_with('"') => Some(rest),
        _ => None,
    };
    loop {
        (one, other) = match (one, other) {
            ([], []) => return true,
            ([a, one @ ..], [b, other @ ..])
                if a.parts == b.parts || a.qualifies(b) || b.qualifies(a) =>
            {
                (one, other)
            }
            // Only some versions put AS before a table's alias.
            ([word, one @ ..], [alias, ..]) if word.is("AS") && one.first() == Some(alias) => {
                (one, other)
            }
            ([alias, ..], [word, other @ ..]) if word.is("AS") && other.first() == Some(alias) => {
                (one, other)
            }
            _ => match (after_label(one), after_label(other)) {
                (Some(one), _) => (one, other),
                (_, Some(other)) => (one, other),
                _ => return false,
            },
        };
    }
}

/// Words, quoted strings and single marks.
fn tokens(mut sql: &str) -> Vec<&str> {
    std::iter::from_fn(|| {
        let (token, rest) = split_token(sql.trim_start())?;
        sql = rest;
        Some(token)
    })
    .collect()
}

fn split_token(sql: &str) -> Option<(&str, &str)> {
    let length = match sql.chars().next()? {
        quote @ ('\'' | '"') => {
            // A doubled quote reads as the end of one string and the start of the next.
            let mut end = 0;
            while sql[end..].starts_with(quote) {
                end = sql[end + 1..]
                    .find(quote)
                    .map_or(sql.len(), |at| end + at + 2);
            }
            end
        }
        first => sql
            .find(|c: char| !c.is_alphanumeric() && c != '_')
            .unwrap_or(sql.len())
            .max(first.len_utf8()),
    };
    Some(sql.split_at(length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trip_through_the_server_is_no_difference() {
        for (first, again) in [
            (
                r#"CHECK ((("k")::"text" = ANY ((ARRAY['a'::character varying])::"text"[])))"#,
                r#"CHECK ((("k")::"text" = ANY (ARRAY[('a'::character varying)::"text"])))"#,
            ),
            (
                r#"SELECT "a" UNION SELECT 'x'::"name""#,
                r#"SELECT "a" UNION SELECT 'x'::"name" AS "name""#,
            ),
            (
                r#"CHECK (((("a" >= 1) AND ("a" <= 2)) AND "b"))"#,
                r#"CHECK ((("a" >= 1) AND ("a" <= 2) AND "b"))"#,
            ),
        ] {
            assert_eq!(essence(first), essence(again));
        }
    }

    #[test]
    fn another_versions_way_of_printing_is_no_difference() {
        for (older, newer) in [
            (
                r#"SELECT "t"."a" FROM "s"."t""#,
                r#"SELECT "a" FROM "s"."t""#,
            ),
            (
                r#"SELECT "t"."t", ("t"."a")."f", "x""y"."b""#,
                r#"SELECT "t", ("a")."f", "b""#,
            ),
            (r#"UPDATE "s"."t" "x" SET"#, r#"UPDATE "s"."t" AS "x" SET"#),
            (
                r#"XMLSERIALIZE(CONTENT "a" AS "text")"#,
                r#"XMLSERIALIZE(CONTENT "a" AS "text" NO INDENT)"#,
            ),
            (
                r#"SELECT 1, EXTRACT(day FROM "t"."a")"#,
                r#"SELECT 1 AS "?column?", EXTRACT("day" FROM "a")"#,
            ),
        ] {
            assert!(
                are_alike(&essence(older), &essence(newer))
                    && are_alike(&essence(newer), &essence(older)),
                "{older}"
            );
        }
    }

    #[test]
    fn no_secret_is_shown() {
        let options = r#" OPTIONS ("host" 'db', "api_key" 'it''s)', "url"  E'x://a:b@c\\')"#;
        let shown = |head: &str| hide_secrets(&format!("{head}{options}")).split_off(head.len());
        assert_eq!(
            shown("CREATE SERVER s"),
            r#" OPTIONS ("host" 'db', "api_key" …, "url"  E…)"#
        );
        assert_eq!(
            shown("CREATE USER MAPPING"),
            r#" OPTIONS ("host" …, "api_key" …, "url"  E…)"#
        );
    }

    #[test]
    fn another_meaning_is_a_difference() {
        for (one, other) in [
            ("((a OR b) AND c)", "(a OR (b AND c))"),
            ("((a + b) * c)", "(a + (b * c))"),
            ("((a - b) - c)", "(a - (b - c))"),
            ("((a % b) % c)", "(a % (b % c))"),
            ("DEFAULT 'a  b'", "DEFAULT 'a b'"),
            ("DEFAULT 1.5", "DEFAULT 2.5"),
            ("DEFAULT 1.5", "DEFAULT 5"),
            (
                r#"SELECT 1 AS "a" UNION SELECT 2"#,
                r#"SELECT 1 AS "b" UNION SELECT 2"#,
            ),
            (r#"FROM "a"."t""#, r#"FROM "b"."t""#),
            (r#"DEFAULT "s"."now"()"#, r#"DEFAULT "now"()"#),
            (r#"NULL::"s"."date""#, r#"NULL::"date""#),
            (
                r#"CREATE DOMAIN "d" AS "date""#,
                r#"CREATE DOMAIN "d" AS "uuid""#,
            ),
        ] {
            assert!(
                essence(one) != essence(other) && !are_alike(&essence(one), &essence(other)),
                "{one}"
            );
        }
    }
}
