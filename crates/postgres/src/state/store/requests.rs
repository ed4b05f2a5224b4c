//! What `skip` and `resync` ask of a replication, whether or not a `run` is at work.

use std::collections::BTreeSet;

use txferry_core::{Error, Result};
use txferry_pgwire::{Conn, Row};

use super::{Write, format};

/// The first format that has these tables.
const SINCE: u32 = 2;

const ASKED: &str = "
    select object, null from txferry.target_skips where name = $1
    union all
    select object, ticket from txferry.target_requests where name = $1 and failure is null";

/// The skipped names and the pending requests.
type Asked = (BTreeSet<String>, Vec<Request>);

/// A `resync` that has neither ended nor failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub object: String,
    /// Tells it from a later request for the same object, which must be done anew.
    ticket: String,
}

pub enum Answer {
    Pending,
    Done,
    Failed(Error),
}

pub fn skips(conn: &mut Conn, name: &str) -> Result<BTreeSet<String>> {
    if format(conn)? < Some(SINCE) {
        return Ok(BTreeSet::new());
    }
    Ok(poll(conn, name)?.0)
}

pub fn poll(conn: &mut Conn, name: &str) -> Result<Asked> {
    asked(&conn.query(&format!("{ASKED} order by object"), &[name])?)
}

/// As [`poll`]. Returns `None` if the target has become the application's.
pub fn poll_unless_cut_over(conn: &mut Conn, name: &str) -> Result<Option<Asked>> {
    let sql = format!(
        "{ASKED} union all
         select null, null from txferry.target_replications where name = $1 and cutover is not null
         order by object"
    );
    let rows = conn.query(&sql, &[name])?;
    if rows.iter().any(|row| row.opt(0).is_none()) {
        return Ok(None);
    }
    asked(&rows).map(Some)
}

fn asked(rows: &[Row]) -> Result<Asked> {
    let mut skips = BTreeSet::new();
    let mut requests = Vec::new();
    for row in rows {
        let object = row.text(0)?.to_owned();
        if let Some(ticket) = row.opt(1).map(str::to_owned) {
            requests.push(Request { object, ticket });
        } else {
            skips.insert(object);
        }
    }
    Ok((skips, requests))
}

pub fn any_is_pending(conn: &mut Conn, name: &str) -> Result<bool> {
    Ok(format(conn)? >= Some(SINCE) && !poll(conn, name)?.1.is_empty())
}

/// Skips an object, which ends any resync of it.
pub fn skip(conn: &mut Conn, name: &str, object: &str) -> Result<()> {
    let sql = "
        with ended as (
          update txferry.target_requests set failure = 'it was skipped meanwhile'
          where name = $1 and object = $2 and failure is null)
        insert into txferry.target_skips values ($1, $2) on conflict do nothing";
    conn.query(sql, &[name, object])?;
    Ok(())
}

pub fn ask(name: &str, object: &str) -> Write {
    let sql = "
        insert into txferry.target_requests (name, object) values ($1, $2)
        on conflict (name, object) do update set ticket = default, failure = null, help = null";
    Write::new(sql, name, [object.to_owned()])
}

pub fn answer(conn: &mut Conn, name: &str, object: &str) -> Result<Answer> {
    let sql = "select failure, help from txferry.target_requests where name = $1 and object = $2";
    let of_row = |row: &Row| match (row.opt(0), row.opt(1)) {
        (None, _) => Answer::Pending,
        (Some(failure), None | Some("")) => Answer::Failed(Error::failed(failure)),
        (Some(failure), Some(help)) => Answer::Failed(Error::failed(failure).with_help(help)),
    };
    let rows = conn.query(sql, &[name, object])?;
    Ok(rows.first().map_or(Answer::Done, of_row))
}

impl Request {
    pub fn done(&self, name: &str) -> Write {
        let sql = "
            delete from txferry.target_requests
            where name = $1 and object = $2 and ticket = $3::pg_catalog.xid8";
        Write::new(sql, name, [self.object.clone(), self.ticket.clone()])
    }

    pub fn failed(&self, name: &str, error: &Error) -> Write {
        let sql = "
            update txferry.target_requests set failure = $4, help = $5
            where name = $1 and object = $2 and ticket = $3::pg_catalog.xid8";
        let help = error.help().unwrap_or_default().to_owned();
        let values = [
            self.object.clone(),
            self.ticket.clone(),
            error.to_string(),
            help,
        ];
        Write::new(sql, name, values)
    }
}

/// As [`skip`], for an object that nothing has been asked of.
pub fn set_aside(name: &str, object: &str) -> Write {
    let sql = "insert into txferry.target_skips values ($1, $2)";
    Write::new(sql, name, [object.to_owned()])
}

pub fn unskip(name: &str, object: &str) -> Write {
    let sql = "delete from txferry.target_skips where name = $1 and object = $2";
    Write::new(sql, name, [object.to_owned()])
}
