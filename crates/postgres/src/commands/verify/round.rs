//! One round of a verification: takes the snapshots, and compares schemas, sequences and rows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use txferry_core::{Error, Result};
use txferry_job::{Difference, State, workers};
use txferry_pgschema::{Schema, Settings, install};
use txferry_pgwire::Conn;

use super::relation::ComparedRelation;
use super::rows::{RowComparer, Verdict};
use super::sequences::{self, ValuesByName};
use super::snapshot::{SharedSnapshot, is_from_schema_change};
use super::{Doubts, Verification, listing, own_schema};
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::{slot, store};

/// The snapshots of one round, and what was read while they were taken.
struct RoundSnapshots<'a> {
    compared: BothEnds<SharedSnapshot<'a>>,
    /// These are only taken while a `run` is at work.
    references: BothEnds<Option<SharedSnapshot<'a>>>,
    schemas: BothEnds<Schema>,
    /// A checksum of the source's catalog under its compared snapshot.
    source_fingerprint: String,
    /// The source's sequences just after that snapshot was taken.
    first_sequence_values: ValuesByName,
}

/// A relation with its verdict, or with an error that new snapshots may cure.
type RelationOutcome<'r> = (&'r ComparedRelation, Result<Verdict>);

impl<'a> Verification<'a> {
    /// Adds the certain differences to `found`, and returns what needs another round.
    pub(super) fn round(&mut self) -> Result<Doubts> {
        let mut snapshots = self.take_snapshots()?;
        let mut object_differences = if self.settings.rows_only {
            own_schema::differences(&mut snapshots.compared, &snapshots.schemas.source)?
        } else {
            self.notes = extension_notes(&snapshots.schemas);
            schema_differences(&snapshots.schemas)
        };
        object_differences.extend(self.compare_sequences(&snapshots)?);
        let objects_are_in_doubt = self.source_schema_has_changed(&snapshots)?;

        let mut doubts = self.compare_relations(&mut snapshots)?;
        // Each round compares all objects again, so only the last one reports them.
        if doubts.is_empty() && !objects_are_in_doubt {
            self.found.extend(object_differences);
        } else {
            doubts.differences.extend(object_differences);
        }
        Ok(doubts)
    }

