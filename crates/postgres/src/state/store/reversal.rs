//! What a cutover with `--reverse` stores: a mark on the new server, and the way back on the old.

use txferry_core::{Position, Result};
use txferry_pgwire::Conn;
use txferry_stream::payload::Time;
use txferry_stream::setup::{Setup, to_json};

use super::{NAMED_TABLES, Write};

/// How far a target is on its way to being the source of a way back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reversal {
    /// It may have a slot and a publication, which must go if the cutover does not succeed.
    Begun,
    Done,
}

impl Reversal {
    pub(super) fn from_word(word: &str) -> Self {
        if word == "done" {
            Self::Done
        } else {
            Self::Begun
        }
    }
}

pub fn mark(name: &str, reversal: Option<Reversal>) -> Write {
    let sql = "update txferry.target_replications set reversal = nullif($2, '') where name = $1";
    let word = match reversal {
        Some(Reversal::Begun) => "begun",
        Some(Reversal::Done) => "done",
        None => "",
    };
    Write::new(sql, name, [word.to_owned()])
}

/// Queues a replication whose target holds all up to `position`, in place of any of that name. The
/// roles that the earlier one has made stay txferry's.
pub fn queue_way_back(
    conn: &mut Conn,
    name: &str,
    setup: &Setup,
    position: Position,
) -> Result<()> {
    for table in NAMED_TABLES.into_iter().filter(|table| *table != "roles") {
        let sql = format!("delete from txferry.target_{table} where name = $1");
        conn.queue(&sql, &[Some(name.as_bytes())])?;
    }
    let sql = "
        with replication as (
          insert into txferry.target_replications (name, setup, copied, adopted)
          values ($1, $2, true, true))
        insert into txferry.target_progress (name, position, resume, current_at_micros)
        values ($1, $3, $3, $4)";
    let values = [
        to_json(setup)?,
        position.0.to_string(),
        Time::now().0.to_string(),
    ];
    Write::new(sql, name, values).queue(conn)
}
