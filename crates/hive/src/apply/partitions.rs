//! Brings a table's partitions and folders in line with its image. A partition is added once its
//! files are there.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::Result;

use super::placement::moved;
use super::tables::Defined;
use super::{Applier, adapt};
use crate::files::location;
use crate::files::sync::{Outcome, Task};
use crate::image::{SyncLevel, TablePart};
use crate::metastore::BATCH;
use crate::model::{self, PARTITION, table};
use crate::thrift::Struct;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Nothing,
    Add,
    Alter,
}

pub(super) struct Planned<'a> {
    pub image: &'a TablePart,
    folder: Option<String>,
    step: Step,
    /// Its index among the batch's tasks, if it has files.
    task: Option<usize>,
}

impl Planned<'_> {
    pub fn is_whole(&self, outcomes: &[Outcome]) -> bool {
        self.task.is_none_or(|task| outcomes[task].is_whole)
    }

    fn wanted(&self, table: &Defined<'_>) -> Option<Struct> {
        let (_, definition) = self.image.partition.as_ref()?;
        Some(adapt::partition(
            definition.unpack(),
            &table.name,
            self.folder.as_deref(),
        ))
    }
}

impl<'a> Applier<'a> {
    /// Drops the partitions that have ended, and adds a task for each folder that may have changed.
    pub(super) fn plan_parts(
        &mut self,
        table: &Defined<'a>,
        tasks: &mut Vec<Task<'a>>,
    ) -> Result<Vec<Planned<'a>>> {
        let (content, home) = (table.content, table.folder.as_deref());
        let plan = |image: &'a TablePart| {
            let folder = home.map(|home| {
                image
                    .name()
                    .map_or(home.to_owned(), |name| location::join(home, name))
            });
            Planned {
                image,
                folder,
                step: if image.name().is_some() {
                    Step::Add
                } else {
                    Step::Nothing
                },
                task: None,
            }
        };
        let is_due = |part: &&TablePart| {
            part.level.max(table.floor) > SyncLevel::Keep && part.folder.is_some() == home.is_some()
        };
        let mut parts: Vec<_> = content.parts.iter().filter(is_due).map(plan).collect();
        let definition = content.definition.unpack();
        if model::is_partitioned(&definition) && !table.is_new {
            self.compare_partitions(table, &definition, &mut parts)?;
        }
        for part in &mut parts {
            let (Some(source), Some(folder), Some(home)) = (&part.image.folder, &part.folder, home)
            else {
                continue;
            };
            let level = part.image.level.max(if part.step == Step::Add {
                SyncLevel::Mirror
            } else {
                table.floor
            });
            part.task = Some(tasks.len());
            let (target, home) = (self.files.open(folder)?, home.to_owned());
            tasks.push(Task {
                source,
                target,
                home,
                level,
                writes: content.writes.as_ref(),
            });
        }
        Ok(parts)
    }

    fn compare_partitions(
        &mut self,
        table: &Defined<'_>,
        definition: &Struct,
        parts: &mut [Planned<'_>],
    ) -> Result<()> {
        let content = table.content;
        let indexes: BTreeMap<&str, usize> = parts
            .iter()
            .zip(0..)
            .filter_map(|(it, at)| Some((it.image.name()?, at)))
            .collect();
        let mut asked: Vec<&str> = indexes
            .keys()
            .copied()
            .chain(content.vacated.iter().map(String::as_str))
            .collect();
        let mut ended = Vec::new();
        if content.is_complete {
            let present: BTreeSet<&str> =
                content.parts.iter().filter_map(TablePart::name).collect();
            ended = self.metastore.partition_names(&table.name)?;
            ended.retain(|name| !present.contains(name.as_str()));
            asked.truncate(indexes.len());
        }
        for names in asked.chunks(BATCH) {
            for found in self.metastore.partitions(&table.name, names)? {
                let name = model::partition_of(definition, &found);
                let Some(part) = indexes.get(name.as_str()).map(|index| &mut parts[*index]) else {
                    ended.push(name);
                    continue;
                };
                if let Some((folder, home)) =
                    PARTITION.location(&found).zip(table.folder.as_deref())
                {
                    let is_inside =
                        location::within(folder, home).is_some_and(|rest| !rest.is_empty());
                    is_inside
                        .then_some(())
                        .ok_or_else(|| moved(&table.name.show(Some(&name)), folder))?;
                    part.folder = Some(folder.to_owned());
                }
                let is_met = part.wanted(table).is_some_and(|it| {
                    PARTITION
                        .attributes(&it)
                        .are_met_by(&PARTITION.attributes(&found))
                });
                part.step = if is_met { Step::Nothing } else { Step::Alter };
            }
        }
        self.metastore.drop_partitions(&table.name, &ended)?;
        let Some(home) = &table.folder else {
            return Ok(());
        };
        // A load that was cut off may have left the files of a partition that it never added.
        let names: Vec<&String> = ended
            .iter()
            .chain(&content.vacated)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let store = self.files.open(home)?;
        self.files.in_parallel(&names, |name| store.delete(name))?;
        let parents: BTreeSet<&str> = names
            .iter()
            .flat_map(|name| name.match_indices('/').map(|it| &name[..it.0]))
            .collect();
        for parent in parents.into_iter().rev() {
            if store.list(parent)?.is_empty() {
                store.delete(parent)?;
            }
        }
        Ok(())
    }

    pub(super) fn define_partitions(
        &mut self,
        table: &Defined<'_>,
        parts: &[Planned<'_>],
        outcomes: &[Outcome],
    ) -> Result<()> {
        for step in [Step::Add, Step::Alter] {
            let due: Vec<_> = parts
                .iter()
                .filter(|part| part.step == step && part.is_whole(outcomes))
                .collect();
            for due in due.chunks(BATCH) {
                let wanted = due.iter().filter_map(|part| part.wanted(table)).collect();
                match step {
                    Step::Add => self.metastore.add_partitions(&table.name, wanted)?,
                    _ => self.metastore.alter_partitions(&table.name, wanted)?,
                }
            }
        }
        Ok(())
    }

    /// A replicated commit does not tell the target's initiator what it changed, so no compaction
    /// would ever start.
    pub(super) fn ask_for_compactions(
        &mut self,
        table: &Defined<'_>,
        parts: &[Planned<'_>],
        outcomes: &[Outcome],
    ) -> Result<()> {
        for (part, major) in parts
            .iter()
            .filter_map(|part| Some((part, outcomes[part.task?].compaction?)))
        {
            let definition = table.content.definition.unpack();
            if !model::is_true(&definition, "no_auto_compaction") {
                let kind = definition.property(table::PROPERTIES, "transactional_properties");
                let is_insert_only =
                    kind.is_some_and(|kind| kind.eq_ignore_ascii_case("insert_only"));
                self.metastore
                    .compact(&table.name, part.image.name(), major || is_insert_only)?;
            }
        }
        Ok(())
    }
}
