//! Tells a row that differs from one that was on its way to the target, by looking for it under the
//! reference snapshot of its own end.

use std::collections::BTreeSet;

use txferry_core::{Result, Stop};
use txferry_pgwire::{Conn, literal};

use super::relation::ComparedRelation;
use super::snapshot::SharedSnapshot;
use crate::apply::sandbox::Access;
use crate::server::array;

/// One worker's access to the reference snapshot of one end.
pub struct ReferenceReader<'a> {
    /// There is none if no `run` is at work.
    snapshot: Option<&'a SharedSnapshot<'a>>,
    /// Opened when the first row is looked for, since most comparisons find no difference.
    conn: Option<Conn>,
    /// The relation that the connection's transaction has locked.
    access: Option<Access>,
    stop: Stop,
}

impl<'a> ReferenceReader<'a> {
    pub fn new(snapshot: Option<&'a SharedSnapshot<'a>>, stop: &Stop) -> Self {
        Self {
            snapshot,
            conn: None,
            access: None,
            stop: stop.clone(),
        }
    }

    /// The connection, if it has been opened.
    pub fn conn(&mut self) -> Option<&mut Conn> {
        self.conn.as_mut()
    }

    /// Those of the `places` that hold a row under the reference snapshot too. An update gives a
    /// row a new place, so these rows have not changed between the two snapshots.
    ///
    /// Returns `None` if no row of the relation can have been on its way.
    pub fn unchanged_places(
        &mut self,
        relation: &ComparedRelation,
        places: &[&str],
    ) -> Result<Option<BTreeSet<String>>> {
        if places.is_empty() || relation.not_streamed.is_some() {
            return Ok(None);
        }
        let (Some(snapshot), Some(_)) = (self.snapshot, relation.scanned()) else {
            return Ok(None);
        };
        let conn = match &mut self.conn {
            Some(conn) => conn,
            unopened => unopened.insert(snapshot.connect(&self.stop)?),
        };
        let access = match &mut self.access {
            Some(access) if conn.in_transaction() => access,
            ended => ended.insert(snapshot.begin_reading(conn, relation)?),
        };
        let (place, from) = (relation.place(), &access.scanned);
        let ctids = array::of_texts(places.iter().map(|place| ctid_of(place)));
        let sql = format!(
            "select {place} from {from} where ctid = any({}::tid[])",
            literal(&ctids)
        );
        let mut unchanged = BTreeSet::new();
        for row in conn.simple(&access.query(&sql))? {
            unchanged.insert(row.text(0)?.to_owned());
        }
        Ok(Some(unchanged))
    }
}

/// A place without the OID of the partition, if it starts with one.
fn ctid_of(place: &str) -> &str {
    place.trim_start_matches(|character: char| character.is_ascii_digit())
}
