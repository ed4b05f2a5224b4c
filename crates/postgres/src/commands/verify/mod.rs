//! Compares the two ends, without holding up the application or the load.
//!
//! While `run` follows, the two are never at the same point, so four snapshots are taken, each no
//! older than the last:
//!
//! ```text
//! the target's witness  ≤  the source  ≤  the target  ≤  the source's witness
//! ```
//!
//! The middle two are compared. A row that only one of them has is a difference if its own end's
//! witness has that very row too: it then stood still while the other end was looked at. Otherwise
//! it was on its way, and the load writes it or stops. What a schema change has got in the way of
//! is compared again, under new snapshots.

mod rows;
mod sequences;
mod subject;
mod view;
mod witness;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use txferry_core::{Error, ErrorKind, Result};
use txferry_job::{Difference, Job, State, workers};
use txferry_pgschema::install::{self, Omission};
use txferry_pgschema::{Roles, Schema, Settings};
use txferry_pgwire::{Conn, ConnInfo};

use self::rows::{Comparer, Verdict};
use self::subject::Subject;
use self::view::{End, View};
use crate::server::session;
use crate::state::{slot, store};

const MAX_ROUNDS: u32 = 8;

pub(crate) fn verify(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    roles: &Roles,
) -> Result<Vec<Difference>> {
    let (mut source, mut target) = (
        session::source(from, &job.stop)?,
        session::target(to, &job.stop)?,
    );
    let mut settings = Settings {
        scope: job.scope.clone(),
        roles: roles.clone(),
        source_version: source.version(),
        target_version: target.version(),
    };
    let identity = session::identity(&mut source)?;
    let stored =
        store::read(&mut target, &job.name)?.filter(|stored| stored.setup.source == identity);
    let is_followed =
        stored.is_some() && session::is_locked(&mut target, session::End::Target, &job.name)?;
    if let Some(mut setup) = stored.map(|stored| stored.setup) {
        setup.set_roles(roles);
        settings.roles = setup.roles;
        if job.scope.is_everything() {
            settings.scope = setup.scope;
        }
    }
    let users_path = &install::users_path(&mut source)?;
    let ends = [
        End {
            info: from,
            connect: session::source,
            users_path,
        },
        End {
            info: to,
            connect: session::target,
            users_path,
        },
    ];
    let mut check = Check {
        job,
        ends,
        source,
        target,
        settings,
        is_followed,
        compared: BTreeSet::new(),
        notes: BTreeSet::new(),
        found: Vec::new(),
    };
    check.run()?;
    check.name_omissions()?;
    check.found.sort_by(|a, b| a.object.cmp(&b.object));
    Ok(check.found)
}

struct Check<'a> {
    job: &'a Job,
    ends: [End<'a>; 2],
    source: Conn,
    target: Conn,
    settings: Settings,
    /// Whether a `run` is at work. If not, the two ends are compared as they stand.
    is_followed: bool,
    /// The tables that need no further round.
    compared: BTreeSet<String>,
    /// What differs by design, and is named without counting as a difference.
    notes: BTreeSet<String>,
    found: Vec<Difference>,
}

/// What a round could not settle.
#[derive(Default)]
struct Doubts {
    /// Differences that may pass.
    passing: Vec<Difference>,
    /// What could not be read, and why.
    unread: Option<Error>,
}

