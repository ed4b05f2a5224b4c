//! Compares the rows of two folders of a transactional table, whatever files they are in.
//!
//! Each end's rows are summed into a digest that does not depend on their order.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Seek};

use txferry_core::{Error, ErrorKind, Result};
use txferry_store::failure;

use super::orc::{self, RowId};
use crate::files::{Copied, Files, changed_while_copied, url_of};
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder};
use crate::model::{self, TABLE};
use crate::thrift::Struct;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowFormat {
    /// ORC, in which each row has an id by which a later write deletes it.
    FullAcid,
    Orc,
    Text,
    Other,
}

impl RowFormat {
    /// `None` for a table that is not transactional.
    pub fn of(table: &Struct) -> Option<Self> {
        let format = TABLE.input_format(table).rsplit('.').next();
        model::is_transactional(table).then(|| match format {
            _ if !model::is_insert_only(table) => RowFormat::FullAcid,
            Some("OrcInputFormat") => RowFormat::Orc,
            Some("TextInputFormat") => RowFormat::Text,
            _ => RowFormat::Other,
        })
    }
}

#[derive(Default, PartialEq, Eq)]
struct Digest {
    rows: u64,
    sum: u64,
}

impl Digest {
    fn add(&mut self, row: impl Hash) {
        let mut hasher = DefaultHasher::new();
        row.hash(&mut hasher);
        self.rows += 1;
        self.sum = self.sum.wrapping_add(hasher.finish());
    }
}

/// Says in words how the rows differ, or why they were not compared.
pub fn compare(
    files: &Files,
    source: &Folder,
    target: &Folder,
    format: RowFormat,
) -> Result<Option<String>> {
    let both =
        digest(files, source, format).and_then(|it| Ok((it, digest(files, target, format)?)));
    Ok(match both {
        Ok((source, target)) if source == target => None,
        Ok((source, target)) => Some(format!(
            "its rows differ: {} on the source, {} on the target",
            source.rows, target.rows
        )),
        Err(error) if error.kind() == ErrorKind::Failed || error.code().is_some() => Some(format!(
            "the two ends have compacted it differently, and its rows were not compared: {error}; \
             `txferry resync` makes the files the same"
        )),
        Err(error) => return Err(error),
    })
}

fn digest(files: &Files, folder: &Folder, format: RowFormat) -> Result<Digest> {
    let holds_rows = |file: &&File| {
        let name = file.name.rsplit('/').next().unwrap_or_default();
        file.size > Some(0) && !name.starts_with(['_', '.']) && !name.ends_with("_flush_length")
    };
    let all = folder.files.iter().filter(holds_rows);
    let (deletes, inserts): (Vec<_>, Vec<_>) =
        all.partition(|it| it.name.starts_with("delete_delta_"));
    let mut deleted = HashSet::new();
    for file in deletes {
        let ids = orc::read(download(files, folder, file)?, &mut |id, _| {
            deleted.extend(id)
        });
        ids.map_err(|error| error.context(url_of(folder, file)))?;
    }
    let mut digest = Digest::default();
    let mut next_numbers = HashMap::new();
    for file in inserts {
        let copy = download(files, folder, file)?;
        let outcome = match format {
            RowFormat::FullAcid => {
                let first = first_id_of_plain_file(&file.name);
                let number = next_numbers.entry(first).or_insert(0);
                orc::read(copy, &mut |id, values| {
                    let id = id.unwrap_or(RowId {
                        number: *number,
                        ..first
                    });
                    *number += 1;
                    if !deleted.contains(&id) {
                        digest.add((id, values));
                    }
                })
            }
            RowFormat::Orc => orc::read(copy, &mut |_, values| digest.add(values)),
            // Hadoop tells a compressed file by its ending.
            RowFormat::Text if !file.name.contains('.') => {
                let mut lines = BufReader::new(copy).split(b'\n');
                lines
                    .try_for_each(|line| line.map(|line| digest.add(line)))
                    .map_err(failure)
            }
            _ => Err(Error::failed(
                "txferry reads the rows of ORC and of plain text alone",
            )),
        };
        outcome.map_err(|error| error.context(url_of(folder, file)))?;
    }
    Ok(digest)
}

/// A file from before its table became transactional, or from `LOAD DATA`, holds no ids. Hive
/// numbers the rows of such files through each bucket, in the order of their names.
fn first_id_of_plain_file(path: &str) -> RowId {
    /// The version of the encoding, in the top bits of a row's bucket.
    const ENCODING: i64 = 1 << 29;
    let top = acid::top(path);
    let statement = top
        .strip_prefix("delta_")
        .and_then(|it| it.split('_').nth(2));
    let bucket = path
        .rsplit('/')
        .next()
        .and_then(|name| name.split('_').next());
    let number =
        |text: Option<&str>| i64::from(text.and_then(|it| it.parse::<u16>().ok()).unwrap_or(0));
    RowId {
        write: AcidFolder::parse(top).map_or(0, |folder| folder.high.cast_signed()),
        bucket: ENCODING | number(bucket) << 16 | number(statement),
        number: 0,
    }
}

/// ORC is read from its end, so a file is first copied to a temporary one.
fn download(files: &Files, folder: &Folder, file: &File) -> Result<std::fs::File> {
    let mut copy = tempfile::tempfile().map_err(failure)?;
    match files.copy_from_source(folder, file, &mut copy)? {
        Copied::Unreadable(error) => Err(error),
        Copied::Changed => Err(changed_while_copied(folder)),
        _ => copy.rewind().map(|()| copy).map_err(failure),
    }
}
