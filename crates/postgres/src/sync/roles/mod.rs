//! Carries roles. No event tells of one, so the two servers' roles are read and compared.
//!
//! [`plan`] decides what to do, and [`crate::state::made_roles`] which roles it may be done to.

mod logins;
mod plan;
mod read;

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{Error, ErrorKind, Result};
use txferry_job::Job;
use txferry_pgschema::{Roles, install};
use txferry_pgwire::sqlstate::{DUPLICATE_OBJECT, LOCK_NOT_AVAILABLE, UNIQUE_VIOLATION};
use txferry_pgwire::{Conn, ConnInfo, ident};

pub use self::logins::{ToCome, locked_out};
use self::plan::{PASSWORD, Plan, Step};
use self::read::Catalog;
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::made_roles::{self, MadeRole};
use crate::state::store;

/// With these, the target keeps no statement that sets a password. Only a superuser may make them.
const UNLOGGED: [&str; 7] = [
    "log_statement = none",
    "log_min_duration_statement = -1",
    "log_min_duration_sample = -1",
    "log_transaction_sample_rate = 0",
    "log_min_error_statement = panic",
    "track_activities = off",
    "pg_stat_statements.track_utility = off",
];

/// A session at each end, with which the target's roles are made to follow the source's.
pub struct RoleKeeper {
    name: String,
    /// The source's identity.
    origin: String,
    mapping: Roles,
    source: Conn,
    target: Conn,
    given_passwords: BTreeMap<String, Option<String>>,
    /// The warnings of the last pass, so that none is repeated while it holds.
    warned: BTreeSet<String>,
    lingering: Vec<String>,
}

/// The target's roles, and those among them that are txferry's.
struct Held {
    catalog: Catalog,
    made: BTreeMap<String, MadeRole>,
}

impl RoleKeeper {
    pub fn connect(job: &Job, from: &ConnInfo, to: &ConnInfo, mapping: &Roles) -> Result<Self> {
        let mut source = session::source(from, &job.stop)?;
        let mut target = session::target(to, &job.stop)?;
        session::end_with_client(&mut target);
        for setting in UNLOGGED {
            let _ = target.execute(&format!("set {setting}"));
        }
        Ok(Self {
            name: job.name.clone(),
            origin: session::identity(&mut source)?,
            mapping: mapping.clone(),
            source,
            target,
            given_passwords: BTreeMap::new(),
            warned: BTreeSet::new(),
            lingering: Vec::new(),
        })
    }

    /// Makes one pass, unless the target is the application's. What the target refuses is logged,
    /// and is tried again in the next pass.
    pub fn carry(&mut self) -> Result<()> {
        const KEY: &str = "hashtext('txferry.roles')";
        // A stand-in that a loader has not committed yet must not hold up the other roles.
        let lock = format!(
            "set lock_timeout = 0; select pg_advisory_lock({KEY}); set lock_timeout = '1s'"
        );
        self.target.execute(&lock)?;
        let outcome = self.carry_alone();
        self.target
            .execute(&format!("select pg_advisory_unlock({KEY})"))?;
        outcome
    }

    /// The roles that the source has dropped, and that still own or are granted something here.
    pub fn lingering(&self) -> &[String] {
        &self.lingering
    }

    fn carry_alone(&mut self) -> Result<()> {
        // The source is read first, so that nothing is carried from after a cutover.
        let source = Catalog::read(&mut self.source)?;
        let stored = store::read(&mut self.target, &self.name)?;
        let follows = stored
            .is_some_and(|stored| stored.setup.source == self.origin && stored.cutover.is_none());
        if !follows || WriteFence::of(&self.name).is_done(&mut self.source)? {
            return Ok(());
        }
        let mut warnings = BTreeSet::new();
        let mut held = self.read_target()?;
        let has_renamed = !self.plan(&source, &held).renamed().is_empty();
        let stages: [fn(&Plan) -> Vec<Step>; 3] = [
            |plan| plan.renames(),
            |plan| plan.creations(),
            |plan| plan.alterations(),
        ];
        for stage in stages {
            let steps = stage(&self.plan(&source, &held));
            for step in &steps {
                warnings.extend(self.take(step, &source)?);
            }
            if !steps.is_empty() {
                held = self.read_target()?;
            }
        }
        let plan = self.plan(&source, &held);
        warnings.extend(plan.shortfalls());
        let unwanted = plan
            .unwanted()
            .map(|role| (role.name.clone(), role.has("login")));
        self.drop_roles(unwanted.collect())?;
        for warning in warnings.difference(&self.warned) {
            tracing::warn!("{warning}");
        }
        self.warned = warnings;
        // The records name owners and grantees, and no trigger has sent the new names.
        if has_renamed {
            install::resend(&mut self.source)?;
        }
        Ok(())
    }

    fn read_target(&mut self) -> Result<Held> {
        let made = made_roles::read(&mut self.target, &self.name)?.into_iter();
        Ok(Held {
            made: made.map(|role| (role.name.clone(), role)).collect(),
            catalog: Catalog::read(&mut self.target)?,
        })
    }

    fn plan<'a>(&'a self, source: &'a Catalog, held: &'a Held) -> Plan<'a> {
        Plan {
            name: &self.name,
            origin: &self.origin,
            mapping: &self.mapping,
            source,
            target: &held.catalog,
            made: &held.made,
            given_passwords: &self.given_passwords,
        }
    }

    /// Returns a warning if the target refuses the step.
    fn take(&mut self, step: &Step, source: &Catalog) -> Result<Option<String>> {
        let Step { role, part, sql } = step;
        let Some(refusal) = self.attempt(sql)? else {
            tracing::debug!("carried the {part} of the role {role}");
            if part == PASSWORD {
                let password = source
                    .roles
                    .get(role)
                    .and_then(|role| role.password.clone());
                self.given_passwords.insert(role.clone(), password);
            }
            return Ok(None);
        };
        let is_loaders_work = matches!(
            refusal.code(),
            Some(LOCK_NOT_AVAILABLE | DUPLICATE_OBJECT | UNIQUE_VIOLATION)
        );
        Ok((!is_loaders_work)
            .then(|| format!("the target did not take the {part} of the role {role}: {refusal}")))
    }

    /// A role cannot be dropped until the stream has taken its objects away. Meanwhile it may not
    /// log in. Each role comes with whether it still may.
    fn drop_roles(&mut self, roles: Vec<(String, bool)>) -> Result<()> {
        self.lingering.clear();
        for (role, may_log_in) in roles {
            let quoted = ident(&role);
            self.given_passwords.remove(&role);
            if self.attempt(&format!("drop role {quoted}"))?.is_none() {
                tracing::info!("dropped the role {role}, which the source no longer has");
                continue;
            }
            if may_log_in {
                self.attempt(&format!("alter role {quoted} nologin"))?;
            }
            self.lingering.push(role);
        }
        Ok(())
    }

    /// Returns the server's refusal, if any.
    fn attempt(&mut self, sql: &str) -> Result<Option<Error>> {
        let is_refusal = |error: &Error| {
            error.kind() == ErrorKind::Failed || error.code() == Some(LOCK_NOT_AVAILABLE)
        };
        match self.target.execute(sql) {
            Err(error) if is_refusal(&error) => Ok(Some(error)),
            outcome => outcome.map(|()| None),
        }
    }
}
