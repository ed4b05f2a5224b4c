//! The source's notification log, a page at a time. Ids must follow one another, so no loss goes
//! unnoticed.

use std::time::SystemTime;

use txferry_core::{Error, Result, Scope};

use super::change::{Change, changes};
use crate::metastore::{Metastore, Notification};
use crate::thrift::wire::TOO_LARGE;

const PAGE: u16 = 1000;

/// One change, and the id of the notification that it came in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub position: u64,
    pub change: Change,
}

/// Up to a page of notifications, and whether the log may have more.
pub fn page(source: &mut Metastore, after: u64) -> Result<(Vec<Notification>, bool)> {
    let mut most = PAGE;
    loop {
        match source.notifications(after, most) {
            Err(error) if error.code() == Some(TOO_LARGE) && most > 1 => most /= 10,
            outcome => {
                let events = outcome?;
                let is_full = events.len() >= most.into();
                return Ok((events, is_full));
            }
        }
    }
}

/// Reads to the log's end, or until `each` has had enough. It is given each page's records and last
/// position.
pub fn read(
    source: &mut Metastore,
    scope: &Scope,
    mut position: u64,
    mut each: impl FnMut(Vec<Record>, &Notification) -> Result<bool>,
) -> Result<()> {
    loop {
        let (events, may_have_more) = page(source, position)?;
        let mut records = Vec::new();
        for event in &events {
            if event.id <= position {
                return Err(Error::failed(format!(
                    "two events of the source have the id {}",
                    event.id
                ))
                .with_note(
                    "a metastore on Derby does this under load, and events may have been missed",
                )
                .with_help("run again with --bootstrap"));
            }
            if event.id > position + 1 {
                return Err(expired(position + 1, event.id - 1));
            }
            position = event.id;
            records.extend(
                changes(event, scope)?
                    .into_iter()
                    .map(|change| Record { position, change }),
            );
        }
        let Some(last) = events.last() else {
            return Ok(());
        };
        if !each(records, last)? || !may_have_more {
            return Ok(());
        }
    }
}

pub fn age_seconds(event: &Notification) -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
        .saturating_sub(event.time) as f64
}

pub fn expired(first: u64, last: u64) -> Error {
    Error::failed(format!("events {first} to {last} of the source have expired, so a new bootstrap is needed"))
        .with_note("nothing was changed")
        .with_help("run again with --bootstrap, and raise hive.metastore.event.db.listener.timetolive on the source")
}
