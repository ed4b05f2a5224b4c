//! The source's ALWAYS and REPLICA event triggers, which the loader's session does not silence by
//! itself.

use super::{Action, Phase, Planner, sql};
use crate::schema::EVENT_TRIGGERS;
use crate::{Record, Schema};

/// The source's event triggers that fire for a replica too, each with the clause that enables it
/// so.
fn event_triggers_firing_on_replica(schema: &Schema) -> impl Iterator<Item = (&Record, &str)> {
    schema.referrers(EVENT_TRIGGERS).filter_map(|trigger| {
        let state = trigger
            .clauses
            .iter()
            .find(|clause| matches!(clause.set.as_str(), "ENABLE ALWAYS" | "ENABLE REPLICA"));
        Some((trigger, state?.set.as_str()))
    })
}

/// The statements, with the source's event triggers disabled around them.
pub(crate) fn without_event_triggers(schema: &Schema, mut statements: Vec<String>) -> Vec<String> {
    if statements.is_empty() {
        return statements;
    }
    for (trigger, enable) in event_triggers_firing_on_replica(schema) {
        statements.insert(0, set_state(schema, trigger, "DISABLE"));
        statements.push(set_state(schema, trigger, enable));
    }
    statements
}

/// The target's version of an extension may lack the trigger.
fn set_state(schema: &Schema, trigger: &Record, state: &str) -> String {
    sql::tolerant(
        &format!("ALTER {} {state}", sql::reference(schema, trigger)),
        "undefined_object",
    )
}

impl Planner<'_> {
    /// What the source's event triggers did there arrives by itself, so they must not do it again
    /// here.
    pub(super) fn silence_event_triggers(&mut self) {
        if self.actions.is_empty() {
            return;
        }
        for (trigger, enable) in event_triggers_firing_on_replica(self.before) {
            let action = |phase, sql| Action {
                phase,
                object: trigger.id,
                sql,
                after_rows: false,
            };
            let disable = set_state(self.before, trigger, "DISABLE");
            self.actions.insert(0, action(Phase::Script, disable));
            if let Some(trigger) = self.after.get(trigger.id) {
                // It comes before any statement of that phase which gives the trigger a new state.
                self.actions.insert(
                    0,
                    action(Phase::Last, set_state(self.after, trigger, enable)),
                );
            }
        }
    }
}
