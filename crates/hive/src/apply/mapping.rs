//! `--map-location`: where on the target external data goes, by where it lies on the source.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result};

use crate::files::location;

/// Folders of the target, by folders of the source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocationMap(BTreeMap<String, String>);

impl LocationMap {
    /// Adds a pair, in place of any for the same `old`.
    pub fn add(&mut self, old: &str, new: &str) -> Result<()> {
        let has_dots = location::parts(new).any(|name| name == "..");
        if !new.contains(":/") || location::path(new).is_empty() || has_dots {
            return Err(
                Error::usage(format!("--map-location: {new} is not the URL of a folder"))
                    .with_help("write it as the target's Hive would, such as hdfs://new/lake"),
            );
        }
        if !old.contains(":/") && !old.starts_with('/') {
            return Err(Error::usage(format!(
                "--map-location: {old} is no URL and no full path"
            )));
        }
        let clashes = |(other_old, other_new): &(&String, &String)| {
            *other_old != old && location::overlap(other_new, new)
        };
        if let Some((other, _)) = self.0.iter().find(clashes) {
            return Err(Error::usage(format!(
                "--map-location would mix the files of {old} and {other} in {new}"
            ))
            .with_help("give each a folder of its own"));
        }
        // Hive spells a local path with one slash.
        let new = location::resolve(new, "").replacen("file:///", "file:/", 1);
        self.0.insert(old.to_owned(), new);
        Ok(())
    }

    /// The target's folder for a location of the source. The longest `old` that has it decides.
    pub fn place_of(&self, source: &str) -> Option<String> {
        let rest = |old| location::within(source, &location::resolve(old, source));
        let matches = self
            .0
            .iter()
            .filter_map(|(old, new)| Some((rest(old)?, new)));
        let (rest, new) = matches.min_by_key(|(rest, _)| rest.len())?;
        Some(location::descend(new, &rest))
    }

    /// Whether a location of the target is in one of the mapped folders.
    pub fn leads_to(&self, target: &str) -> bool {
        self.0
            .values()
            .any(|new| location::within(target, new).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_folder_decides_and_whole_names_must_match() {
        let mut map = LocationMap::default();
        map.add("hdfs://old/lake", "s3a://new/pond/").unwrap();
        map.add("/lake/hot", "file:///fast").unwrap();
        let place = |source| map.place_of(source);
        assert_eq!(place("hdfs://old/lake/t").unwrap(), "s3a://new/pond/t");
        assert_eq!(place("hdfs://old/lake/hot/t").unwrap(), "file:/fast/t");
        assert_eq!(place("hdfs://old/lakeside/t"), None);
        assert!(map.add("/sea", "s3a://new/pond/sea").is_err());
        assert!(map.add("/sea", "pond").is_err());
    }
}
