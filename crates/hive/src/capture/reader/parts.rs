//! Reads the parts of one table: the definitions of its partitions, and the files of each.

use std::collections::BTreeSet;

use txferry_core::{Error, ErrorKind, Result};

use super::engines::settle_partition_path;
use super::write_ids::TableWriteIds;
use super::{ON_ANOTHER_MACHINE, ObjectReader};
use crate::capture::requests::ReadRequest;
use crate::files::{Files, location};
use crate::image::{Folder, SyncLevel, TablePart, acid};
use crate::metastore::BATCH;
use crate::model::{self, PARTITION, TABLE, TxnSnapshot, WriteIds, partition};
use crate::thrift::Struct;

/// What has been read of a table's parts.
#[derive(Default)]
pub struct Parts {
    pub parts: Vec<TablePart>,
    /// Every partition is among them.
    pub is_complete: bool,
    /// The partitions whose files cannot be read. They are among the parts, without a folder.
    pub unread: Vec<(String, Error)>,
    /// One of the table's compactions mixes committed writes with some that are later than the
    /// batch.
    pub is_ahead: bool,
}

impl ObjectReader<'_> {
    /// Reads the parts that a request asks for, and those that its ended writes are in.
    pub(super) fn parts(
        &mut self,
        request: &ReadRequest,
        table: &Struct,
        ids: Option<&TableWriteIds>,
    ) -> Result<Parts> {
        let folder = TABLE.location(table);
        let is_one_folder = match folder {
            Some(_) if !model::is_partitioned(table) => true,
            Some(folder) => ids.is_none() && self.is_read_by_folder(table, folder)?,
            None => false,
        };
        if let Some(folder) = folder.filter(|_| is_one_folder) {
            return self.one_folder(request, table, folder, ids);
        }
        if !model::is_partitioned(table) {
            return Ok(Parts {
                is_complete: true,
                ..Parts::default()
            });
        }
        if request.extent.all == SyncLevel::Keep
            && let Some(mut names) = request.likely_partitions()
        {
            names.extend(request.extent.partitions.keys());
            let parts = self.partitions(request, table, &Vec::from_iter(names))?;
            let listed = self.list(request, table, parts, ids)?;
            if ids.is_none_or(|ids| ids.writes.ended.is_subset(&writes_of_statements(&listed))) {
                return Ok(listed);
            }
        }
        let parts = self.all_partitions(request, table)?;
        let listed = self.list(request, table, parts, ids)?;
        Ok(Parts {
            is_complete: true,
            ..listed
        })
    }

    /// Lists a table's own folder, with the files of any partitions in it.
    fn one_folder(
        &mut self,
        request: &ReadRequest,
        table: &Struct,
        folder: &str,
        ids: Option<&TableWriteIds>,
    ) -> Result<Parts> {
        // Partitions are read first, so that none is without the files that it was added with.
        let mut partitions = Vec::new();
        if model::is_partitioned(table) {
            partitions = self.all_partitions(request, table)?;
        }
        // Only write ids can show that a folder has not changed.
        let least = if ids.is_some() {
            SyncLevel::Keep
        } else {
            SyncLevel::Add
        };
        let own = unlisted(None, request.extent.all.max(least), Some(folder));
        let mut listed = self.list(request, table, vec![own], ids)?;
        listed.is_complete = true;
        for mut part in partitions {
            let own_folder = part.folder.take().unwrap_or_default().location;
            part.level = part.level.max(least);
            part.within = location::within(&own_folder, folder);
            if part.within.is_none() {
                let error = Error::failed(format!(
                    "{own_folder} is not in {folder}, where its format expects it"
                ));
                listed
                    .unread
                    .push((part.name().unwrap_or_default().to_owned(), error));
            }
            listed.parts.push(part);
        }
        Ok(listed)
    }

    fn all_partitions(&mut self, request: &ReadRequest, table: &Struct) -> Result<Vec<TablePart>> {
        let names = self.metastore.partition_names(&request.name)?;
        self.partitions(request, table, &names)
    }

    /// Reads the definitions of those of the partitions that exist. Their files are not listed yet.
    fn partitions(
        &mut self,
        request: &ReadRequest,
        table: &Struct,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<TablePart>> {
        let mut parts = Vec::new();
        for names in names.chunks(BATCH) {
            for mut definition in self.metastore.partitions(&request.name, names)? {
                let name = model::name_of_partition(table, &definition);
                let level = request.extent.level_of(&name);
                let folder = PARTITION.location(&definition).map(str::to_owned);
                definition.retain(|id| id <= partition::PROPERTIES);
                self.clean_properties(&request.name.db, PARTITION, &mut definition)?;
                if let Some(table_folder) = TABLE.location(table) {
                    settle_partition_path(&mut definition, table_folder);
                }
                parts.push(unlisted(Some((name, definition)), level, folder.as_deref()));
            }
        }
        Ok(parts)
    }

    /// Lists the files of parts. A partition that cannot be listed is left without a folder.
    fn list(
        &mut self,
        request: &ReadRequest,
        table: &Struct,
        mut parts: Vec<TablePart>,
        ids: Option<&TableWriteIds>,
    ) -> Result<Parts> {
        let mut locations = parts
            .iter()
            .filter_map(|it| Some(&it.folder.as_ref()?.location));
        let has_links = TABLE.has_links(table);
        let may_meet_local = has_links || locations.any(|it| location::is_local(it));
        let lister = Lister {
            reads_local_files: may_meet_local && self.is_local_database(&request.name.db)?,
            has_links,
            files: self.files,
            ids: ids.map(|ids| &ids.visible),
            txns: &self.txns,
        };
        let listings = self
            .files
            .in_parallel(&parts, |part| match lister.list(part) {
                Err(error) if !is_of_one_object(&error) => Err(error),
                outcome => Ok(outcome),
            })?;
        let mut listed = Parts::default();
        for (part, listing) in parts.iter_mut().zip(listings) {
            match (listing, part.name()) {
                (Ok((folder, is_ahead)), _) => {
                    part.folder = folder;
                    listed.is_ahead |= is_ahead;
                }
                (Err(error), None) => return Err(error),
                (Err(error), Some(name)) => {
                    listed.unread.push((name.to_owned(), error));
                    part.withdraw();
                }
            }
        }
        listed.parts = parts;
        Ok(listed)
    }
}

