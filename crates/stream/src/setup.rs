//! What stays the same through a replication's life. It is stored on the target, and in each
//! increment of a dump.

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Result, Scope};
use txferry_pgschema::install::Installed;
use txferry_pgschema::{Roles, Settings};

use crate::lineage::Incarnation;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The source database's identity.
    pub source: String,
    pub source_version: u32,
    pub installed: Installed,
    /// What the target holds. A wider scope takes effect when its new tables have been copied.
    pub scope: Scope,
    /// The source's defaults, under which its users' functions run on the target.
    pub search_path: String,
    pub time_zone: String,
    pub roles: Roles,
    /// The dump whose event ids the target's progress refers to, if it is fed by one.
    #[serde(default)]
    pub dump: Option<String>,
    /// The target's schema is its owner's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rows_only: bool,
    /// The source's roles are made and kept on the target.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub carries_roles: bool,
    /// A cutover has left this replication, and its target is the source of that cutover.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_way_back: bool,
    /// Later commands keep the scope unless they unlock it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub policy_is_locked: bool,
    /// The run of the source's server that the changes were last read from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<Incarnation>,
    /// The versions of the catalog rows that make the source send everything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seal: Option<String>,
    /// Without event triggers, a digest of the source's catalog as the target has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<String>,
}

impl Setup {
    /// What logs and dumps say that they are of.
    pub fn origin(&self, name: &str) -> String {
        format!("{}/{name}", self.source)
    }

    /// Role options are remembered, so later commands need not repeat them. Returns whether they
    /// changed.
    pub fn set_roles(&mut self, roles: &Roles) -> bool {
        let is_new = *roles != Roles::default() && *roles != self.roles;
        if is_new {
            self.roles = roles.clone();
        }
        is_new
    }

    pub fn settings(&self, target_version: u32) -> Settings {
        Settings {
            scope: self.scope.clone(),
            roles: self.roles.clone(),
            source_version: self.source_version,
            target_version,
            rows_only: self.rows_only,
            carries_roles: self.carries_roles,
        }
    }
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value)
        .map_err(|error| Error::failed(format!("cannot write JSON: {error}")))
}

/// `what` names the place that the bytes were read from, for the error.
pub fn from_json<'a, T: Deserialize<'a>>(what: &str, bytes: &'a [u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::failed(format!(
            "{what} is damaged, or was written by a newer txferry: {error}"
        ))
    })
}

/// Refuses a target whose stored setup is of another source than this one.
pub fn check_source(name: &str, stored: &Setup, source: &str) -> Result<()> {
    if stored.source == source {
        return Ok(());
    }
    Err(Error::failed(format!(
        "the target's replication {name:?} belongs to another source"
    ))
    .with_note("nothing was changed")
    .with_help(
        "check which source and target were meant, or give this replication another --name; to \
         follow this source instead, run `txferry drop --to …` and then `txferry run --reconcile`",
    ))
}

/// The error for a target that lacks the replication.
pub fn gone(name: &str) -> Error {
    Error::failed(format!(
        "the target has no replication named {name:?} with a finished first copy"
    ))
    .with_help("check --to and --name, or start one with `txferry run`")
}
