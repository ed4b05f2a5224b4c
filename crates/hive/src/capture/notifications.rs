//! The source's notification log, a page at a time. Its ids must follow one another, so that no
//! loss of events goes unnoticed.

use std::collections::BTreeSet;

use txferry_core::{Error, Result, Scope};

use super::change::{Change, Record, Verb};
use super::details::Details;
use super::message::changes_in;
use crate::metastore::{Metastore, Notification};
use crate::model::TableName;
use crate::thrift::wire::TOO_LARGE;

const PAGE_SIZE: u16 = 1000;

/// The notifications of one call, as the source sent them.
pub struct RawPage {
    pub notifications: Vec<Notification>,
    /// It has as many as were asked for, so the log may have more.
    is_full: bool,
}

/// Fetches the notifications after a position. If they are too large for one reply, it asks for
/// fewer.
pub fn fetch(source: &mut Metastore, after: u64) -> Result<RawPage> {
    let mut most = PAGE_SIZE;
    loop {
        match source.notifications(after, most) {
            Ok(notifications) => {
                return Ok(RawPage {
                    is_full: notifications.len() >= most.into(),
                    notifications,
                });
            }
            Err(error) if error.code() == Some(TOO_LARGE) && most > 1 => most /= 10,
            Err(error) => return Err(error),
        }
    }
}

/// What the notifications of one call say of a scope.
pub struct Page {
    pub records: Vec<Record>,
    /// The id of the last notification, whether or not that is in the scope.
    pub last_id: u64,
    /// The age of that notification.
    pub age_seconds: f64,
    notifications: Vec<Notification>,
}

/// All that one notification says of a scope.
#[derive(Clone, Debug)]
pub struct Notice {
    pub position: u64,
    pub changes: Vec<Change>,
    pub details: Details,
}

impl Page {
    /// One notice for each notification that has records.
    pub fn into_notices(self, scope: &Scope) -> Result<Vec<Notice>> {
        let mut notices = Vec::new();
        let mut records = self.records.into_iter().peekable();
        for event in &self.notifications {
            let own = std::iter::from_fn(|| records.next_if(|it| it.position == event.id));
            let changes = Vec::from_iter(own.map(|record| record.change));
            if !changes.is_empty() {
                notices.push(Notice {
                    position: event.id,
                    changes,
                    details: Details::of(event, scope)?,
                });
            }
        }
        Ok(notices)
    }
}

/// The last position that the log no longer has, or 0.
pub fn before_oldest(source: &mut Metastore) -> Result<u64> {
    match source.notifications(0, 1)?.first() {
        Some(oldest) => Ok(oldest.id.saturating_sub(1)),
        None => source.latest_notification(),
    }
}

/// The names that tables have given up, as far back as the log goes.
pub fn vacated_names(source: &mut Metastore, scope: &Scope) -> Result<BTreeSet<TableName>> {
    let mut names = BTreeSet::new();
    let mut pages = Pages::after(before_oldest(source)?, scope);
    while let Some(page) = pages.next(source)? {
        for record in page.records {
            if let Change::Table {
                table,
                partition: None,
                verb,
            } = record.change
            {
                match verb {
                    Verb::Drop => names.insert(table),
                    Verb::RenameFrom(old) => names.insert(old),
                    _ => continue,
                };
            }
        }
    }
    Ok(names)
}

/// Reads the log from a position to its end.
pub struct Pages<'a> {
    scope: &'a Scope,
    position: u64,
    has_ended: bool,
}

impl<'a> Pages<'a> {
    pub fn after(position: u64, scope: &'a Scope) -> Self {
        Self {
            scope,
            position,
            has_ended: false,
        }
    }

    pub fn next(&mut self, source: &mut Metastore) -> Result<Option<Page>> {
        if self.has_ended {
            return Ok(None);
        }
        let page = fetch(source, self.position)?;
        self.has_ended = !page.is_full;
        let mut records = Vec::new();
        for notification in &page.notifications {
            let position = notification.id;
            self.advance_to(position)?;
            for change in changes_in(notification, self.scope)? {
                records.push(Record { position, change });
            }
        }
        let age = page.notifications.last().map(Notification::age_seconds);
        Ok(age.map(|age_seconds| Page {
            records,
            last_id: self.position,
            age_seconds,
            notifications: page.notifications,
        }))
    }

    fn advance_to(&mut self, id: u64) -> Result<()> {
        if id <= self.position {
            let note = "a metastore on Derby does this under load, and events may have been missed";
            return Err(
                Error::failed(format!("two events of the source have the id {id}"))
                    .with_note(note)
                    .with_help("run again with --reconcile, or dump with --bootstrap"),
            );
        }
        expect_no_gap(self.position, id)?;
        self.position = id;
        Ok(())
    }
}

/// Fails if events have expired between a position and the next id that the log has.
pub fn expect_no_gap(position: u64, next_id: u64) -> Result<()> {
    if next_id > position + 1 {
        return Err(expired(position + 1, next_id - 1));
    }
    Ok(())
}

pub fn expired(first: u64, last: u64) -> Error {
    Error::failed(format!(
        "events {first} to {last} of the source have expired, so a reconcile or a new bootstrap is needed"
    ))
    .with_note("nothing was changed")
    .with_help(
        "run again with --reconcile, or dump with --bootstrap, \
         and raise hive.metastore.event.db.listener.timetolive on the source",
    )
}
