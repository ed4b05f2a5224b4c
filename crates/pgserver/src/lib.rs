//! Throwaway PostgreSQL servers on loopback, for the demo and the tests.
//!
//! No server outlives the process that started it, because its folder is a [`Scratch`].

mod programs;
mod scratch;

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use programs::programs;
pub use scratch::Scratch;
use txferry_core::{Error, Result};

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

/// Who runs the server when this process is root, as which PostgreSQL refuses to run.
#[derive(Clone, Copy, Debug)]
struct Account {
    user: u32,
    group: u32,
}

impl Server {
    /// Starts a server from [`programs`]. Values are written without quotes, and override the
    /// defaults.
    pub fn start(settings: &[(&str, &str)]) -> Result<Self> {
        Self::start_from(&programs()?, settings)
    }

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

    fn boot(self, settings: &[(&str, &str)]) -> Result<Self> {
        let mut server = self;
        let initdb = |locale| {
            let mut command = server.command("initdb");
            match server.password {
                Some(_) => command
                    .args(["-A", "password", "--pwfile"])
                    .arg(server.folder.path().join("password")),
                None => command.args(["-A", "trust"]),
            };
            run(command.args(["-U", "postgres", "-E", "UTF8", "-N", "--locale", locale]))
        };
        initdb("C.UTF-8").or_else(|_| initdb("C"))?;
        server.configure(&DEFAULTS)?;
        server.configure(settings)?;
        // Another process can take the port between our look and the server's bind.
        let mut tries = 0;
        loop {
            server.port = free_port()?;
            server.configure(&[("port", &server.port.to_string())])?;
            match server.launch() {
                Err(_) if tries < 3 && server.log().contains("already in use") => tries += 1,
                outcome => return outcome.map(|()| server),
            }
        }
    }

    fn prepare(bin: &Path) -> Result<Self> {
        let account = rustix::process::geteuid()
            .is_root()
            .then(Account::unprivileged)
            .transpose()?;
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
        fs::read_to_string(self.data().join("PG_VERSION"))
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(0)
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap_or_default())
            .into_owned()
    }

    /// Adds settings, which take effect at the next reload or restart.
    pub fn configure(&self, settings: &[(&str, &str)]) -> Result<()> {
        let line = |(name, value): &(&str, &str)| {
            format!(
                "{name} = '{}'\n",
                value.replace('\\', "\\\\").replace('\'', "''")
            )
        };
        let file = fs::OpenOptions::new()
            .append(true)
            .open(self.data().join("postgresql.conf"));
        file.and_then(|mut file| {
            file.write_all(settings.iter().map(line).collect::<String>().as_bytes())
        })
        .map_err(|error| Error::failed(format!("cannot write postgresql.conf: {error}")))
    }

    /// Writes a file that only the server can read into the data directory, such as `pg_hba.conf`
    /// or `server.key`.
    pub fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        self.write_private(&self.data().join(name), content)
    }

    fn write_private(&self, path: &Path, content: &[u8]) -> Result<()> {
        fs::write(path, content)
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o600)))
            .and_then(|()| {
                std::os::unix::fs::chown(path, self.account.map(|account| account.user), None)
            })
            .map_err(|error| Error::failed(format!("cannot write {}: {error}", path.display())))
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

    fn launch(&self) -> Result<()> {
        let mut command = self.command("pg_ctl");
        run(command
            .arg("-l")
            .arg(self.folder.path().join("log"))
            .args(["-w", "-t", "120", "start"]))
        .map(drop)
        .map_err(|error| {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            error.with_note(format!(
                "the server's log ends: {}",
                lines[lines.len().saturating_sub(4)..].join("; ")
            ))
        })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = command_as(self.account, &self.bin.join(program));
        command.arg("-D").arg(self.data());
        command
    }
}

impl Account {
    fn unprivileged() -> Result<Self> {
        let id = |flag, name| {
            run(Command::new("id").args([flag, name]))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let named = |name| {
            Some(Self {
                user: id("-u", name)?,
                group: id("-g", name)?,
            })
        };
        named("postgres")
            .or_else(|| named("nobody"))
            .ok_or_else(|| {
                Error::failed(
                    "PostgreSQL does not run as root, and there is no user postgres or nobody",
                )
                .with_help("run this as an ordinary user")
            })
    }
}

/// A command that Ctrl-C does not reach, and that no `PG*` variable steers.
fn command_as(account: Option<Account>, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").process_group(0);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG"))
    {
        command.env_remove(name);
    }
    if let Some(Account { user, group }) = account {
        command.uid(user).gid(group);
    }
    command
}

/// Gives what the command printed.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| {
        Error::failed(format!("cannot run {program}: {error}")).with_help(
            "under root the server runs as the user postgres or nobody, who must be able to read its programs",
        )
    })?;
    if !output.status.success() {
        return Err(Error::failed(format!(
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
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
        let (folder, port) = (server.folder.path().to_owned(), server.port());
        drop(server);
        assert!(!folder.exists());
        assert!(std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err());
    }
}