    /// Takes the four snapshots in the order on which the comparison rests.
    fn take_snapshots(&mut self) -> Result<RoundSnapshots<'a>> {
        let target_reference = self.take_reference(End::Target)?;
        let mut source = SharedSnapshot::take(self.databases.source, &self.job.stop)?;
        let source_fingerprint = source.read_catalog(install::fingerprint)?;
        let source_schema = read_schema(&mut source, self.settings.clone())?;
        let first_sequence_values = sequences::read(&mut self.conns.source, &source_schema)?;
        if self.is_followed {
            self.wait_for_target()?;
        }
        let mut target = SharedSnapshot::take(self.databases.target, &self.job.stop)?;
        let source_reference = self.take_reference(End::Source)?;
        // These records are read from the target, and so are of its version.
        let target_settings = Settings {
            source_version: self.settings.target_version,
            ..self.settings.clone()
        };
        let target_schema = read_schema(&mut target, target_settings)?;
        Ok(RoundSnapshots {
            compared: BothEnds { source, target },
            references: BothEnds {
                source: source_reference,
                target: target_reference,
            },
            schemas: BothEnds {
                source: source_schema,
                target: target_schema,
            },
            source_fingerprint,
            first_sequence_values,
        })
    }

    fn take_reference(&self, end: End) -> Result<Option<SharedSnapshot<'a>>> {
        if !self.is_followed {
            return Ok(None);
        }
        SharedSnapshot::take(self.databases[end], &self.job.stop).map(Some)
    }

    /// Waits until the target has all that the source has committed, or the `run` has ended. Fails
    /// if the target stops coming nearer.
    fn wait_for_target(&mut self) -> Result<()> {
        const MAX_STALL: Duration = Duration::from_secs(300);
        const ANNOUNCE_AFTER: Duration = Duration::from_secs(3);
        let name = &self.job.name;
        let goal = slot::durable_position(&mut self.conns.source)?;
        let target = &mut self.conns.target;
        let started = Instant::now();
        let mut last_position = None;
        let mut moved_at = started;
        let mut is_announced = false;
        session::wait_until(&self.job.stop, Duration::MAX, || {
            let stored = store::read(target, name)?;
            let copied = stored.as_ref().filter(|stored| stored.copied);
            let position = copied.map(|stored| stored.progress.checkpoint.position);
            if position.is_some_and(|position| position >= goal) {
                return Ok(true);
            }
            if position != last_position {
                last_position = position;
                moved_at = Instant::now();
            }
            if !is_announced && started.elapsed() > ANNOUNCE_AFTER {
                tracing::info!("waiting for the target to catch up");
                is_announced = true;
            }
            if moved_at.elapsed() > MAX_STALL {
                return Err(target_has_stalled());
            }
            self.is_followed = match &stored {
                Some(stored) => is_followed(target, name, stored)?,
                None => false,
            };
            Ok(!self.is_followed)
        })?;
        Ok(())
    }

    /// Whether a `run` may have carried a schema change that the source's snapshot lacks.
    fn source_schema_has_changed(&mut self, snapshots: &RoundSnapshots) -> Result<bool> {
        if !self.is_followed {
            return Ok(false);
        }
        Ok(install::fingerprint(&mut self.conns.source)? != snapshots.source_fingerprint)
    }

    fn compare_sequences(&mut self, snapshots: &RoundSnapshots) -> Result<Vec<Difference>> {
        let patience = if self.is_followed {
            sequences::CATCH_UP_TIME
        } else {
            Duration::ZERO
        };
        sequences::compare(
            snapshots.first_sequence_values.clone(),
            &mut self.conns,
            &snapshots.schemas,
            patience,
            &self.job.stop,
        )
    }

    /// Compares the rows of the relations that no earlier round has settled.
    fn compare_relations(&mut self, snapshots: &mut RoundSnapshots) -> Result<Doubts> {
        let scope = &self.settings.scope;
        let mut relations = if self.settings.rows_only {
            own_schema::relations(&mut snapshots.compared, &snapshots.schemas.source)?
        } else {
            listing::common_relations(&mut snapshots.compared, &snapshots.schemas, scope)?
        };
        relations.retain(|relation| !self.settled.contains(relation.unique_name()));
        let outcomes = self.compare_in_parallel(&relations, snapshots)?;
        let schema_has_changed = self.source_schema_has_changed(snapshots)?;

        let mut doubts = Doubts::default();
        for (relation, outcome) in outcomes {
            let verdict = match outcome {
                Ok(verdict) => verdict,
                Err(error) => {
                    doubts.read_error = Some(error);
                    continue;
                }
            };
            let may_pass = verdict.may_pass || schema_has_changed;
            if may_pass && !verdict.differences.is_empty() {
                doubts.differences.extend(verdict.differences);
            } else {
                self.settled.insert(relation.unique_name().to_owned());
                self.found.extend(verdict.differences);
            }
        }
        Ok(doubts)
    }

    fn compare_in_parallel<'r>(
        &self,
        relations: &'r [ComparedRelation],
        snapshots: &RoundSnapshots,
    ) -> Result<Vec<RelationOutcome<'r>>> {
        let monitor = &self.job.monitor;
        monitor.update(|activity| {
            activity.state = State::Verifying;
            activity.done = 0;
            activity.total = relations.iter().map(|relation| relation.bytes).sum();
        });
        let relations: Vec<&ComparedRelation> = relations.iter().collect();
        let outcomes = Mutex::new(Vec::new());
        workers::for_each(
            &self.job.stop,
            &relations,
            |stop| RowComparer::connect(&snapshots.compared, &snapshots.references, stop),
            |comparer, &relation| {
                let outcome = match comparer.compare(relation) {
                    Err(error) if !is_from_schema_change(&error) => return Err(error),
                    outcome => outcome,
                };
                outcomes.lock().push((relation, outcome));
                monitor.update(|activity| activity.done += relation.bytes);
                Ok(())
            },
        )?;
        Ok(outcomes.into_inner())
    }
}

fn read_schema(snapshot: &mut SharedSnapshot, settings: Settings) -> Result<Schema> {
    let records = snapshot.read_catalog(install::read_with_members)?;
    Ok(Schema::new(records, settings))
}

/// The source's position up to which the target has loaded. It has none before its first copy.
/// Whether a `run` writes to the target. One that is going does not after a cutover.
pub(super) fn is_followed(target: &mut Conn, name: &str, stored: &store::Stored) -> Result<bool> {
    Ok(stored.cutover.is_none() && session::is_locked(target, End::Target, name)?)
}

fn target_has_stalled() -> Error {
    Error::failed("the target is behind the source, and has not moved for five minutes")
        .with_help("see `txferry status`; to compare the two as they stand, stop `txferry run`")
}

fn schema_differences(schemas: &BothEnds<Schema>) -> Vec<Difference> {
    let differences = schemas.source.differences(&schemas.target);
    differences
        .into_iter()
        .map(|(object, detail)| Difference { object, detail })
        .collect()
}

/// A note for each extension that has another version on the target.
fn extension_notes(schemas: &BothEnds<Schema>) -> BTreeSet<String> {
    let target_versions = schemas.target.extension_versions();
    let mut notes = BTreeSet::new();
    for (name, on_source) in schemas.source.extension_versions() {
        if let Some(&on_target) = target_versions.get(name)
            && on_target != on_source
        {
            notes.insert(format!(
                "the extension {name} has version {on_source} on the source and {on_target} on \
                 the target, so its own functions, types and views are not compared"
            ));
        }
    }
    notes
}
