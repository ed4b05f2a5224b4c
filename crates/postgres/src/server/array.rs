//! Arrays in the text form that the server takes as a parameter.

use std::fmt::Display;

/// An array of numbers, such as `{1,2}`.
pub fn of_numbers(numbers: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = numbers.into_iter().map(|item| item.to_string()).collect();
    format!("{{{}}}", items.join(","))
}

/// An array of any texts, such as `{"a","b"}`.
pub fn of_texts(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items: Vec<String> = texts.into_iter().map(|text| quote(text.as_ref())).collect();
    format!("{{{}}}", items.join(","))
}

fn quote(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{escaped}\"")
}
