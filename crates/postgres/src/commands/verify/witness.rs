//! Tells a row that differs from one that was on its way, by looking for it in its own end's other
//! snapshot.

use std::collections::BTreeSet;

use txferry_core::{Result, Stop};
use txferry_pgwire::Conn;

use crate::commands::verify::subject::Subject;
use crate::commands::verify::view::View;

/// A row that one end has more copies of than the other.
pub struct Suspect {
    pub end: usize,
    pub key_hash: i64,
    pub key: String,
    /// The other end's copies.
    pub matched: u64,
    /// This end's copies that its witness has too.
    pub steady: u64,
}

pub struct Witness<'a> {
    pub view: Option<&'a View<'a>>,
    pub conn: Option<Conn>,
    pub stop: Stop,
}

impl Witness<'_> {
    /// Those of the places that hold the same row here, or `None` if this has nothing to say.
    fn steady(&mut self, subject: &Subject, places: &[&str]) -> Result<Option<BTreeSet<String>>> {
        let (Some(view), Some(relation), None, false) = (
            self.view,
            &subject.relation,
            subject.excuse,
            places.is_empty(),
        ) else {
            return Ok(None);
        };
        let conn = match &mut self.conn {
            Some(conn) => conn,
            none => none.insert(view.connect(&self.stop)?),
        };
        if !conn.in_transaction() {
            view.enter(conn, subject)?;
        }
        let only = if subject.is_routed { "" } else { "only" };
        let sql = format!(
            "select {} from {only} {relation} where ctid = any($1::tid[])",
            subject.place()
        );
        let ctids: Vec<&str> = places
            .iter()
            .map(|place| place.trim_start_matches(|c: char| c.is_ascii_digit()))
            .collect();
        let rows = conn.query(&sql, &[&format!("{{\"{}\"}}", ctids.join("\",\""))])?;
        rows.iter()
            .map(|row| Ok(row.text(0)?.to_owned()))
            .collect::<Result<_>>()
            .map(Some)
    }
}

/// Asks the witnesses about each place of a suspect, and says whether any row had changed.
pub fn confirm(
    witnesses: &mut [Witness; 2],
    subject: &Subject,
    suspects: &mut [Suspect],
    places: &mut Vec<(usize, String)>,
) -> Result<bool> {
    let mut saw_change = false;
    for (end, witness) in witnesses.iter_mut().enumerate() {
        let own: Vec<&(usize, String)> = places
            .iter()
            .filter(|(suspect, _)| suspects[*suspect].end == end)
            .collect();
        let steady = witness.steady(
            subject,
            &own.iter()
                .map(|(_, place)| place.as_str())
                .collect::<Vec<_>>(),
        )?;
        for (suspect, place) in own {
            let is_steady = steady.as_ref().is_none_or(|steady| steady.contains(place));
            suspects[*suspect].steady += u64::from(is_steady);
            saw_change |= !is_steady;
        }
    }
    places.clear();
    Ok(saw_change)
}
