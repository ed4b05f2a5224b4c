//! Calls on the notification log.

use std::time::SystemTime;

use txferry_core::Result;

use super::Metastore;
use crate::model::TableName;
use crate::thrift::{Struct, fields};

/// What to tell a user whose source keeps no notification log.
pub const LISTENER_REMEDY: &str = "set hive.metastore.transactional.event.listeners to \
    org.apache.hive.hcatalog.listener.DbNotificationListener on the source's metastore, \
    and restart it";

/// One entry of the notification log.
#[derive(Clone, Debug, Default)]
pub struct Notification {
    pub id: u64,
    /// In seconds since 1970.
    pub time: u64,
    pub kind: String,
    pub db: String,
    pub table: String,
    /// JSON, which is compressed if `format` says so.
    pub message: String,
    pub format: String,
    pub catalog: String,
}

impl Notification {
    fn decode(event: Struct) -> Self {
        let text = |id| String::from_utf8_lossy(event.bytes(id)).into_owned();
        Self {
            id: event.number(1).unwrap_or(0),
            time: event.number(2).unwrap_or(0),
            kind: text(3),
            db: text(4),
            table: text(5),
            message: text(6),
            format: text(7),
            catalog: text(8),
        }
    }

    pub fn age_seconds(&self) -> f64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.as_secs().saturating_sub(self.time) as f64
    }
}

impl Metastore {
    /// Whether the server is set up to keep a notification log.
    pub fn has_notification_listener(&mut self) -> Result<bool> {
        let transactional = self.setting("hive.metastore.transactional.event.listeners")?;
        let others = self.setting("hive.metastore.event.listeners")?;
        let listeners = [transactional, others];
        Ok(listeners
            .iter()
            .any(|it| it.contains("NotificationListener")))
    }

    /// The id of the last notification, or 0 if there has been none.
    pub fn latest_notification(&mut self) -> Result<u64> {
        let mut reply = self.call("get_current_notificationEventId", fields!())?;
        Ok(reply.take_child(0).number(1).unwrap_or(0))
    }

    pub fn notifications(&mut self, after: u64, most: u16) -> Result<Vec<Notification>> {
        let request = fields!(1 => after, 2 => i32::from(most));
        let mut reply = self.request("get_next_notification", request)?;
        let events = reply.take_children(1);
        Ok(events.into_iter().map(Notification::decode).collect())
    }

    /// The tables and partitions that a transaction has written files to. Only Hive 4 keeps them,
    /// beside its log.
    pub fn write_events(&mut self, txn: u64) -> Result<Vec<(TableName, Option<String>)>> {
        let reply = self.call("get_all_write_event_info", fields!(1 => fields!(1 => txn)))?;
        let mut writes = Vec::new();
        for write in reply.children(0) {
            let db = write.text(2).unwrap_or_default();
            let table = write.text(3).unwrap_or_default();
            let partition = write.text(5).filter(|name| !name.is_empty());
            writes.push((TableName::new(db, table), partition.map(str::to_owned)));
        }
        Ok(writes)
    }
}
