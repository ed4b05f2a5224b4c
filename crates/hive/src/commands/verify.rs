//! `verify`: reads both ends as a bootstrap would, a table at a time, and compares definitions and
//! every byte.
//!
//! Rows that only one end has compacted cannot be compared without reading ORC. There, write ids
//! are compared.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::time::Duration;

use txferry_core::Result;
use txferry_job::{Difference, Job};
use txferry_store::{NOT_FOUND, failure};

use crate::Hive;
use crate::apply::{self, Target, adapt};
use crate::capture::Reader;
use crate::files::{Files, location};
use crate::image::acid::{self, AcidFolder};
use crate::image::{File, Folder, TableContent, TablePart};
use crate::metastore::Metastore;
use crate::model::names::{TableName, TableSelection};
use crate::model::{self, Attributes, PARTITION, TABLE, database, function};

/// A table that differs while a `run` is at work is looked at again, so often, after a pause.
const MAX_LOOKS: u32 = 5;
const PAUSE: Duration = Duration::from_secs(1);
const MAX_DETAILS: usize = 20;

struct Verifier<'a> {
    source: Metastore,
    target: Target<'a>,
    files: &'a Files,
    selection: TableSelection,
}

pub fn verify(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Vec<Difference>> {
    let files = Files::new(job, &hive.copy);
    let (source, mut target) = (
        Metastore::new("source", from, &job.stop)?,
        Target::new(job, &files, to)?,
    );
    let selection = match target.checkpoint()? {
        Some(checkpoint) if job.scope.is_everything() => checkpoint.selection,
        None if job.scope.is_everything() => {
            return Err(crate::commands::status::not_started(job).with_help("give --policy"));
        }
        found => {
            let renamed = hive
                .target_db
                .clone()
                .or(found.and_then(|found| found.selection.target_db));
            TableSelection::new(&job.scope, renamed.as_deref())?
        }
    };
    let mut verifier = Verifier {
        source,
        target,
        files: &files,
        selection: selection.clone(),
    };
    let (mut differences, mut names) = (Vec::new(), BTreeSet::new());
    for db in selection.databases() {
        differences.extend(verifier.database(db)?.into_iter().map(|detail| Difference {
            object: db.to_owned(),
            detail,
        }));
        names.extend(
            verifier
                .source
                .table_names(db)?
                .into_iter()
                .filter(|name| selection.contains(name)),
        );
    }
    for name in apply::tables_in(&mut verifier.target.metastore, &selection)? {
        let db = selection
            .databases()
            .into_iter()
            .find(|db| selection.db_on_target(db) == name.db);
        names.insert(TableName::new(db.unwrap_or(&name.db), &name.table));
    }
    for look in 1.. {
        let (before, mut found) = (verifier.target.checkpoint()?, BTreeMap::new());
        for name in names {
            let details = verifier.table(&name)?;
            found.extend((!details.is_empty()).then_some((name, details)));
        }
        let is_behind = |it: &apply::checkpoint::Checkpoint| {
            verifier
                .source
                .latest_notification()
                .map(|latest| latest > it.cursor.position)
        };
        let may_mend = !found.is_empty()
            && look < MAX_LOOKS
            && before.as_ref().map(is_behind).transpose()? == Some(true);
        if !may_mend
            || job
                .stop
                .sleep(PAUSE)
                .and_then(|()| verifier.target.checkpoint())?
                == before
        {
            differences.extend(found.into_values().flatten());
            break;
        }
        names = found.into_keys().collect();
    }
    Ok(differences)
}

fn only_on<T>(source: &Option<T>) -> String {
    format!(
        "it is only on the {}",
        if source.is_some() { "source" } else { "target" }
    )
}

/// The items of two lists, side by side.
fn paired<K: Ord, T>(
    source: impl IntoIterator<Item = (K, T)>,
    target: impl IntoIterator<Item = (K, T)>,
) -> BTreeMap<K, (Option<T>, Option<T>)> {
    let mut pairs: BTreeMap<K, _> = source
        .into_iter()
        .map(|(key, item)| (key, (Some(item), None)))
        .collect();
    target
        .into_iter()
        .for_each(|(key, item)| pairs.entry(key).or_insert((None, None)).1 = Some(item));
    pairs
}

impl Verifier<'_> {
    fn database(&mut self, db: &str) -> Result<Vec<String>> {
        let (name, with_functions) = (
            self.selection.db_on_target(db),
            self.selection.has_all_of(db),
        );
        let ours = Reader::new(&mut self.source, self.files, Default::default())
            .database(db, with_functions)?;
        let theirs = Reader::new(&mut self.target.metastore, self.files, Default::default())
            .database(name, with_functions)?;
        let (source, target) = match (&ours.definition, &theirs.definition) {
            (Some(source), Some(target)) if with_functions => (source, target),
            (None, None) | (Some(_), Some(_)) => return Ok(Vec::new()),
            (source, _) => return Ok(vec![only_on(source)]),
        };
        let mut details =
            Attributes::of_database(source).differences(&Attributes::of_database(target));
        let named = |it: crate::image::FunctionImage| {
            (
                it.definition
                    .text(function::NAME)
                    .unwrap_or_default()
                    .to_owned(),
                it,
            )
        };
        let [ours, theirs] =
            [ours.functions, theirs.functions].map(|all| all.into_iter().flatten().map(named));
        for (function, pair) in paired(ours, theirs) {
            let (Some(ours), Some(theirs)) = &pair else {
                details.push(format!("the function {function}: {}", only_on(&pair.0)));
                continue;
            };
            let mut found = Vec::new();
            let wanted = adapt::function(
                ours,
                name,
                &location::resolve(target.text(database::LOCATION).unwrap_or_default(), ""),
            );
            found.extend(
                Attributes::of_function(&wanted)
                    .differences(&Attributes::of_function(&theirs.definition)),
            );
            for (ours, theirs) in ours.resources.iter().zip(&theirs.resources) {
                found.extend(Comparer(self.files).folder(ours, theirs, false)?);
            }
            details.extend(
                found
                    .into_iter()
                    .map(|detail| format!("the function {function}: {detail}")),
            );
        }
        Ok(details)
    }

    fn table(&mut self, name: &TableName) -> Result<Vec<Difference>> {
        let (there, files) = (self.selection.on_target(name), self.files);
        let read = |metastore: &mut Metastore, name| {
            let txns = metastore.txn_snapshot()?;
            Reader::new(metastore, files, txns).whole_table(name)
        };
        let differ = |partition: Option<&str>, detail| Difference {
            object: name.show(partition),
            detail,
        };
        let (ours, theirs) = match (
            read(&mut self.source, name)?,
            read(&mut self.target.metastore, &there)?,
        ) {
            (Some(ours), Some(theirs)) => (ours, theirs),
            (None, None) if self.source.tables([name])?.is_empty() => return Ok(Vec::new()),
            (None, None) => {
                return Ok(vec![differ(
                    None,
                    "its rows are kept by another system, so it is not carried".into(),
                )]);
            }
            (ours, _) => return Ok(vec![differ(None, only_on(&ours))]),
        };
        let mut all: Vec<_> = self
            .definition(&ours, &theirs)?
            .into_iter()
            .map(|detail| differ(None, detail))
            .collect();
        let [our_parts, their_parts] =
            [&ours, &theirs].map(|content| content.parts.iter().map(|part| (part.name(), part)));
        let pairs: Vec<_> = paired(our_parts, their_parts).into_iter().collect();
        let (comparer, is_transactional) = (Comparer(files), ours.writes.is_some());
        let found = files.in_parallel(&pairs, |(_, pair)| match pair {
            (Some(ours), Some(theirs)) => comparer.part(ours, theirs, &there, is_transactional),
            (ours, _) => Ok(vec![only_on(ours)]),
        })?;
        all.extend(
            pairs
                .iter()
                .zip(found)
                .flat_map(|((partition, _), details)| {
                    details.into_iter().map(|it| differ(*partition, it))
                }),
        );
        if all.len() > MAX_DETAILS {
            let more = all.drain(MAX_DETAILS..).count();
            all.push(differ(None, format!("and {more} more")));
        }
        Ok(all)
    }

    fn definition(&mut self, ours: &TableContent, theirs: &TableContent) -> Result<Vec<String>> {
        let (found, is_hive4) = (
            theirs.definition.unpack(),
            self.target.metastore.is_hive4()?,
        );
        let wanted = adapt::table(
            ours.definition.unpack(),
            &self.selection,
            TABLE.location(&found),
            is_hive4,
        );
        let mut details = TABLE
            .attributes(&wanted)
            .differences(&TABLE.attributes(&found));
        let wanted = ours
            .constraints
            .iter()
            .flatten()
            .filter_map(|it| adapt::constraint(it, &self.selection));
        let named = |it: model::Constraint| (it.name.clone(), it);
        for (name, pair) in paired(
            wanted.map(named),
            theirs.constraints.iter().flatten().cloned().map(named),
        ) {
            match pair {
                (Some(ours), Some(theirs)) => details
                    .extend((ours != theirs).then(|| format!("the constraint {name} differs"))),
                (ours, _) => details.push(format!("the constraint {name}: {}", only_on(&ours))),
            }
        }
        if let Some((ours, theirs)) = ours.writes.as_ref().zip(theirs.writes.as_ref()) {
            let is_unseen = |id: &u64| {
                !ours.owners.contains_key(id)
                    && (*id > theirs.highest || theirs.owners.contains_key(id))
            };
            let unseen = theirs
                .owners
                .keys()
                .copied()
                .filter(|id| *id <= ours.highest)
                .chain([ours.highest])
                .find(is_unseen);
            details.extend(
                unseen.map(|id| format!("write id {id} has not been committed on the target")),
            );
        }
        Ok(details)
    }
}

