//! Brings the names in a record's printed definitions up to date.
//!
//! A command takes no lock against the renaming of a type, a function, a sequence or a schema that it
//! names. If such a rename commits first, the command's record arrives with a name that is gone.

use std::collections::BTreeMap;

use crate::{Record, Schema};

impl Schema {
    /// Corrects the stored record of which `sent` has just arrived.
    pub(crate) fn respell(&mut self, sent: &Record) {
        let outdated = sent.names.iter().filter_map(|(id, printed)| {
            let present = self.sql_name(*id)?;
            // An object that has been dropped is printed as a number.
            let is_qualified = printed.starts_with('"') && printed.contains("\".\"");
            (is_qualified && present != *printed).then(|| (in_json(printed), in_json(&present)))
        });
        let outdated = BTreeMap::from_iter(outdated);
        let Some(record) = self.get(sent.id).filter(|_| !outdated.is_empty()) else {
            return;
        };
        let printed = serde_json::to_string(&(&record.def, &record.suffix)).unwrap_or_default();
        if let Ok((def, suffix)) = serde_json::from_str(&replace_all(&printed, &outdated)) {
            self.insert(Record {
                def,
                suffix,
                ..record.clone()
            });
        }
    }
}

/// A text as it stands within a JSON string.
fn in_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// In one pass, since two objects may have swapped their names.
fn replace_all(mut text: &str, replacements: &BTreeMap<String, String>) -> String {
    let mut result = String::new();
    loop {
        let found = replacements
            .iter()
            .filter_map(|(old, new)| Some((text.find(old)?, old, new)));
        let Some((at, old, new)) = found.min() else {
            return result + text;
        };
        result += &text[..at];
        result += new;
        text = &text[at + old.len()..];
    }
}
