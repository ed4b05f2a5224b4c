//! The commands on one of a whole server's databases.

use txferry_core::{Error, Result};
use txferry_job::{Difference, Finding, Job, Severity, Status};
use txferry_pgwire::sqlstate::INVALID_CATALOG_NAME;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::Setup;

use super::WholeServer;
use crate::commands::cutover::{self, Part, Undone};
use crate::commands::doctor::{self, Intent};
use crate::commands::run::{self, Options};
use crate::commands::{remove, resync, skip, status, verify};
use crate::server::session::{self, End};
use crate::state::slot::Slot;
use crate::state::store::{self, Stored};
use crate::sync::databases::{self, Properties};
use crate::sync::{bootstrap, settings};

#[derive(Clone)]
pub struct Database {
    pub name: String,
    /// It has a state folder and a monitor of its own.
    pub job: Job,
    pub options: Options,
    pub(super) server: WholeServer,
}

impl Database {
    pub fn is_maintenance(&self) -> bool {
        self.name == self.server.maintenance
    }

    fn info(&self, end: End) -> Result<ConnInfo> {
        Ok(self.server.info(end)?.with_database(&self.name))
    }

    /// `None` if that server lacks the database.
    fn connect(&self, end: End) -> Result<Option<Conn>> {
        match session::connect(end, &self.info(end)?, &self.job.stop) {
            Err(error) if error.code() == Some(INVALID_CATALOG_NAME) => Ok(None),
            conn => conn.map(Some),
        }
    }

    fn stored(&self) -> Result<Option<Stored>> {
        match self.connect(End::Target)? {
            Some(mut target) => store::read(&mut target, &self.job.name),
            None => Ok(None),
        }
    }

    pub fn is_copied(&self) -> Result<bool> {
        Ok(self.stored()?.is_some_and(|stored| stored.copied))
    }

    pub(super) fn part(&self) -> Result<Part> {
        Ok(Part {
            job: self.job.clone(),
            from: self.info(End::Source)?,
            to: self.info(End::Target)?,
            options: self.options.clone(),
            database: Some(self.name.clone()),
        })
    }

    /// Creates the target's database if it is missing, and replicates.
    pub fn run(&self) -> Result<()> {
        let mut options = self.options.clone();
        if !self.is_maintenance() {
            match self.stored() {
                Ok(None) => {
                    options = self.options_for_new()?;
                    self.set_up(&options)?;
                }
                // A replication that exists reads on into its log while the target is down.
                Err(error) if error.is_transient() && run::last_source(&self.job).is_some() => {}
                stored => drop(stored?),
            }
        }
        run::run(
            &self.job,
            &self.info(End::Source)?,
            &self.info(End::Target)?,
            &options,
        )
    }

    /// A database that comes later gets the options which the maintenance database remembers.
    fn options_for_new(&self) -> Result<Options> {
        let mut options = self.options.clone();
        let mut server = self.server.connect(End::Target)?;
        if let Some(Stored {
            mut setup, cutover, ..
        }) = store::read(&mut server, &self.job.name)?
        {
            if cutover.is_some() {
                let message = "the server has been cut over, so this database is left behind";
                return Err(Error::failed(message).with_help("create it on the new server"));
            }
            setup.set_roles(&options.roles);
            options.roles = setup.roles;
            options.carries_roles |= setup.carries_roles;
        }
        Ok(options)
    }

    /// One that has tables may be someone else's, so it is left to the checks of a first copy.
    fn set_up(&self, options: &Options) -> Result<()> {
        let Job { name, stop, .. } = &self.job;
        let mut source = session::source(&self.info(End::Source)?, stop)?;
        let setup = Setup {
            roles: options.roles.clone(),
            carries_roles: options.carries_roles,
            ..bootstrap::plan(&self.job, &mut source)?
        };
        let mut target = match self.connect(End::Target)? {
            Some(target) => target,
            None if Slot::of(&setup.source, name).state(&mut source)?.is_some() => {
                return Err(Error::failed(
                    "the source's database has a replication, and the target has no database of its name",
                )
                .with_help(
                    "if it was renamed, rename the target's too; to copy it anew, run `txferry drop \
                     --all-databases --database NAME`",
                ));
            }
            None => self.create(&mut source, &setup)?,
        };
        let has_tables = "select from pg_class where oid >= 16384 limit 1";
        if target.query(has_tables, &[])?.is_empty() {
            databases::align(&mut source, &mut target, &setup)?;
            settings::copy(&mut source, &mut target, &setup.roles)?;
        }
        Ok(())
    }

