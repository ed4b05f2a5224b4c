//! Why `run` has stopped. That is kept on the target, so that every command on any machine knows of
//! it, and no restart gets past it.

use serde::{Deserialize, Serialize};
use txferry_core::{Error, Position, Result};
use txferry_stream::lineage::Incarnation;
use txferry_stream::setup::{from_json, to_json};

use super::{Stored, Write};

/// The [`Error::code`] of a source whose history is not the one that was read.
pub const FORKED: &str = "forked";
/// The [`Error::code`] of a source that has been kept from sending everything.
pub const TAMPERED: &str = "tampered";

#[derive(Clone, Serialize, Deserialize)]
pub struct Halt {
    message: String,
    help: Option<String>,
    lasts: Lasts,
}

/// How long a halt holds, unless a reconcile ends it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Lasts {
    /// Any start tries again, and the halt is over when the target has passed this position.
    UntilPast(Position),
    /// Unless the source is the very server that was last read, as after a mistake in `--from`.
    OnOtherServers,
    Always,
}

impl Halt {
    /// `position` is the target's.
    pub fn of(error: &Error, position: Position) -> Self {
        Self {
            message: error.to_string(),
            help: error.help().map(str::to_owned),
            lasts: match error.code() {
                Some(FORKED) => Lasts::OnOtherServers,
                Some(TAMPERED) => Lasts::Always,
                _ => Lasts::UntilPast(position),
            },
        }
    }

    pub fn outlasts(&self, other: &Halt) -> bool {
        match self.lasts {
            Lasts::Always => true,
            Lasts::OnOtherServers => matches!(other.lasts, Lasts::UntilPast(_)),
            Lasts::UntilPast(_) => false,
        }
    }

    pub(super) fn from_json(json: &str) -> Result<Self> {
        from_json(
            "the target's table txferry.target_replications",
            json.as_bytes(),
        )
    }

    pub fn write(&self, name: &str) -> Result<Write> {
        let sql = "update txferry.target_replications set halt = $2 where name = $1";
        Ok(Write::new(sql, name, [to_json(self)?]))
    }

    pub fn clear(name: &str) -> Write {
        let sql = "update txferry.target_replications set halt = null where name = $1";
        Write::new(sql, name, [])
    }

    fn error(&self) -> Error {
        let error = Error::failed(&self.message);
        match &self.help {
            Some(help) => error.with_help(help),
            None => error,
        }
    }
}

impl Stored {
    /// The error of a halt that only a reconcile can end. `source` is the server at hand.
    pub fn refusal(&self, source: Incarnation) -> Option<Error> {
        let halt = self.halt.as_ref()?;
        let code = match halt.lasts {
            Lasts::OnOtherServers if self.setup.incarnation != Some(source) => FORKED,
            Lasts::Always => TAMPERED,
            _ => return None,
        };
        let note = "an earlier command found that, and the target is as it was then";
        Some(halt.error().with_code(code).with_note(note))
    }

    /// The error that a load has stopped with, if none has got further since.
    pub fn last_failure(&self) -> Option<Error> {
        let halt = self.halt.as_ref()?;
        let position = self.progress.checkpoint.position;
        matches!(halt.lasts, Lasts::UntilPast(halted) if position <= halted).then(|| halt.error())
    }
}
