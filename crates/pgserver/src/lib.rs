//! Throwaway PostgreSQL servers on loopback, for the demo and the tests.
//!
//! No server outlives the process that started it, because its folder is a [`Scratch`].

mod command;
mod programs;
mod scratch;
mod twin;

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use programs::programs;
pub use scratch::Scratch;
use txferry_core::{Error, Result};

use self::command::{Account, command_as, run};

/// Small, quick, and able to be either end of a replication.
const DEFAULTS: [(&str, &str); 10] = [
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("wal_level", "logical"),
    ("max_prepared_transactions", "50"),
    ("max_replication_slots", "40"),
    ("max_wal_senders", "40"),
    ("max_connections", "200"),
    ("shared_buffers", "64MB"),
    ("fsync", "off"),
    ("wal_init_zero", "off"),
];

/// A running server whose superuser is `postgres`. Unless it has a password, it trusts all of this
/// machine.
#[derive(Debug)]
pub struct Server {
    bin: PathBuf,
    folder: Scratch,
    port: u16,
    password: Option<String>,
    account: Option<Account>,
}

impl Server {
    /// Starts a server from [`programs`]. Values are written without quotes, and override the
    /// defaults.
    pub fn start(settings: &[(&str, &str)]) -> Result<Self> {
        Self::start_from(&programs()?, settings)
    }

    /// As [`Server::start`], with the programs in the folder `bin`.
    pub fn start_from(bin: &Path, settings: &[(&str, &str)]) -> Result<Self> {
        Self::prepare(bin)?.boot(settings)
    }

    /// As [`Server::start`], but closed to the machine's other users: only [`Server::url`] has the
    /// password.
    pub fn start_with_password(settings: &[(&str, &str)]) -> Result<Self> {
        let mut server = Self::prepare(&programs()?)?;
        let random = RandomState::new();
        let password = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
        server.write_private(&server.folder.path().join("password"), password.as_bytes())?;
        server.password = Some(password);
        server.boot(settings)
    }

    /// Makes the data directory, and starts the server on a free port.
    fn boot(mut self, settings: &[(&str, &str)]) -> Result<Self> {
        const MAX_RETRIES: u32 = 3;
        if self.initdb("C.UTF-8").is_err() {
            self.initdb("C")?;
        }
        self.configure(&DEFAULTS)?;
        self.configure(settings)?;
        let mut retries = 0;
        loop {
            self.port = free_port()?;
            self.configure(&[("port", &self.port.to_string())])?;
            let Err(error) = self.launch() else {
                return Ok(self);
            };
            // Another process can take the port between our look and the server's bind. Only the
            // server's log says so.
            if retries == MAX_RETRIES || !self.log().contains("already in use") {
                return Err(error);
            }
            retries += 1;
        }
    }

    fn initdb(&self, locale: &str) -> Result<()> {
        let mut command = self.command("initdb");
        if self.password.is_some() {
            command.args(["-A", "password", "--pwfile"]);
            command.arg(self.folder.path().join("password"));
        } else {
            command.args(["-A", "trust"]);
        }
        command.args(["-U", "postgres", "-E", "UTF8", "-N", "--locale", locale]);
        run(&mut command)?;
        Ok(())
    }

    /// A server that so far has only its folder, whose keeper will stop it.
    fn prepare(bin: &Path) -> Result<Self> {
        let account = Account::for_server()?;
        let stop = [
            bin.join("pg_ctl").into(),
            "--pgdata=data".into(),
            "--mode=immediate".into(),
            "stop".into(),
        ];
        let folder = Scratch::owned_by(account, &stop)?;
        Ok(Self {
            bin: bin.to_owned(),
            folder,
            port: 0,
            password: None,
            account,
        })
    }

