//! Files that name other files by their full paths. A plain copy would lead the target's readers to
//! the source, so each becomes a [`Content::Text`] that names the target's own folder.

use std::collections::BTreeMap;
use std::io::Read;

use txferry_core::{Error, Result};
use txferry_store::{NOT_FOUND, failure};
use wildmatch::WildMatch;

use super::{Files, location};
use crate::image::{Content, File, Folder};

/// The folder for the copies of what a symlink table's files lead to. Hive skips names that start
/// with `_`.
const LINKED: &str = "_linked";
/// The folders in which Spark's streaming sink and Delta list a table's own files.
pub(super) const SELF_NAMING: [&str; 2] = ["_spark_metadata", "_symlink_format_manifest"];
const MAX_TEXT_BYTES: u64 = 256 << 20;

impl Files {
    /// Reads the files of a folder that list its other files.
    pub(super) fn read_self_naming(&self, folder: &mut Folder) -> Result<()> {
        let url = location::resolve(&folder.location, "") + "/";
        let short_url = url.replacen(":///", ":/", 1);
        for index in 0..folder.files.len() {
            let file = &folder.files[index];
            if !file.is_folder() && SELF_NAMING.contains(&file.name.split('/').next().unwrap_or(""))
            {
                let text = self.read_text(folder, file)?.replace(&short_url, &url);
                let mut pieces = Vec::from_iter(text.split(&url).map(str::to_owned));
                pieces
                    .iter_mut()
                    .skip(1)
                    .for_each(|piece| piece.insert(0, '/'));
                folder.files[index].content = Some(Content::Text(pieces).into());
            }
        }
        Ok(())
    }

    /// Adds to the listing of a symlink table's folder the files that its links lead to. `check`
    /// may refuse the URL of one.
    pub fn follow_links(
        &self,
        folder: &mut Folder,
        check: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        let mut all = BTreeMap::new();
        for file in &folder.files {
            let is_skipped = file
                .name
                .split('/')
                .any(|part| part.starts_with(['_', '.']));
            let mut file = file.clone();
            if !file.is_folder() && !is_skipped {
                let mut pieces = vec![String::new()];
                for line in self
                    .read_text(folder, &file)?
                    .lines()
                    .filter(|it| !it.is_empty())
                {
                    let url = location::resolve(line, &folder.location);
                    check(&url)?;
                    for url in self.matches_of(&url)? {
                        pieces.push(format!("/{}\n", name_in(folder, &url)));
                        self.add_linked(folder, &url, &mut all)?;
                    }
                }
                file.content = Some(Content::Text(pieces).into());
            }
            all.insert(file.name.clone(), file);
        }
        folder.files = all.into_values().collect();
        Ok(())
    }

    /// The URLs that a link stands for. Hive 4 follows no pattern, so the target gets none.
    fn matches_of(&self, url: &str) -> Result<Vec<String>> {
        let (parent, last) = url.rsplit_once('/').unwrap_or_default();
        if parent.contains(['*', '?']) || url.contains(['[', '{']) {
            return Err(Error::failed(format!(
                "its link {url} is a pattern that txferry cannot follow"
            ))
            .with_help("use * and ? alone, and only in a link's last name"));
        }
        if !last.contains(['*', '?']) {
            return Ok(vec![url.to_owned()]);
        }
        let pattern = WildMatch::new(last);
        let names = self
            .open(parent)?
            .list("")?
            .into_iter()
            .map(|entry| entry.name);
        let matching = names.filter(|name| pattern.matches(name) && !name.starts_with(['_', '.']));
        let urls = Vec::from_iter(matching.map(|name| location::join(parent, &name)));
        // One that matches nothing is then found missing.
        Ok(if urls.is_empty() {
            vec![url.to_owned()]
        } else {
            urls
        })
    }

    /// Adds the file or the folder that a link leads to, with the folders above it.
    fn add_linked(
        &self,
        folder: &Folder,
        url: &str,
        all: &mut BTreeMap<String, File>,
    ) -> Result<()> {
        if location::within(url, &folder.location).is_some() {
            return Ok(());
        }
        let linked = self.list_folder(url)?;
        if linked.is_missing {
            return Err(
                Error::failed(format!("its link leads to {url}, which is missing"))
                    .with_help("bring that back, or mend the link"),
            );
        }
        for file in &linked.files {
            let url = url_of(&linked, file);
            let name = name_in(folder, &url);
            for parent in location::parents(&name) {
                let name = parent.to_owned();
                all.entry(name.clone()).or_insert(File {
                    name,
                    ..File::default()
                });
            }
            let content = (!file.is_folder()).then(|| Content::At(url).into());
            all.insert(
                name.clone(),
                File {
                    name,
                    content,
                    ..file.clone()
                },
            );
        }
        Ok(())
    }

    fn read_text(&self, folder: &Folder, file: &File) -> Result<String> {
        let url = url_of(folder, file);
        if file.size > Some(MAX_TEXT_BYTES) {
            return Err(Error::failed(format!(
                "{url} lists paths, and is larger than 256 MiB"
            )));
        }
        let mut text = String::new();
        let input = self
            .read(folder, file)
            .map_err(|error| match error.code() {
                Some(NOT_FOUND) => super::changed_while_copied(folder),
                _ => error,
            })?;
        let outcome = input.take(MAX_TEXT_BYTES).read_to_string(&mut text);
        outcome.map_err(|error| failure(error).context(url))?;
        Ok(text)
    }
}

/// Where a listed file lies.
pub fn url_of(folder: &Folder, file: &File) -> String {
    match file.content.as_deref() {
        Some(Content::At(url)) => url.clone(),
        _ => location::join(&folder.location, &file.name),
    }
}

/// The path in a folder's copy for what a link leads to.
fn name_in(folder: &Folder, url: &str) -> String {
    location::within(url, &folder.location).unwrap_or_else(|| {
        let file_system = location::root(url).replace([':', '/'], "_");
        format!("{LINKED}/{file_system}/{}", location::path(url))
    })
}