struct Comparer<'a>(&'a Files);

impl Comparer<'_> {
    fn part(
        &self,
        ours: &TablePart,
        theirs: &TablePart,
        table: &TableName,
        is_transactional: bool,
    ) -> Result<Vec<String>> {
        let mut details = Vec::new();
        if let Some(((_, ours), (_, found))) =
            ours.partition.as_ref().zip(theirs.partition.as_ref())
        {
            let found = found.unpack();
            let wanted = adapt::partition(ours.unpack(), table, PARTITION.location(&found));
            details = PARTITION
                .attributes(&wanted)
                .differences(&PARTITION.attributes(&found));
        }
        if let Some((ours, theirs)) = ours.folder.as_ref().zip(theirs.folder.as_ref()) {
            details.extend(self.folder(ours, theirs, is_transactional)?);
        }
        Ok(details)
    }

    fn folder(
        &self,
        ours: &Folder,
        theirs: &Folder,
        is_transactional: bool,
    ) -> Result<Vec<String>> {
        let [our_folders, their_folders] = [ours, theirs].map(|it| {
            if is_transactional {
                compacted(&it.files)
            } else {
                Vec::new()
            }
        });
        let is_compacted = |name: &str| {
            let folder = AcidFolder::parse(acid::top(name));
            let covers = |wide: &AcidFolder| {
                folder.map_or(wide.kind == acid::Kind::Base, |folder| wide.covers(&folder))
            };
            our_folders.iter().chain(&their_folders).any(covers)
        };
        let [our_files, their_files] = [ours, theirs].map(|it| {
            it.files
                .iter()
                .filter(|file| file.size.is_some())
                .map(|file| (acid::portable(&file.name), file))
        });
        let (mut details, mut is_partial) = (Vec::new(), false);
        for (name, pair) in paired(our_files, their_files) {
            let detail = match pair {
                (Some(a), Some(b))
                    if a.size == b.size && self.have_same_bytes([(ours, a), (theirs, b)])? =>
                {
                    continue;
                }
                (Some(_), Some(_)) => "its bytes differ".to_owned(),
                (ours, _) => only_on(&ours),
            };
            // Two compactions of the same rows need not give the same bytes, unless one is a copy
            // of the other.
            let is_copy = matches!(pair, (Some(a), Some(b)) if a.modified == b.modified);
            if is_compacted(&name) && !is_copy {
                is_partial = true;
            } else {
                details.push(format!("the file {name}: {detail}"));
            }
        }
        if is_partial {
            tracing::warn!(
                "{} has been compacted differently at the two ends, so only its write ids were compared there",
                ours.location
            );
        }
        Ok(details)
    }

    fn have_same_bytes(&self, [ours, theirs]: [(&Folder, &File); 2]) -> Result<bool> {
        const CHUNK_BYTES: u64 = 1 << 20;
        let read =
            |(folder, file): (&Folder, &File)| self.0.open(&folder.location)?.read(&file.name);
        let compare = || {
            let mut readers = [read(ours)?, read(theirs)?];
            loop {
                let mut chunks = [Vec::new(), Vec::new()];
                for (reader, chunk) in readers.iter_mut().zip(&mut chunks) {
                    reader
                        .take(CHUNK_BYTES)
                        .read_to_end(chunk)
                        .map_err(failure)?;
                }
                self.0.pay(chunks[0].len() as u64)?;
                if chunks[0] != chunks[1] || chunks[0].is_empty() {
                    return Ok(chunks[0] == chunks[1]);
                }
            }
        };
        compare().or_else(|error: txferry_core::Error| {
            if error.code() == Some(NOT_FOUND) {
                Ok(false)
            } else {
                Err(error)
            }
        })
    }
}

fn compacted(files: &[File]) -> Vec<AcidFolder> {
    acid::folders(files)
        .into_iter()
        .filter(|(name, folder)| folder.is_compacted(name, files))
        .map(|it| it.1)
        .collect()
}
