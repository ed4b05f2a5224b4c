//! What the fuzz targets share.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// Which file, where in it, what to write there, and whether the file then ends. It is a tuple so
/// that libFuzzer can make one from bytes.
pub type Patch = (u8, u16, Vec<u8>, bool);

/// A copy of a sample, with patches applied. `sample` is a folder's path under `crates`. `finish`
/// gets each file afterwards, and may correct its checksum.
pub fn patched_sample(
    sample: &str,
    patches: &[Patch],
    finish: impl Fn(&Path, &mut Vec<u8>),
) -> TempDir {
    let from = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../crates")
        .join(sample);
    let to = TempDir::new().unwrap();
    let paths = files(&from);
    for (number, path) in paths.iter().enumerate() {
        let mut content = fs::read(path).unwrap();
        for (file, offset, bytes, truncates) in patches {
            if usize::from(*file) % paths.len() != number {
                continue;
            }
            let start = usize::from(*offset) % (content.len() + 1);
            let end = if *truncates {
                content.len()
            } else {
                content.len().min(start + bytes.len())
            };
            content.splice(start..end, bytes.iter().copied());
        }
        finish(path, &mut content);
        let copy = to.path().join(path.strip_prefix(&from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, content).unwrap();
    }
    to
}

/// Every file under a folder, in the order of their paths.
fn files(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            found.push(path);
        }
    }
    found.sort();
    found
}
