//! The listing of a folder on the source.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use txferry_store::Access;

use super::is_default;

/// A folder of the source, with what it held when it was listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Folder {
    pub location: String,
    /// Its files and folders at any depth, sorted by name. In a transactional table, only those
    /// that a reader would use after the batch.
    pub files: Vec<File>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Option<Arc<Access>>,
    /// There was no such folder. That does not show that its rows have gone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_missing: bool,
}

/// A file or a folder in a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    /// Its path from the listed folder.
    pub name: String,
    /// `None` for a folder.
    pub size: Option<u64>,
    /// In milliseconds since 1970.
    pub modified: u64,
    /// In a dump: the number of the increment that holds its bytes, and of the blob there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blob: Option<(u64, u64)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: Option<Arc<Access>>,
    /// `None` if its bytes are those of the file with its name in the listed folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content: Option<Box<Content>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The bytes are those of the file at this URL.
    At(String),
    /// The file names its own folder. These are the pieces of its text, and each end has the URL of
    /// its folder between them.
    Text(Vec<String>),
}

impl Folder {
    pub fn has_files(&self) -> bool {
        self.files.iter().any(|file| !file.is_folder())
    }
}

impl File {
    /// Looks a name up in a listing, which must be sorted by name.
    pub fn find<'a>(listing: &'a [File], name: &str) -> Option<&'a File> {
        let found = listing.binary_search_by(|file| file.name.as_str().cmp(name));
        found.ok().map(|index| &listing[index])
    }

    pub fn is_folder(&self) -> bool {
        self.size.is_none()
    }

    /// The pieces of a [`Content::Text`].
    pub fn text(&self) -> Option<&[String]> {
        match self.content.as_deref()? {
            Content::Text(pieces) => Some(pieces),
            Content::At(_) => None,
        }
    }

    /// Whether it has bytes that a listing does not hold.
    pub fn needs_blob(&self) -> bool {
        !self.is_folder() && self.text().is_none()
    }

    pub fn has_size_and_time_of(&self, other: &File) -> bool {
        self.size == other.size && self.modified == other.modified
    }
}
