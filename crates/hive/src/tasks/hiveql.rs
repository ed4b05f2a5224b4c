//! Names and values as text in HiveQL.
//!
//! A tool may hand the statements to a client that splits a script at each `;`, and Hive replaces
//! `${…}` before it parses. So neither is ever in a statement.

use crate::model::TableName;

/// A metastore allows a column nearly any name, and a backtick in one is doubled.
pub fn ident(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn table(name: &TableName) -> String {
    format!("{}.{}", ident(&name.db), ident(&name.table))
}

pub fn literal(text: &str) -> String {
    let mut quoted = String::from("'");
    for c in text.chars() {
        if c.is_ascii_control() || "'\\;$".contains(c) {
            quoted += &format!("\\{:03o}", u32::from(c));
        } else {
            quoted.push(c);
        }
    }
    quoted + "'"
}

/// `('key' = 'value', …)`.
pub fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    let pair = |(key, value): (&String, &String)| format!("{} = {}", literal(key), literal(value));
    list(pairs.into_iter().map(pair))
}

/// `(a, b, …)`.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(items).join(", "))
}

/// Whether a statement reaches Hive's parser as it is.
pub fn is_intact(statement: &str) -> bool {
    !statement.contains(|c: char| c == ';' || c.is_control()) && !statement.contains("${")
}

/// `PARTITION (key = 'value', …)`, from a partition's name.
///
/// Returns `None` for the partition of nulls, and for a value that needs an escape. Some statements
/// undo escapes there and others do not, so such a partition cannot be named.
pub fn partition(name: &str) -> Option<String> {
    let mut values = Vec::new();
    for part in name.split('/') {
        let (key, value) = part.split_once('=')?;
        let unescape = |text| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8()
                .ok()
        };
        let (key, value) = (unescape(key)?, unescape(value)?);
        let quoted = format!("'{value}'");
        if literal(&value) != quoted || value.contains('"') || value.starts_with("__HIVE_") {
            return None;
        }
        values.push(format!("{} = {quoted}", ident(&key)));
    }
    Some(format!("PARTITION {}", list(values))).filter(|spec| is_intact(spec))
}

/// Whether a URL is one word to `dfs`, names one path, and needs no escape in quotes.
pub fn is_plain_url(url: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "/:._-=@+~".contains(c);
    url.chars().all(is_plain) && !url.starts_with('-')
}

pub fn remove(folder: &str) -> String {
    format!("dfs -rm -r -f -skipTrash {folder}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_ends_its_statement() {
        let quoted = literal("it's; ${x} \\ é\n");
        assert_eq!(quoted, r"'it\047s\073 \044{x} \134 é\012'");
        assert!(is_intact(&quoted));
    }

    #[test]
    fn only_a_partition_with_plain_values_is_named() {
        assert_eq!(
            partition("day=a%2Fb/n=50%25 é").as_deref(),
            Some("PARTITION (`day` = 'a/b', `n` = '50% é')")
        );
        for name in ["k=it%27s", "k=a;b", "k=__HIVE_DEFAULT_PARTITION__", "k=%5C"] {
            assert_eq!(partition(name), None);
        }
    }
}
