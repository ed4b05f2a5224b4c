//! What the fuzz targets share.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// Which file, where in it, what to write there, and whether the file then ends.
pub type Patch = (u8, u16, Vec<u8>, bool);

/// A copy of one of the log crate's samples, with patches applied. `reseal` may mend a file's checksum afterwards.
pub fn patched_sample(
    sample: &str,
    patches: &[Patch],
    reseal: impl Fn(&Path, &mut Vec<u8>),
) -> TempDir {
    let from = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../crates/log/tests/samples")
        .join(sample);
    let (to, paths) = (TempDir::new().unwrap(), files(&from));
    for (number, path) in paths.iter().enumerate() {
        let mut content = fs::read(path).unwrap();
        for (_, offset, bytes, cut) in patches
            .iter()
            .filter(|patch| usize::from(patch.0) % paths.len() == number)
        {
            let start = usize::from(*offset) % (content.len() + 1);
            let end = if *cut {
                content.len()
            } else {
                content.len().min(start + bytes.len())
            };
            content.splice(start..end, bytes.iter().copied());
        }
        reseal(path, &mut content);
        let copy = to.path().join(path.strip_prefix(&from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, content).unwrap();
    }
    to
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}
