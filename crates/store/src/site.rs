//! Hadoop's and Hive's `*-site.xml` files.

use std::collections::BTreeMap;
use std::path::Path;

use txferry_core::{Error, Result};

/// The properties of a file in the folder that an environment variable names. There are none if
/// either is missing.
pub fn site_file(folder_variable: &str, file: &str) -> Result<BTreeMap<String, String>> {
    let Some(folder) = std::env::var_os(folder_variable) else {
        return Ok(BTreeMap::new());
    };
    let path = Path::new(&folder).join(file);
    let text = crate::if_present(std::fs::read_to_string(&path)).map_err(|error| error.to_string());
    text.and_then(|text| text.map_or(Ok(BTreeMap::new()), |text| properties(&text)))
        .map_err(|error| Error::failed(format!("cannot read {}: {error}", path.display())))
}

pub(crate) fn properties(xml: &str) -> Result<BTreeMap<String, String>, String> {
    let options = roxmltree::ParsingOptions {
        allow_dtd: true,
        ..Default::default()
    };
    let document =
        roxmltree::Document::parse_with_options(xml, options).map_err(|error| error.to_string())?;
    let field = |property: roxmltree::Node<'_, '_>, tag| {
        Some(
            property
                .children()
                .find(|child| child.has_tag_name(tag))?
                .text()?
                .trim()
                .to_owned(),
        )
    };
    let properties = document
        .descendants()
        .filter(|node| node.has_tag_name("property"));
    Ok(properties
        .filter_map(|property| Some((field(property, "name")?, field(property, "value")?)))
        .collect())
}