    pub fn url(&self, database: &str) -> String {
        let password = self
            .password
            .as_ref()
            .map_or(String::new(), |password| format!(":{password}"));
        format!(
            "postgres://postgres{password}@127.0.0.1:{}/{database}",
            self.port
        )
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The folder of this server's programs, which also holds `psql` and `pg_dump`.
    pub fn bin(&self) -> &Path {
        &self.bin
    }

    /// The data directory.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        let text = fs::read_to_string(self.data().join("PG_VERSION")).unwrap_or_default();
        text.trim().parse().unwrap_or(0)
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.folder.path().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Adds settings, which take effect at the next reload or restart.
    pub fn configure(&self, settings: &[(&str, &str)]) -> Result<()> {
        let mut lines = String::new();
        for (name, value) in settings {
            let value = value.replace('\\', "\\\\").replace('\'', "''");
            lines += &format!("{name} = '{value}'\n");
        }
        let failed = |error| Error::failed(format!("cannot write postgresql.conf: {error}"));
        let mut file = fs::OpenOptions::new()
            .append(true)
            .open(self.data().join("postgresql.conf"))
            .map_err(failed)?;
        file.write_all(lines.as_bytes()).map_err(failed)
    }

    /// Writes a file that only the server can read into the data directory, such as `pg_hba.conf`
    /// or `server.key`.
    pub fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        self.write_private(&self.data().join(name), content)
    }

    fn write_private(&self, path: &Path, content: &[u8]) -> Result<()> {
        let failed = |error| Error::failed(format!("cannot write {}: {error}", path.display()));
        fs::write(path, content).map_err(failed)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(failed)?;
        let owner = self.account.map(|account| account.user);
        std::os::unix::fs::chown(path, owner, None).map_err(failed)
    }

    /// Stops the server without a checkpoint, so that it must recover. Does nothing if it is down.
    pub fn crash(&self) -> Result<()> {
        if self.data().join("postmaster.pid").exists() {
            run(self
                .command("pg_ctl")
                .args(["-m", "immediate", "-w", "stop"]))?;
        }
        Ok(())
    }

    /// Starts the server again on the same port, crashing it first if it is up.
    pub fn restart(&self) -> Result<()> {
        self.crash()?;
        self.launch()
    }

    /// Starts the server, and waits until it takes connections.
    fn launch(&self) -> Result<()> {
        let mut command = self.command("pg_ctl");
        command.arg("-l").arg(self.folder.path().join("log"));
        command.args(["-w", "-t", "120", "start"]);
        let Err(error) = run(&mut command) else {
            return Ok(());
        };
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let last_lines = lines[lines.len().saturating_sub(10)..].join("; ");
        Err(error.with_note(format!("the server's log ends: {last_lines}")))
    }

    /// One of the server's programs, aimed at the data directory.
    fn command(&self, program: &str) -> Command {
        let mut command = command_as(self.account, &self.bin.join(program));
        command.arg("-D").arg(self.data());
        command
    }
}

/// A loopback port below those that the system gives to outgoing connections, so that it stays free
/// across a restart.
pub fn free_port() -> Result<u16> {
    let random = RandomState::new();
    (0..100)
        .map(|attempt| 15_000 + (random.hash_one(attempt) % 17_000) as u16)
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .ok_or_else(|| Error::failed("cannot find a free port on 127.0.0.1"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sql(server: &Server, text: &str) -> Result<String> {
        run(Command::new(server.bin().join("psql")).args([
            "-XqAt",
            "-c",
            text,
            &server.url("postgres"),
        ]))
    }

    #[test]
    fn a_server_survives_a_crash_and_leaves_nothing_behind() {
        let server = Server::start(&[("cluster_name", "it's mine")]).unwrap();
        sql(
            &server,
            "create table kept as select current_setting('cluster_name')",
        )
        .unwrap();
        server.crash().unwrap();
        assert!(sql(&server, "select").is_err());
        server.restart().unwrap();
        assert_eq!(sql(&server, "table kept").unwrap(), "it's mine\n");
        let folder = server.folder.path().to_owned();
        let port = server.port();
        drop(server);
        assert!(!folder.exists());
        assert!(std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err());
    }
}
