//! The checks of a start that change nothing, for the commands that only look at a replication.

use txferry_core::Result;
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::Setup;

use crate::capture::Lineage;
use crate::server::catalog::CatalogVersion;
use crate::server::incarnation;
use crate::server::session::{self, End};
use crate::state::seal;
use crate::state::slot::{Slot, SlotState};
use crate::state::store::Stored;

/// Fails if a finished copy cannot go on from this source without a reconcile.
pub fn expect_trusted(
    job: &Job,
    from: &ConnInfo,
    source: &mut Conn,
    stored: &Stored,
    slot: &SlotState,
) -> Result<()> {
    let name = &job.name;
    let now = incarnation::read(source)?;
    if let Some(refusal) = stored.refusal(now) {
        return Err(refusal);
    }
    seal::expect_unbroken(source, name, &stored.setup)?;
    // A `run` that has reached this source proves its history itself, and needs the slot for that.
    if slot.active || session::is_locked(source, End::Source, name)? {
        return Ok(());
    }
    let lineage = Lineage {
        job,
        info: from,
        slot: &Slot::of(&stored.setup.source, name),
        confirmed: slot.confirmed,
        now,
    };
    // A dump stores each later incarnation itself, and its target knows only the first.
    let earlier = stored
        .setup
        .incarnation
        .filter(|_| stored.setup.dump.is_none());
    lineage.of_target(source, earlier, &stored.progress)?;
    Ok(())
}

/// Whether a source without event triggers has another schema than a target with this setup.
pub fn has_unseen_ddl(source: &mut Conn, name: &str, setup: &Setup) -> Result<bool> {
    match &setup.catalog {
        Some(held) if setup.dump.is_none() => {
            Ok(CatalogVersion::read(source, name)?.digest != *held)
        }
        _ => Ok(false),
    }
}
