//! Physical copies of a server.

use std::path::Path;

use txferry_core::Result;

use crate::command::{command_as, run};
use crate::{Server, free_port};

impl Server {
    /// A copy of the data directory as a crash leaves it, slots and all. This server is restarted
    /// for it. The copy has a port of its own, and [`Server::restart`] starts it.
    pub fn disk_snapshot(&self) -> Result<Server> {
        let twin = Self::prepare(&self.bin)?;
        self.crash()?;
        let mut copy = command_as(self.account, Path::new("cp"));
        run(copy.arg("-Rp").arg(self.data()).arg(twin.data()))?;
        self.launch()?;
        twin.on_own_port(&[])
    }

    /// A running standby, whose slot and `application_name` are both `name`.
    pub fn standby(&self, name: &str, settings: &[(&str, &str)]) -> Result<Server> {
        let twin = Self::prepare(&self.bin)?;
        let primary = format!(
            "host=127.0.0.1 port={} user=postgres dbname=postgres application_name={name}",
            self.port
        );
        let mut backup = twin.command("pg_basebackup");
        backup.args(["-d", &primary, "-R", "-N", "-c", "fast", "-C", "-S", name]);
        run(&mut backup)?;
        let twin = twin.on_own_port(settings)?;
        twin.launch()?;
        Ok(twin)
    }

    fn on_own_port(mut self, settings: &[(&str, &str)]) -> Result<Server> {
        self.port = free_port()?;
        self.configure(&[("port", &self.port.to_string())])?;
        self.configure(settings)?;
        Ok(self)
    }
}
