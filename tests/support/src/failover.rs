//! Standbys, disk snapshots and failovers.

use crate::{Cluster, Trial};

impl Cluster {
    /// A stopped copy of the server's disk, slots and all. The server is restarted for it.
    pub fn disk_snapshot(&self) -> Cluster {
        // A slot's position reaches the disk at a checkpoint.
        self.admin().sql("checkpoint");
        Cluster::own((**self).disk_snapshot().unwrap())
    }

    /// A running standby on the slot `standby`. From version 17 it keeps copies of failover slots.
    pub fn standby(&self) -> Cluster {
        let mut settings = vec![("hot_standby_feedback", "on")];
        if self.version() >= 17 {
            settings.push(("sync_replication_slots", "on"));
        }
        Cluster::own((**self).standby("standby", &settings).unwrap())
    }

    /// Sets a setting, and waits until a new session has it.
    pub fn set(&self, name: &str, value: &str) {
        let admin = self.admin();
        admin.sql(&format!(
            "alter system set {name} = '{value}'; select pg_reload_conf()"
        ));
        admin.wait_until(
            name,
            &format!("select current_setting('{name}') = '{value}'"),
        );
    }

    /// Makes a standby a primary that waits for no standby of its own.
    pub fn promote(&self) {
        self.admin()
            .sql("alter system reset all; select pg_reload_conf(); select pg_promote()");
    }

    /// Waits until this standby has a lasting copy of txferry's slot.
    pub fn wait_for_slot_of(&self, primary: &Cluster) {
        let is_synced =
            "select count(*) = 1 from pg_replication_slots where synced and not temporary";
        crate::wait_for("the standby has txferry's slot", || {
            // The copy lasts once the slot has passed a record of the running transactions.
            primary.admin().sql("select pg_log_standby_snapshot()");
            self.admin().holds(is_synced)
        });
    }

    /// A URL of the database `trial` on whichever of the two servers takes writes.
    pub fn url_with(&self, standby: &Cluster) -> String {
        format!(
            "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/trial?target_session_attrs=read-write",
            self.port(),
            standby.port()
        )
    }
}

impl Trial {
    /// Makes this server the source, under its own address. Returns the one before.
    pub fn replace_source(&mut self, server: Cluster) -> Cluster {
        self.source = server.database("trial");
        self.ferry.from.clone_from(&self.source.url);
        std::mem::replace(&mut self.source_cluster, server)
    }
}
