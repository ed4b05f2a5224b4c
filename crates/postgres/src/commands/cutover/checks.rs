//! What a cutover makes sure of, before the block and again within it.

use txferry_core::{Error, Result};
use txferry_pgschema::{Record, Schema, Settings, install};

use super::steps::Cutover;
use super::{handover, way_back};
use crate::capture;
use crate::commands::objects;
use crate::server::incarnation;
use crate::state::{seal, slot, store};
use crate::sync::{bootstrap, preflight, snapshot};

impl Cutover<'_> {
    /// Refuses, before anything is changed, a cutover that could not succeed or would do harm.
    pub fn expect_ready(&mut self) -> Result<()> {
        if self.stored()?.cutover.is_some() {
            handover::take_back(&self.job, &mut self.target)?;
        }
        self.expect_ready_as_it_is()
    }

    pub(super) fn expect_ready_as_it_is(&mut self) -> Result<()> {
        self.expect_fit()?;
        self.has_skipped = self.check_skipped()?;
        if !self.terms.reverse {
            return Ok(());
        }
        objects::expect_no_older_run(&mut self.target, &self.job.name)?;
        let (job, forward) = (self.job.clone(), self.setup.clone());
        preflight::refuse(&way_back::obstacles(
            &job,
            &self.part.to,
            self.ends(),
            &forward,
        )?)
    }

    /// Refuses a target that lacks something, unless that is allowed. Returns whether it does.
    pub(super) fn check_skipped(&mut self) -> Result<bool> {
        let (skipped, _) = objects::unfollowed(&mut self.target, &self.job.name, &self.setup)?;
        let skipped = Vec::from_iter(skipped);
        if skipped.is_empty() {
            return Ok(false);
        }
        let message = format!(
            "the target does not follow what is skipped: {}",
            install::some_of(&skipped)
        );
        if !self.terms.allow_skipped {
            let help = "bring each back with `txferry resync`, or add --allow-skipped";
            return Err(Error::failed(message).with_help(help));
        }
        tracing::warn!("{message}");
        Ok(true)
    }

    /// Refuses a target that is known to be wrong or is the application's, and a source that may not
    /// have sent everything.
    pub(super) fn expect_fit(&mut self) -> Result<()> {
        let stored = self.stored()?;
        handover::expect_none(&stored)?;
        if let Some(refusal) = stored.refusal(incarnation::read(&mut self.source)?) {
            return Err(refusal);
        }
        // An older `run` goes on past an end of the WAL that is before the target's position.
        let position = stored.progress.checkpoint.position;
        if stored.setup.incarnation.is_none() && slot::head(&mut self.source)?.0 < position {
            return Err(capture::ends_before(position));
        }
        seal::expect_unbroken(&mut self.source, &self.job.name, &stored.setup)?;
        seal::expect_installed(&mut self.source, &self.job.name, &stored.setup)
    }

    pub(super) fn expect_published(&mut self, schema: &Schema) -> Result<()> {
        let unpublished = bootstrap::unpublished_tables(&mut self.source, &self.job)?;
        match unpublished.iter().find_map(|id| schema.name(*id)) {
            Some(table) => Err(bootstrap::unpublished(&table)),
            None => Ok(()),
        }
    }

    /// Carries the schema changes that fire no event trigger, or names them and fails.
    pub(super) fn check_schema(&mut self) -> Result<()> {
        const TRIES: usize = 3;
        let mut differences = Vec::new();
        for _ in 0..TRIES {
            let records = snapshot::read_present(&mut self.source, &self.job.stop)?;
            let states = store::states(&mut self.target, &self.job.name)?;
            let on_source = states.leave_out(&without_secrets(records, self.schema_settings()));
            let held = states.leave_out(&self.applied_schema()?);
            differences = Vec::from_iter(on_source.unrecorded(&held).into_values());
            if differences.is_empty() {
                return self.warn_of_shortfalls(&on_source);
            }
            install::resend(&mut self.source)?;
            self.drain()?;
        }
        Err(uncarried_changes(&differences))
    }

    /// Names what the target could not be made to match, such as a constraint that stays NOT VALID.
    fn warn_of_shortfalls(&mut self, on_source: &Schema) -> Result<()> {
        if self.setup.rows_only {
            return Ok(());
        }
        // These records are read from the target, and so are of its version.
        let settings = Settings {
            source_version: self.target.version(),
            ..self.schema_settings()
        };
        let records = snapshot::read_present_members(&mut self.target, &self.job.stop)?;
        let on_target = without_secrets(records, settings);
        for (object, detail) in on_source.shortfalls(&on_target) {
            tracing::warn!("{object}: {detail}");
        }
        Ok(())
    }
}

/// The stored records hold no passwords, so those that are compared with them must not either.
fn without_secrets(records: Vec<Record>, settings: Settings) -> Schema {
    Schema::new(records.into_iter().map(Record::without_secrets), settings)
}

fn uncarried_changes(differences: &[(String, String)]) -> Error {
    const MAX_SHOWN: usize = 5;
    let shown: Vec<String> = differences
        .iter()
        .take(MAX_SHOWN)
        .map(|(object, detail)| format!("{object}: {detail}"))
        .collect();
    let shown = shown.join("; ");
    let message = format!("the source's schema has changes that the target lacks: {shown}");
    Error::failed(message).with_help(
        "let any migration finish; if that is not it, `txferry resync` of each object carries them",
    )
}
