//! Where PostgreSQL's server programs are.

use std::env;
use std::path::{Path, PathBuf};

use txferry_core::{Error, Result};

/// Folders that hold one folder for each installed version, and what those folders' names start
/// with.
const USUAL_PLACES: [(&str, &str); 5] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql@"),
    ("/usr/local/opt", "postgresql@"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
];

/// The folder of `initdb` and `pg_ctl`: `PG_BIN`, else the first on `PATH`, else the newest in the
/// usual places.
pub fn programs() -> Result<PathBuf> {
    if let Some(folder) = env::var_os("PG_BIN").filter(|folder| !folder.is_empty()) {
        return server_folder(Path::new(&folder)).ok_or_else(|| {
            Error::failed(format!(
                "PG_BIN is {}, which does not hold initdb and pg_ctl",
                folder.display()
            ))
            .with_help("set PG_BIN to the bin folder of a PostgreSQL server, or unset it")
        });
    }
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(installed_versions())
        .find_map(|folder| server_folder(&folder))
        .ok_or_else(|| {
            Error::failed("cannot find PostgreSQL's server programs").with_help(
                "install PostgreSQL 14 or later, or set PG_BIN to the folder that holds initdb",
            )
        })
}

/// The real folder of the server that is in `folder`, or that is linked from there.
fn server_folder(folder: &Path) -> Option<PathBuf> {
    let initdb = folder.join("initdb").canonicalize().ok()?;
    initdb
        .parent()
        .filter(|real| real.join("pg_ctl").is_file())
        .map(Path::to_owned)
}

/// The `bin` folder of each version in the usual places, newest first.
fn installed_versions() -> impl Iterator<Item = PathBuf> {
    let mut found: Vec<(u32, PathBuf)> = Vec::new();
    for (place, prefix) in USUAL_PLACES {
        let Ok(entries) = std::fs::read_dir(place) else {
            continue;
        };
        for entry in entries.filter_map(Result::ok) {
            if let Some(name) = entry.file_name().to_str()
                && let Some(version) = name.strip_prefix(prefix)
                && let Ok(version) = version.parse()
            {
                found.push((version, entry.path().join("bin")));
            }
        }
    }
    found.sort();
    found.into_iter().rev().map(|(_, folder)| folder)
}
