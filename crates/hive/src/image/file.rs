//! The listing of a folder on the source.

use serde::{Deserialize, Serialize};

/// A folder of the source, with what it held when it was listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Folder {
    pub location: String,
    /// Its files and folders at any depth, sorted by name. In a transactional table, only those
    /// that a reader would use after the batch.
    pub files: Vec<File>,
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

    pub fn has_size_and_time_of(&self, other: &File) -> bool {
        self.size == other.size && self.modified == other.modified
    }
}
