//! `drop`: removes what a replication keeps on its target. Nothing is ever installed on a source.

use txferry_core::Result;
use txferry_job::Job;

use super::lock;
use crate::Hive;
use crate::apply::Target;
use crate::files::Files;

pub fn remove(hive: &Hive, job: &Job, to: Option<&str>) -> Result<()> {
    let _lock = lock::take(job)?;
    if let Some(to) = to {
        let files = Files::new(job, &hive.copy);
        Target::new(job, &files, to)?.remove()?;
    }
    // A lock file that stays does no harm.
    let _ = std::fs::remove_file(lock::path(job));
    Ok(())
}
