//! The replication that `--reverse` leaves, from the new server to the old one.
//!
//! Its publication and its slot are made before the block. Within the block both servers hold the
//! same, so the old one is stored as a finished copy of the new one, at the new one's position of
//! that moment. What txferry wrote there before that position is never sent back.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, Position, Result};
use txferry_job::{Finding, Findings, Job, Monitor, Severity};
use txferry_pgschema::{Record, Roles, Schema, install};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::model::States;
use txferry_stream::setup::Setup;

use super::large_objects::{self, LargeObjects, Versions};
use crate::commands::{doctor, reversal};
use crate::server::both_ends::BothEnds;
use crate::server::catalog::CatalogVersion;
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::seal;
use crate::state::slot::{self, Slot};
use crate::state::store::reversal::{Reversal, mark, queue_way_back};
use crate::state::store::{self, Write, commit_durably, requests};
use crate::sync::bootstrap::{self, Bootstrap};
use crate::sync::meter::Meter;
use crate::sync::{preflight, snapshot};

/// The errors that would keep a way back from being made. `ends`, `to` and `forward` are those of
/// the replication that is to be cut over.
pub fn obstacles(
    job: &Job,
    to: &ConnInfo,
    ends: BothEnds<&mut Conn>,
    forward: &Setup,
) -> Result<Vec<Finding>> {
    let BothEnds {
        source: old,
        target: new,
    } = ends;
    let name = &job.name;
    let stored = store::read(new, name)?;
    let identity = session::identity(new)?;
    // An earlier cutover may have left the slot, and this one replaces it.
    let is_begun = stored
        .as_ref()
        .is_some_and(|stored| stored.reversal.is_some());
    let slot = Slot::of(&identity, name);
    let mut found = Findings(preflight::decoding_prerequisites(new, Some(&slot))?);
    if found.0.is_empty() {
        found.check(doctor::SEE_LOG, doctor::replication_right(job, to, new))?;
    }
    // Until it has the tables, a policy would seem to name none.
    if stored.is_some_and(|stored| stored.copied) {
        found.0.extend(preflight::scope(new, &forward.scope)?);
    }
    found.0.extend(preflight::target_rights(old)?);
    let mut refuse = |problem: &str, remedy: &str| found.add(Severity::Error, problem, remedy);
    if !is_begun && install::replications(new)?.contains(name) {
        refuse(
            &format!("the source already has a replication named {name:?}"),
            "drop that one, or start this one again under another --name",
        );
    }
    let is_of_another = |(other, source): &(String, String)| other == name && *source != identity;
    if store::sources(old)?.iter().any(is_of_another) {
        refuse(
            &format!("the target follows another source under the name {name:?}"),
            "remove that replication with `txferry drop --to`",
        );
    }
    if forward.rows_only {
        refuse(
            "--rows-only casts values, so the two servers do not hold the same",
            "after the cutover and `txferry drop`, start one with --rows-only --reconcile",
        );
    }
    if inverse(&forward.roles).map.len() < forward.roles.map.len() {
        refuse(
            "--map-role gives several roles the same name, which cannot be turned round",
            "map each role to one of its own",
        );
    }
    let errors = found.0.into_iter();
    let errors = errors.filter(|finding| finding.severity == Severity::Error);
    Ok(errors.map(of_way_back).collect())
}

/// The findings speak of the way back's own ends.
fn of_way_back(finding: Finding) -> Finding {
    let name_ends = |text: &str| {
        text.replace("the source", "the new server")
            .replace("the target", "the old server")
    };
    let problem = format!("no way back can be made: {}", name_ends(&finding.problem));
    Finding::new(finding.severity, problem, name_ends(&finding.remedy))
}

fn inverse(roles: &Roles) -> Roles {
    let pairs = roles.map.iter();
    Roles {
        no_owner: roles.no_owner,
        map: BTreeMap::from_iter(pairs.map(|(old, new)| (new.clone(), old.clone()))),
    }
}

/// A way back that has its slot on the new server.
pub struct WayBack {
    setup: Setup,
    old_version: u32,
    /// The new server's records, which hold for as long as its catalog has this digest.
    catalog: CatalogVersion,
    records: Vec<Record>,
}

/// A way back with all that the old server is to store.
pub struct Fixed {
    name: String,
    setup: Setup,
    position: Position,
    writes: Vec<Write>,
    large_objects: Option<Versions>,
}

