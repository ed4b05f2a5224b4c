//! The tasks that bring a table up to date without a copy of all of it.

use std::collections::BTreeSet;

use txferry_core::{ErrorKind, Result};

use super::plan::Planner;
use super::present::Present;
use super::touched::{Cause, Life, TouchedTable, UNKNOWN_WRITE};
use super::{Task, hiveql};
use crate::image::acid::AcidFolder;
use crate::metastore::BATCH;
use crate::model::{self, PARTITION, TABLE, table};

impl Planner<'_> {
    /// Returns `None` if only a copy of the whole table will do.
    pub(super) fn in_parts(
        &mut self,
        present: &Present,
        touched: &TouchedTable,
    ) -> Result<Option<Vec<Task>>> {
        let is_view = present.is(model::VIEW) || present.is(model::MATERIALIZED_VIEW);
        let is_partitioned = model::is_partitioned(present.definition);
        let has_new_rows = !touched.writes.is_empty() || !touched.partitions.is_empty();
        if touched.is_redefined
            || touched.is_refilled
            || is_view
            || (has_new_rows && !is_partitioned)
        {
            return Ok(None);
        }
        // The target's table may not fit the source's. The batch of that event will replace it.
        if self.later.redefines(present.name) {
            return Ok(Some(Vec::new()));
        }
        let mut partitions = touched.partitions.clone();
        let Some(written) = self.written_partitions(present, &touched.writes)? else {
            return Ok(None);
        };
        for name in written {
            let life = Life::at(touched.life.id, Cause::Append);
            partitions.entry(name).or_insert(life);
        }
        let specs: Option<Vec<_>> = partitions
            .keys()
            .map(|name| hiveql::partition(name))
            .collect();
        let Some(specs) = specs else {
            return Ok(None);
        };
        let mut existing = BTreeSet::new();
        for names in Vec::from_iter(partitions.keys()).chunks(BATCH) {
            let found = self.source.partitions(present.name, names)?;
            existing.extend(
                found
                    .iter()
                    .map(|it| model::name_of_partition(present.definition, it)),
            );
        }

        let mut tasks = Vec::new();
        if !touched.properties.is_empty() {
            let properties = present.definition.properties(table::PROPERTIES);
            tasks.push(Task {
                kind: Cause::Alter.name(),
                target: present.set_properties(&touched.properties, properties),
                ..Task::new(&touched.life, present.name.to_string())
            });
        }
        // A copy of the whole table may have brought a partition that these events add and drop.
        let mut gone = Vec::new();
        for ((name, life), spec) in partitions.iter().zip(specs) {
            if !life.is_free && existing.contains(name) {
                tasks.push(self.partition(present, name, &spec, life));
            } else {
                gone.push((name, spec));
            }
        }
        for gone in gone.chunks(BATCH) {
            let only = Some(gone[0].0.as_str()).filter(|_| gone.len() == 1);
            let specs = Vec::from_iter(gone.iter().map(|(_, spec)| spec.as_str()));
            let drop = present.alter(&format!("DROP IF EXISTS {}", specs.join(", ")));
            tasks.push(Task::dropping(
                &touched.life,
                present.name.show(only),
                vec![drop],
            ));
        }
        Ok(Some(tasks))
    }

    /// The partitions whose folders hold one of these write ids. Events name only some of them.
    /// Returns `None` if the folders cannot be seen from here.
    fn written_partitions(
        &mut self,
        present: &Present,
        writes: &BTreeSet<u64>,
    ) -> Result<Option<Vec<String>>> {
        if writes.is_empty() || writes.contains(&UNKNOWN_WRITE) {
            return Ok(writes.is_empty().then(Vec::new));
        }
        let mut folders = Vec::new();
        for names in self.source.partition_names(present.name)?.chunks(BATCH) {
            for partition in self.source.partitions(present.name, names)? {
                let name = model::name_of_partition(present.definition, &partition);
                folders.extend(
                    PARTITION
                        .location(&partition)
                        .map(|at| (name, at.to_owned())),
                );
            }
        }
        let files = &self.files;
        let is_written = |(_, folder): &(String, String)| {
            let entries = files.open(folder)?.list("")?;
            let mut found = entries
                .iter()
                .filter_map(|entry| AcidFolder::parse(&entry.name));
            Ok(found.any(|folder| folder.holds_any(writes)))
        };
        let home = TABLE.location(present.definition).unwrap_or_default();
        let problem = match files.exists(home) {
            Ok(true) => match files.in_parallel(&folders, is_written) {
                Ok(answers) => {
                    let written = folders.into_iter().zip(answers).filter(|(_, is)| *is);
                    return Ok(Some(written.map(|((name, _), _)| name).collect()));
                }
                Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
                Err(error) => error.to_string(),
            },
            Ok(false) => format!("{home} cannot be found from this machine"),
            Err(error) => error.to_string(),
        };
        let name = present.name;
        tracing::warn!("{name} is copied whole, since its partitions cannot be listed: {problem}");
        Ok(None)
    }

    fn partition(&mut self, present: &Present, name: &str, spec: &str, life: &Life) -> Task {
        let mut task = Task::new(life, present.name.show(Some(name)));
        let drop = present.alter(&format!("DROP IF EXISTS {spec}"));
        let add = present.alter(&format!("ADD IF NOT EXISTS {spec}"));
        let external = |is| present.alter(&format!("SET TBLPROPERTIES ('EXTERNAL' = '{is}')"));
        if present.is(model::EXTERNAL) {
            // IMPORT needs an empty folder, and only a managed partition takes its own with it.
            // The first drop spares the files of one that lies elsewhere.
            let (on, off) = (external("TRUE"), external("FALSE"));
            task.target = vec![on.clone(), drop.clone(), off, add.clone(), drop, on];
        } else {
            task.target = vec![drop];
        }
        self.staging.pass(
            &mut task,
            |folder| present.export(folder, spec),
            // The export of a transactional table leaves out a partition without rows.
            |folder| [present.import(folder), vec![add]].concat(),
        );
        task
    }
}
