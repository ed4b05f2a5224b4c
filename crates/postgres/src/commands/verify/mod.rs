//! `txferry verify`: compares the two ends, without holding up the application or the loader.
//!
//! While a `run` follows the source, the two ends are never at the same point. So four snapshots
//! are taken, each of which holds at least the transactions of the one before:
//!
//! ```text
//! the target's reference  ≤  the source  ≤  the target  ≤  the source's reference
//! ```
//!
//! The middle two are compared. A row that only one of them has is a difference if the reference
//! snapshot of its own end has that very row too, since the row then stood still while the other
//! end was looked at. Otherwise it was on its way, and the loader either writes it or stops.
//!
//! What a schema change has got in the way of is compared again in another round, under new
//! snapshots.

mod listing;
mod merge;
mod mismatches;
mod own_schema;
mod reference;
mod relation;
mod round;
mod rows;
mod sequences;
mod snapshot;

use std::collections::BTreeSet;
use std::time::Duration;

use txferry_core::{Error, ErrorKind, Result};
use txferry_job::{Difference, Job};
use txferry_pgschema::{Settings, install};
use txferry_pgwire::{Conn, ConnInfo};

use self::snapshot::{ComparedDatabase, is_from_schema_change};
use crate::commands::objects;
use crate::commands::run::Options;
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::store;

const MAX_ROUNDS: u32 = 8;

/// Returns the differences, in the order of their objects' names.
pub fn verify(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    options: &Options,
) -> Result<Vec<Difference>> {
    let roles = &options.roles;
    let mut source = session::source(from, &job.stop)?;
    let mut target = session::target(to, &job.stop)?;
    let mut settings = Settings {
        scope: job.scope.clone(),
        roles: roles.clone(),
        source_version: source.version(),
        target_version: target.version(),
        rows_only: options.rows_only,
        ..Settings::default()
    };
    let mut found = Vec::new();
    let mut is_followed = false;
    // Any two databases can be compared. If they are the ends of this replication, its stored
    // options are the defaults.
    let source_identity = session::identity(&mut source)?;
    if let Some(stored) = store::read(&mut target, &job.name)?
        && stored.setup.source == source_identity
    {
        is_followed = round::is_followed(&mut target, &job.name, &stored)?;
        let mut setup = stored.setup;
        let (skipped, _) = objects::unfollowed(&mut target, &job.name, &setup)?;
        found.extend(skipped.into_iter().map(|object| Difference {
            object,
            detail: "it is skipped, and does not follow the source".to_owned(),
        }));
        settings.rows_only |= setup.rows_only;
        setup.set_roles(roles);
        settings.roles = setup.roles;
        if job.scope.is_everything() {
            settings.scope = setup.scope;
        }
    }
    let users_path = install::users_path(&mut source)?;
    let database = |end, info| ComparedDatabase {
        end,
        info,
        users_path: &users_path,
    };
    let mut verification = Verification {
        job,
        databases: BothEnds {
            source: database(End::Source, from),
            target: database(End::Target, to),
        },
        conns: BothEnds { source, target },
        settings,
        is_followed,
        settled: BTreeSet::new(),
        notes: BTreeSet::new(),
        found,
    };
    verification.run_rounds()?;
    verification.finish()
}

/// What lasts from one round to the next.
struct Verification<'a> {
    job: &'a Job,
    databases: BothEnds<ComparedDatabase<'a>>,
    /// Sessions that see the present, under no snapshot.
    conns: BothEnds<Conn>,
    settings: Settings,
    /// Whether a `run` is at work. If not, the two ends are compared as they stand.
    is_followed: bool,
    /// The relations that need no further round.
    settled: BTreeSet<String>,
    /// What differs by design, and is named without counting as a difference.
    notes: BTreeSet<String>,
    found: Vec<Difference>,
}

/// What a round could not settle.
#[derive(Default)]
struct Doubts {
    /// Differences that may be gone in the next round.
    differences: Vec<Difference>,
    /// Why something could not be read.
    read_error: Option<Error>,
}

impl Doubts {
    fn is_empty(&self) -> bool {
        self.differences.is_empty() && self.read_error.is_none()
    }
}

impl Verification<'_> {
    /// Compares until a round leaves no doubts, or [`MAX_ROUNDS`] have been made.
    fn run_rounds(&mut self) -> Result<()> {
        let mut doubted_before = Vec::new();
        for round in 1..MAX_ROUNDS {
            let doubts = self.try_round(&doubted_before)?;
            if doubts.is_empty() {
                return Ok(());
            }
            doubted_before = doubts.differences;
            self.job.stop.sleep(Duration::from_millis(100) * round)?;
        }

        let last = self.try_round(&doubted_before)?;
        if let Some(error) = last.read_error {
            return Err(error
                .context("cannot finish the comparison")
                .with_help("verify again at a quieter time"));
        }
        // An object that has differed in both of the last two rounds counts as different.
        for difference in last.differences {
            let object = &difference.object;
            if doubted_before.iter().any(|before| before.object == *object) {
                self.found.push(difference);
            }
        }
        Ok(())
    }

    /// Makes one round. If an error that may pass cuts it short, the earlier doubts stand.
    fn try_round(&mut self, doubted_before: &[Difference]) -> Result<Doubts> {
        match self.round() {
            Err(error) if error.kind() == ErrorKind::Transient || is_from_schema_change(&error) => {
                Ok(Doubts {
                    differences: doubted_before.to_vec(),
                    read_error: Some(error),
                })
            }
            outcome => outcome,
        }
    }

    /// Logs the notes, and returns the differences.
    fn finish(mut self) -> Result<Vec<Difference>> {
        // Under a policy, the target is not expected to have anything that is not carried.
        if self.settings.scope.is_everything() && !self.settings.rows_only {
            self.add_omissions()?;
        }
        for note in &self.notes {
            tracing::warn!("{note}");
        }
        self.found.sort_by(|a, b| a.object.cmp(&b.object));
        Ok(self.found)
    }

    /// Names what txferry does not carry and the target lacks.
    fn add_omissions(&mut self) -> Result<()> {
        for omission in install::omissions(&mut self.conns.source, &mut self.conns.target)? {
            let object = omission.object;
            let detail = format!("{} on the source, and not on the target", omission.fact);
            if omission.is_difference {
                let detail = format!("{detail} (txferry does not carry that)");
                self.found.push(Difference { object, detail });
            } else {
                self.notes.insert(format!("left out: {object}: {detail}"));
            }
        }
        Ok(())
    }
}
