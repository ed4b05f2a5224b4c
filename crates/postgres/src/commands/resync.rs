//! `txferry resync`: stores on the target that an object is to be made equal, and sees that it is.
//!
//! If a `run` is at work, that does it and this command waits. If not, this command starts a `run`
//! of its own.

use std::time::Duration;

use txferry_core::error::BUSY;
use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_pgschema::install;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::{check_source, gone};

use crate::commands::cutover::handover;
use crate::commands::objects::{self, Objects};
use crate::commands::run::{self, Options};
use crate::server::incarnation;
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::seal;
use crate::state::store;
use crate::state::store::requests::{self, Answer};

pub fn resync(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    options: &Options,
    typed: &str,
) -> Result<()> {
    let name = &job.name;
    let mut source = session::source(from, &job.stop)?;
    let mut target = session::target(to, &job.stop)?;
    let stored = store::read(&mut target, name)?;
    if stored.as_ref().is_none_or(|stored| !stored.copied)
        && take_back_skip(&mut target, name, typed)?
    {
        return Ok(());
    }
    let stored = stored
        .filter(|stored| stored.copied)
        .ok_or_else(|| gone(name))?;
    let setup = &stored.setup;
    check_source(name, setup, &session::identity(&mut source)?)?;
    handover::expect_none(&stored)?;
    if let Some(refusal) = stored.refusal(incarnation::read(&mut source)?) {
        return Err(refusal);
    }
    if setup.dump.is_some() {
        let message = "this target is fed by a dump, which holds no newer copy of an object";
        let help =
            "make a new dump and load it into an empty database, or go on with `txferry run`";
        return Err(Error::failed(message).with_help(help));
    }
    // A cutover that begins later waits for the request.
    WriteFence::of(name).keep_cutover_away(&mut source)?;
    let object = Objects::read(job, Some(&mut source), &mut target, Some(&stored))?.find(typed)?;

    objects::expect_no_older_run(&mut target, name)?;
    store::upgrade(&mut target)?;
    // A table that was made without firing any event trigger may not be published yet.
    seal::expect_unbroken(&mut source, name, setup)?;
    install::install(&mut source, name, &setup.scope)?;
    requests::ask(name, &object).run(&mut target)?;
    drop(source);

    let catch_up = Job {
        scope: setup.scope.clone(),
        until_caught_up: true,
        ..job.clone()
    };
    loop {
        match requests::answer(&mut target, name, &object)? {
            Answer::Done => break,
            Answer::Failed(error) => return Err(error),
            Answer::Pending if is_run_going(job, &mut target)? => {
                job.stop.sleep(Duration::from_millis(100))?;
            }
            Answer::Pending => match run::run(&catch_up, from, to, options) {
                // Another `run` has taken the lock first.
                Err(error) if error.code() == Some(BUSY) => {}
                outcome => outcome?,
            },
        }
    }
    tracing::info!("{object} is equal at both ends, and follows the source");
    Ok(())
}

/// A `run` that is starting has its log open before it has the target's lock.
fn is_run_going(job: &Job, target: &mut Conn) -> Result<bool> {
    Ok(txferry_log::disk::is_in_use(&job.state.join("log"))
        || session::is_locked(target, End::Target, &job.name)?)
}

/// Before the first copy has finished, a skipped object only has to be let in again. Returns
/// whether it was skipped.
fn take_back_skip(target: &mut Conn, name: &str, object: &str) -> Result<bool> {
    if !requests::skips(target, name)?.contains(object) {
        return Ok(false);
    }
    if session::is_locked(target, End::Target, name)? {
        return Err(Error::failed("the first copy is under way")
            .with_help("resync the object when that has finished"));
    }
    requests::unskip(name, object).run(target)?;
    tracing::info!("{object} is no longer skipped, and the first copy will bring it");
    Ok(true)
}
