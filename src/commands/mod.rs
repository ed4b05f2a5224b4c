//! One short function for each command. Each turns its flags into a job, calls a back end, and
//! prints the answer.

mod confirm;
mod cutover;
mod inspect;
mod job;
mod manual;
mod remove;
mod replicate;
mod server;
mod skip;
mod supervisor;
mod tasks;

use txferry_core::{Result, Stop};

use crate::cli::Command;

/// How a command that met no error ends. Only the commands that check something can fail so.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    Failed,
}

pub fn perform(command: Command, stop: &Stop) -> Result<Verdict> {
    match command {
        Command::Status(args) => return inspect::status(args, stop),
        Command::Verify(args) => return inspect::verify(args, stop),
        Command::Doctor(args) => return inspect::doctor(args, stop),
        Command::Events(args) => inspect::events(args, stop)?,
        Command::Tasks(args) => tasks::tasks(args, stop)?,
        Command::Run(args) => replicate::run(args, stop)?,
        Command::Dump(args) => replicate::dump(args, stop)?,
        Command::Load(args) => replicate::load(args, stop)?,
        Command::Resync(args) => replicate::resync(args, stop)?,
        Command::Skip(args) => skip::skip(args, stop)?,
        Command::Cutover(args) => cutover::cutover(args, stop)?,
        Command::Drop(args) => remove::remove(args, stop)?,
        Command::Demo => crate::demo::run(stop)?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man { folder } => manual::man(folder.as_deref())?,
    }
    Ok(Verdict::Passed)
}