impl WayBack {
    pub fn prepare(
        job: &Job,
        to: &ConnInfo,
        ends: BothEnds<&mut Conn>,
        forward: &Setup,
    ) -> Result<Self> {
        let BothEnds {
            source: old,
            target: new,
        } = ends;
        let name = &job.name;
        store::upgrade(new)?;
        commit_durably(new, &[mark(name, Some(Reversal::Begun))])?;
        // Otherwise the new server would take a lent identity for the table's own.
        reversal::set_identities(new, name, Schema::own_identities)?;
        store::install(old)?;
        let mut setup = Setup {
            roles: inverse(&forward.roles),
            carries_roles: forward.carries_roles,
            is_way_back: true,
            // A `run` without flags must not widen it to what the old server has kept to itself.
            policy_is_locked: !forward.scope.is_everything(),
            ..bootstrap::plan(job, new)?
        };
        // The cutover's own monitor is not to show a copy.
        let job = &Job {
            monitor: Monitor::default(),
            ..job.clone()
        };
        Bootstrap::start(job, to, new, &mut setup, old.version(), &Meter::start(job))?;
        Ok(Self {
            setup,
            old_version: old.version(),
            catalog: CatalogVersion::read(new, name)?,
            records: snapshot::read_present(new, &job.stop)?,
        })
    }

    /// Takes the position from which changes go back. The new server must have all that the old one
    /// has, and take no writes yet. `held` and `states` are those of the replication that ends.
    pub fn fix(
        mut self,
        job: &Job,
        new: &mut Conn,
        held: &Schema,
        states: &States,
        large_objects: Option<&LargeObjects>,
    ) -> Result<Fixed> {
        let name = &job.name;
        self.expect_intact(new, name)?;
        if CatalogVersion::read(new, name)?.digest != self.catalog.digest {
            self.read_again(job, new)?;
        }
        let schema = Schema::new(self.records, self.setup.settings(self.old_version));
        let mut writes = Vec::new();
        if !self.setup.installed.triggers {
            writes.extend(Write::stamps(name, &self.catalog.stamps));
            self.setup.catalog = Some(self.catalog.digest);
        }
        // What is skipped is out of date on the new server, and must not overwrite the old one's.
        let mut aside = States {
            skips: states.skips.clone(),
            ..States::default()
        };
        let lacking = only_in(&states.leave_out(&schema), held);
        aside.skips.extend(lacking.iter().cloned());
        aside.apply_skips(&schema);
        writes.extend(
            aside
                .skips
                .iter()
                .map(|object| requests::set_aside(name, object)),
        );
        writes.extend(lacking.iter().map(|object| requests::ask(name, object)));
        writes.extend(Write::states(name, &States::default(), &aside));
        for record in schema.without(&aside.set_aside()).records() {
            writes.push(Write::record(name, record.id(), Some(record))?);
        }
        Ok(Fixed {
            name: name.clone(),
            large_objects: large_objects
                .map(|copied| copied.versions_on(new))
                .transpose()?,
            position: slot::durable_position(new)?,
            setup: self.setup,
            writes,
        })
    }

    fn expect_intact(&self, new: &mut Conn, name: &str) -> Result<()> {
        let slot = Slot::of(&self.setup.source, name);
        if slot.state(new)?.is_none_or(|state| state.lost) {
            let message = format!("the way back has lost its slot {}", slot.name);
            return Err(Error::failed(message).with_help("run the cutover again"));
        }
        seal::expect_unbroken(new, name, &self.setup)
    }

    /// Takes in the schema changes that have reached the new server since the slot was made.
    fn read_again(&mut self, job: &Job, new: &mut Conn) -> Result<()> {
        if !self.setup.installed.triggers {
            install::publish_new_tables(new, &job.name, &job.scope)?;
        }
        if let Some(table) = install::unpublished(new, &job.name, &job.scope)?.first() {
            return Err(bootstrap::unpublished(table).context("no way back can be made"));
        }
        self.catalog = CatalogVersion::read(new, &job.name)?;
        self.records = snapshot::read_present(new, &job.stop)?;
        Ok(())
    }
}

/// The tables and sequences that someone has made on the new server alone. The way back copies
/// those, as `resync` would.
fn only_in(new: &Schema, old: &Schema) -> BTreeSet<String> {
    let names = |schema: &Schema| {
        let is_users = |id: &_| schema.get(*id).is_some_and(|record| !record.is_member());
        let ids = schema.tables().chain(schema.sequences()).filter(is_users);
        BTreeSet::from_iter(ids.filter_map(|id| schema.name(id)))
    };
    &names(new) - &names(old)
}

impl Fixed {
    /// Writes it to the old server, in the transaction that makes the block permanent.
    pub fn store(&self, old: &mut Conn) -> Result<()> {
        let name = &self.name;
        WriteFence::of(name).admit_way_back(old, &self.setup.source)?;
        if let Some(versions) = &self.large_objects {
            large_objects::list_as_copies(old, name, versions)?;
        }
        queue_way_back(old, name, &self.setup, self.position)?;
        for write in &self.writes {
            write.queue(old)?;
        }
        old.finish()?;
        Ok(())
    }
}