    fn create(&self, source: &mut Conn, setup: &Setup) -> Result<Conn> {
        let properties = Properties::read(source)?;
        let mut server = self.server.connect(End::Target)?;
        if let Some(finding) = missing_owner(&mut server, &properties, setup)? {
            return Err(Error::failed(finding.problem).with_help(finding.remedy));
        }
        properties.create(&mut server)?;
        tracing::info!("created the database on the target");
        session::target(&self.info(End::Target)?, &self.job.stop)
    }

    pub fn status(&self) -> Result<Status> {
        status::status(
            &self.job,
            &self.info(End::Source)?,
            &self.info(End::Target)?,
        )
    }

    pub fn verify(&self) -> Result<Vec<Difference>> {
        if self.connect(End::Target)?.is_none() {
            return Ok(vec![Difference {
                object: self.name.clone(),
                detail: "the target lacks this database".to_owned(),
            }]);
        }
        let (from, to) = (self.info(End::Source)?, self.info(End::Target)?);
        verify::verify(&self.job, &from, &to, &self.options)
    }

    pub fn doctor(&self, reverse: bool) -> Result<Vec<Finding>> {
        let from = self.info(End::Source)?;
        if self.connect(End::Target)?.is_some() {
            let intent = Intent {
                reverse,
                whole_server: true,
            };
            return doctor::doctor(
                &self.job,
                &from,
                &self.info(End::Target)?,
                &self.options,
                intent,
            );
        }
        let options = self.options_for_new()?;
        let server = self.server.info(End::Target)?;
        let mut findings = doctor::without_target(&self.job, &from, server, &options)?;
        let properties = Properties::read(&mut session::source(&from, &self.job.stop)?)?;
        let setup = Setup {
            roles: options.roles,
            carries_roles: options.carries_roles,
            ..Setup::default()
        };
        findings.extend(missing_owner(
            &mut self.server.connect(End::Target)?,
            &properties,
            &setup,
        )?);
        Ok(findings)
    }

    pub fn resync(&self, object: &str) -> Result<()> {
        let (from, to) = (self.info(End::Source)?, self.info(End::Target)?);
        resync::resync(&self.job, &from, &to, &self.options, object)
    }

    pub fn skip(&self, object: &str) -> Result<Vec<String>> {
        let from = self.info(End::Source).ok();
        skip::skip(&self.job, from.as_ref(), &self.info(End::Target)?, object)
    }

    pub fn undo_cutover(&self) -> Result<Undone> {
        let to = self.info(End::Target).ok();
        cutover::undo(&self.job, &self.info(End::Source)?, to.as_ref())
    }

    /// Cleans the ends that are given and have the database.
    pub fn remove(&self) -> Result<()> {
        let present = |end| match self.info(end) {
            Ok(info) => Ok(self.connect(end)?.map(|_| info)),
            Err(_) => Ok::<_, Error>(None),
        };
        let (from, to) = (present(End::Source)?, present(End::Target)?);
        if from.is_none() && self.info(End::Source).is_ok() && !self.is_of_this_source()? {
            return Ok(());
        }
        remove::remove(&self.job, from.as_ref(), to.as_ref())
    }

    /// A database that only the target has may follow a third server under the same name.
    fn is_of_this_source(&self) -> Result<bool> {
        let source = session::identity(&mut self.server.connect(End::Source)?)?;
        let is_same = |stored: Stored| {
            session::server_of(&stored.setup.source) == session::server_of(&source)
        };
        Ok(self.info(End::Target).is_ok() && self.stored()?.is_some_and(is_same))
    }
}

fn missing_owner(
    server: &mut Conn,
    database: &Properties,
    setup: &Setup,
) -> Result<Option<Finding>> {
    let owner = setup.roles.on_target(&database.owner);
    let exists = "select from pg_roles where rolname = $1";
    if setup.carries_roles || setup.roles.no_owner || !server.query(exists, &[owner])?.is_empty() {
        return Ok(None);
    }
    Ok(Some(Finding::new(
        Severity::Error,
        format!("the target lacks the database's owner, {owner}"),
        "add --roles, create it there, or use --map-role or --no-owner",
    )))
}