/// Whether an error concerns only what was being read, and is no outage.
pub(super) fn is_of_one_object(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Failed | ErrorKind::Usage)
}

/// Only a database on `file:` shows that this machine has the source's local files.
pub(super) fn expect_no_local_file(url: &str, reads_local_files: bool) -> Result<()> {
    if location::is_local(url) && !reads_local_files {
        return Err(
            Error::failed(format!("{url} is not read: {ON_ANOTHER_MACHINE}"))
                .with_help("move it into the warehouse's file system"),
        );
    }
    Ok(())
}

fn unlisted(
    partition: Option<(String, Struct)>,
    level: SyncLevel,
    folder: Option<&str>,
) -> TablePart {
    TablePart {
        partition: partition.map(|(name, definition)| (name, definition.into())),
        level,
        folder: folder.map(|location| Folder {
            location: location.to_owned(),
            ..Folder::default()
        }),
        within: None,
        statistics: None,
    }
}

/// The write ids that statements of HiveQL have left in these parts.
fn writes_of_statements(listed: &Parts) -> BTreeSet<u64> {
    let mut ids = BTreeSet::new();
    for listing in listed.parts.iter().filter_map(|part| part.folder.as_ref()) {
        for (name, folder) in acid::folders(&listing.files) {
            if folder.is_of_statement(name, &listing.files) {
                ids.insert(folder.high);
            }
        }
    }
    ids
}

/// Lists the parts of one table, on several threads.
struct Lister<'a> {
    files: &'a Files,
    reads_local_files: bool,
    has_links: bool,
    /// Only a transactional table has them.
    ids: Option<&'a WriteIds>,
    txns: &'a TxnSnapshot,
}

impl Lister<'_> {
    /// The files that a reader of a part would use, and whether a compaction there is ahead.
    fn list(&self, part: &TablePart) -> Result<(Option<Folder>, bool)> {
        let Some(Folder { location, .. }) = &part.folder else {
            return Ok((None, false));
        };
        if location.starts_with("har:") {
            return Err(Error::failed(format!(
                "it is archived in {location}, which txferry cannot read"
            ))
            .with_help("run ALTER TABLE … UNARCHIVE PARTITION on the source"));
        }
        let check = |url: &str| expect_no_local_file(url, self.reads_local_files);
        check(location)?;
        let mut folder;
        let mut is_ahead = false;
        if let Some(ids) = self.ids {
            folder = self.files.list_transactional(location)?;
            let visible = acid::visible(folder.files, ids, self.txns);
            (folder.files, is_ahead) = (visible.files, visible.is_ahead);
        } else {
            folder = self.files.list_folder(location)?;
        }
        if self.has_links {
            self.files.follow_links(&mut folder, check)?;
        }
        // In S3 a folder goes with its last file, and an event has said that the files were replaced.
        if part.level == SyncLevel::Replace && !self.files.open(location)?.keeps_times() {
            folder.is_missing = false;
        }
        Ok((Some(folder), is_ahead))
    }
}
