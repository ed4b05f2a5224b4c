//! Hadoop's and Hive's `*-site.xml` files.

use std::collections::BTreeMap;
use std::path::Path;

use txferry_core::{Error, Result};

use crate::error::if_present;

/// The properties of a file in the folder that an environment variable names. There are none if
/// either is missing.
pub fn site_file(folder_variable: &str, file: &str) -> Result<BTreeMap<String, String>> {
    let Some(folder) = std::env::var_os(folder_variable) else {
        return Ok(BTreeMap::new());
    };
    let path = Path::new(&folder).join(file);
    let unreadable = |reason| Error::failed(format!("cannot read {}: {reason}", path.display()));
    match if_present(std::fs::read_to_string(&path)) {
        Ok(Some(xml)) => properties(&xml).map_err(unreadable),
        Ok(None) => Ok(BTreeMap::new()),
        Err(error) => Err(unreadable(error.to_string())),
    }
}

/// The value of each `<property>` by its name, or why the text is no XML.
pub(crate) fn properties(xml: &str) -> Result<BTreeMap<String, String>, String> {
    let options = roxmltree::ParsingOptions {
        allow_dtd: true,
        ..Default::default()
    };
    let document =
        roxmltree::Document::parse_with_options(xml, options).map_err(|error| error.to_string())?;
    let mut properties = BTreeMap::new();
    for node in document.descendants() {
        if node.has_tag_name("property")
            && let Some(name) = child_text(node, "name")
            && let Some(value) = child_text(node, "value")
        {
            properties.insert(name, value);
        }
    }
    Ok(properties)
}

fn child_text(node: roxmltree::Node<'_, '_>, tag: &str) -> Option<String> {
    let child = node.children().find(|child| child.has_tag_name(tag))?;
    Some(child.text()?.trim().to_owned())
}
