//! A real PgBouncer in front of a server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::process::isolated;
use crate::{Background, Cluster, Database, free_port, wait_for};

/// It passes every database's name on to one server, and ends when it is dropped.
#[derive(Debug)]
pub struct Pooler {
    _process: Background,
    folder: TempDir,
    port: u16,
    console: Database,
}

impl Pooler {
    /// `mode` is a `pool_mode`.
    pub fn start(server: &Cluster, mode: &str) -> Self {
        let folder = TempDir::with_prefix("txferry-pooler-").unwrap();
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        let (path, port) = (folder.path().display(), free_port().unwrap());
        let settings = format!(
            "%include {path}/databases.ini
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {path}/users
admin_users = postgres
pool_mode = {mode}
"
        );
        for (file, text) in [
            ("pgbouncer.ini", &*settings),
            ("databases.ini", &Self::databases_of(server)),
            ("users", "\"postgres\" \"\"\n"),
        ] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        let debian = Path::new("/usr/sbin/pgbouncer");
        let mut command = isolated(if debian.exists() {
            debian
        } else {
            Path::new("pgbouncer")
        });
        if rustix::process::geteuid().is_root() {
            command.args(["-u", "nobody"]);
        }
        let mut process = Background::start(command.arg(folder.path().join("pgbouncer.ini")));
        let console = Self::behind(port, &server.database("pgbouncer"));
        wait_for("the pooler starts", || {
            assert!(process.is_running(), "{}", process.text());
            console.try_sql_plainly("show version").is_ok()
        });
        Self {
            _process: process,
            folder,
            port,
            console,
        }
    }

    /// What [`Pooler::databases_file`] must hold for the pooler to lead to this server.
    pub fn databases_of(server: &Cluster) -> String {
        format!("[databases]\n* = host=127.0.0.1 port={}\n", server.port())
    }

    pub fn databases_file(&self) -> PathBuf {
        self.folder.path().join("databases.ini")
    }

    pub fn console(&self) -> &Database {
        &self.console
    }

    /// A database as the application reaches it.
    pub fn front_of(&self, database: &Database) -> Database {
        Self::behind(self.port, database)
    }

    fn behind(port: u16, database: &Database) -> Database {
        Database {
            url: format!("postgres://postgres@127.0.0.1:{port}/{}", database.name),
            ..database.clone()
        }
    }
}
