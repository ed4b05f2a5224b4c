//! `txferry skip`: stores on the target that an object is set aside, with all that depends on it.
//!
//! It is stored by name, since the target may never have had the object. A loader or a first copy
//! works out the rest.

use txferry_core::{Error, Result, Stop};
use txferry_job::Job;
use txferry_pgwire::ConnInfo;
use txferry_stream::setup::check_source;

use crate::commands::objects::{self, Objects};
use crate::server::session;
use crate::state::store::{self, Write, requests};
use crate::sync::preflight;

/// Returns the names of all that is set aside by this.
pub fn skip(job: &Job, from: Option<&ConnInfo>, to: &ConnInfo, typed: &str) -> Result<Vec<String>> {
    let name = &job.name;
    let mut source = from
        .map(|from| session::source(from, &job.stop))
        .transpose()?;
    let mut target = session::target(to, &job.stop)?;
    let stored = store::read(&mut target, name)?;
    if let Some(source) = &mut source {
        preflight::refuse(&preflight::ends(source, &mut target, name)?)?;
        if let Some(stored) = &stored {
            check_source(name, &stored.setup, &session::identity(source)?)?;
        }
    }
    let objects = Objects::read(job, source.as_mut(), &mut target, stored.as_ref())?;
    let object = objects.find(typed)?;
    objects::expect_no_older_run(&mut target, name)?;
    store::install(&mut target)?;
    requests::skip(&mut target, name, &object)?;
    Ok(Vec::from_iter(objects.going_with(&object)))
}

/// Stores which object a command has failed on, if any, so that `skip` knows its name.
pub fn note_refusal(job: &Job, to: &ConnInfo, error: &Error) {
    if let Some(object) = error.object()
        && let Ok(mut target) = session::target(to, &Stop::default())
    {
        // The target may have no replication left, and `skip` mostly finds the name elsewhere.
        let _ = Write::refused(&job.name, object).run(&mut target);
    }
}
