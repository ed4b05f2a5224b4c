//! What becomes of a replication's policy when a command gives another, or none.

use txferry_core::{Error, Result, Scope};
use txferry_stream::setup::Setup;

use crate::sync::bootstrap::describe;

/// `--lock-policy` and `--unlock-policy`. Both together change a policy and lock it again.
#[derive(Clone, Copy, Debug, Default)]
pub struct PolicyLock {
    pub locks: bool,
    pub unlocks: bool,
}

impl PolicyLock {
    /// The scope that a command works on. `given` is that of its flags.
    pub fn scope<'a>(self, given: &'a Scope, held: &'a Setup) -> Result<&'a Scope> {
        let is_locked = held.policy_is_locked && !self.unlocks;
        let is_same = given.includes(&held.scope) && held.scope.includes(given);
        let keeps_its_own = given.is_everything() && (is_locked || (self.locks && !self.unlocks));
        if is_same || keeps_its_own {
            return Ok(&held.scope);
        }
        if !is_locked {
            return Ok(given);
        }
        let message = format!(
            "the policy is locked, and is not the one that was given: {}",
            describe(&held.scope)
        );
        Err(Error::failed(message)
            .with_note("nothing was changed on either server")
            .with_help("leave --policy and --exclude out, or add --unlock-policy"))
    }

    /// Whether the policy is locked after the command.
    pub fn applied_to(self, was_locked: bool) -> bool {
        self.locks || (was_locked && !self.unlocks)
    }
}

/// The policy that a command without any would widen to the whole database, in words.
pub fn would_widen(held: &Setup) -> Option<String> {
    (!held.policy_is_locked && !held.scope.is_everything()).then(|| describe(&held.scope))
}