impl Check<'_> {
    fn run(&mut self) -> Result<()> {
        let mut lasting: Option<Vec<Difference>> = None;
        for round in 1..=MAX_ROUNDS {
            let Doubts {
                mut passing,
                unread,
            } = match self.round() {
                Err(error)
                    if error.kind() == ErrorKind::Transient || view::is_disturbance(&error) =>
                {
                    Doubts {
                        passing: lasting.clone().unwrap_or_default(),
                        unread: Some(error),
                    }
                }
                Ok(doubts) if doubts.passing.is_empty() && doubts.unread.is_none() => return Ok(()),
                doubts => doubts?,
            };
            if round == MAX_ROUNDS {
                if let Some(error) = unread {
                    return Err(error
                        .context("cannot finish the comparison")
                        .with_help("verify again at a quieter time"));
                }
                passing.retain(|now| {
                    lasting
                        .iter()
                        .flatten()
                        .any(|before| before.object == now.object)
                });
                self.found.append(&mut passing);
                break;
            }
            lasting = Some(passing);
            self.job.stop.sleep(Duration::from_millis(100) * round)?;
        }
        Ok(())
    }

    /// Names what txferry does not carry and the target lacks. Under a policy, none of that is
    /// expected there.
    fn name_omissions(&mut self) -> Result<()> {
        if self.settings.scope.is_everything() {
            for Omission {
                object,
                fact,
                is_difference,
                ..
            } in install::omissions(&mut self.source, &mut self.target)?
            {
                let detail = format!("{fact} on the source, and not on the target");
                if is_difference {
                    self.found.push(Difference {
                        object,
                        detail: format!("{detail} (txferry does not carry that)"),
                    });
                } else {
                    self.notes.insert(format!("left out: {object}: {detail}"));
                }
            }
        }
        self.notes.iter().for_each(|note| tracing::warn!("{note}"));
        Ok(())
    }

    fn round(&mut self) -> Result<Doubts> {
        let ([from, to], stop) = (self.ends, &self.job.stop);
        let target_witness = self.is_followed.then(|| View::take(to, stop)).transpose()?;
        let mut source = View::take(from, stop)?;
        let shape = source.read(install::fingerprint)?;
        let ours = Schema::new(
            source.read(install::read_with_members)?,
            self.settings.clone(),
        );
        let first_values = sequences::read(&mut self.source, &ours)?;
        self.wait_for_the_load()?;
        let mut target = View::take(to, stop)?;
        let source_witness = self
            .is_followed
            .then(|| View::take(from, stop))
            .transpose()?;
        let as_target = Settings {
            source_version: self.settings.target_version,
            ..self.settings.clone()
        };
        let theirs = Schema::new(target.read(install::read_with_members)?, as_target);

        self.notes = extension_notes(&ours, &theirs);
        let mut doubts = Doubts::default();
        let mut objects: Vec<Difference> = ours
            .differences(&theirs)
            .into_iter()
            .map(|(object, detail)| Difference { object, detail })
            .collect();
        let patience = if self.is_followed {
            sequences::DELAY
        } else {
            Duration::ZERO
        };
        let (source_end, target_end) = ((&mut self.source, &ours), (&mut self.target, &theirs));
        objects.extend(sequences::compare(
            &first_values,
            source_end,
            target_end,
            patience,
            stop,
        )?);
        let was_altered = self.is_followed && shape != install::fingerprint(&mut self.source)?;

        let mut subjects = subject::subjects(
            (&mut source, &ours),
            (&mut target, &theirs),
            self.settings.scope.is_everything(),
        )?;
        subjects.retain(|subject| !self.compared.contains(subject.identity()));
        let witnesses = [source_witness.as_ref(), target_witness.as_ref()];
        let verdicts = self.compare_rows(&subjects, [&source, &target], witnesses)?;
        let was_altered_since =
            self.is_followed && shape != install::fingerprint(&mut self.source)?;
        for (subject, verdict) in verdicts {
            match verdict {
                Err(error) => doubts.unread = Some(error),
                Ok(Verdict {
                    differences,
                    may_pass,
                }) if !differences.is_empty() && (may_pass || was_altered_since) => {
                    doubts.passing.extend(differences);
                }
                Ok(Verdict { differences, .. }) => {
                    self.compared.insert(subject.identity().to_owned());
                    self.found.extend(differences);
                }
            }
        }
        let is_last = doubts.passing.is_empty() && doubts.unread.is_none();
        if is_last && !was_altered {
            self.found.append(&mut objects)
        } else {
            doubts.passing.append(&mut objects)
        }
        Ok(doubts)
    }

    /// An error in the list is one that new snapshots may cure.
    fn compare_rows<'s>(
        &self,
        subjects: &'s [Subject],
        views: [&View; 2],
        witnesses: [Option<&View>; 2],
    ) -> Result<Vec<(&'s Subject, Result<Verdict>)>> {
        let (verdicts, monitor) = (Mutex::new(Vec::new()), &self.job.monitor);
        let total = subjects.iter().map(Subject::bytes).sum();
        monitor.update(|now| (now.state, now.done, now.total) = (State::Verifying, 0, total));
        let places: Vec<&Subject> = subjects.iter().collect();
        workers::for_each(
            &self.job.stop,
            &places,
            |stop| Comparer::new(views, witnesses, stop),
            |comparer, subject| {
                let verdict = match comparer.compare(subject) {
                    Err(error) if !view::is_disturbance(&error) => return Err(error),
                    verdict => verdict,
                };
                verdicts
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push((*subject, verdict));
                monitor.update(|now| now.done += subject.bytes());
                Ok(())
            },
        )?;
        Ok(verdicts
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits until the target has all that the source has committed, for as long as it comes
    /// nearer.
    fn wait_for_the_load(&mut self) -> Result<()> {
        const MAX_STALL: Duration = Duration::from_secs(300);
        const SILENCE: Duration = Duration::from_secs(3);
        if !self.is_followed {
            return Ok(());
        }
        let (name, mark, started) = (
            &self.job.name,
            slot::mark(&mut self.source)?,
            Instant::now(),
        );
        let (mut position, mut moved_at, mut has_spoken) = (None, started, false);
        session::wait_until(&self.job.stop, Duration::MAX, || {
            let now = store::read(&mut self.target, name)?.filter(|stored| stored.copied);
            let now = now.map(|stored| stored.progress.checkpoint.position);
            if now >= Some(mark) {
                return Ok(true);
            }
            if std::mem::replace(&mut position, now) != now {
                moved_at = Instant::now();
            }
            if started.elapsed() > SILENCE && !std::mem::replace(&mut has_spoken, true) {
                tracing::info!("waiting for the target to catch up");
            }
            if moved_at.elapsed() > MAX_STALL {
                return Err(Error::failed(
                    "the target is behind the source, and has not moved for five minutes",
                )
                .with_help(
                    "see `txferry status`; to compare the two as they stand, stop `txferry run`",
                ));
            }
            self.is_followed = session::is_locked(&mut self.target, session::End::Target, name)?;
            Ok(!self.is_followed)
        })
        .map(drop)
    }
}

fn extension_notes(source: &Schema, target: &Schema) -> BTreeSet<String> {
    let theirs = target.extension_versions();
    let mut notes = BTreeSet::new();
    for (name, ours) in source.extension_versions() {
        if let Some(theirs) = theirs.get(name).filter(|theirs| **theirs != ours) {
            notes.insert(format!(
                "the extension {name} has version {ours} on the source and {theirs} on the target, so its own \
                 functions, types and views are not compared"
            ));
        }
    }
    notes
}
