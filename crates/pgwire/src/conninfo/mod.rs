//! Where and how to connect, resolved as libpq does: the string, then its service, then `PG*`
//! variables, then defaults.

mod files;
mod given;
mod syntax;

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use txferry_core::Result;

use self::given::Given;
use self::syntax::malformed;

const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// Everything that it takes to connect. It shows as `user@host:port/database`, never with a
/// password.
#[derive(Clone)]
pub struct ConnInfo {
    pub(crate) hosts: Vec<Host>,
    pub(crate) user: String,
    pub(crate) dbname: String,
    pub(crate) options: Option<String>,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) tcp: Tcp,
    pub(crate) ssl: Ssl,
    pub(crate) channel_binding: BindingMode,
    pub(crate) session_attrs: SessionAttrs,
    require_auth: Option<String>,
    password: Option<String>,
    passfile: Option<PathBuf>,
}

/// One of the servers that a connection string lists.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    /// A host name, an address, or the folder of a Unix socket.
    pub name: String,
    /// The `hostaddr`, which spares the look-up of the name.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// The `keepalives*` parameters and `tcp_user_timeout`.
#[derive(Clone)]
pub(crate) struct Tcp {
    pub keepalives: bool,
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
    pub user_timeout: Duration,
}

/// The `ssl*` parameters.
#[derive(Clone)]
pub(crate) struct Ssl {
    pub mode: SslMode,
    /// The word `system` stands for the system's own roots.
    pub root_cert: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub sni: bool,
    /// Start TLS at once, without asking the server whether it offers it.
    pub direct: bool,
    pub allows_1_2: bool,
    pub allows_1_3: bool,
}

/// The `sslmode`, from the weakest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The `channel_binding`: whether SCRAM is bound to the server's certificate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BindingMode {
    Disable,
    Prefer,
    Require,
}

/// The `target_session_attrs`: which kind of server will do.
#[derive(Clone, Copy)]
pub(crate) enum SessionAttrs {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl ConnInfo {
    /// Takes a URL, `key=value` pairs or a database's name.
    pub fn parse(text: &str) -> Result<ConnInfo> {
        Self::parse_with(text, &|name| std::env::var(name).ok())
    }

    fn parse_with(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<ConnInfo> {
        let given = Given::gather(text, variable)?;
        given.refuse_unsupported()?;
        let user = given
            .text("user")
            .or_else(files::account_name)
            .or_else(|| variable("USER"));
        let user = user.ok_or_else(|| malformed("it names no user"))?;
        let binding_modes = [
            ("prefer", BindingMode::Prefer),
            ("disable", BindingMode::Disable),
            ("require", BindingMode::Require),
        ];
        let session_attrs = [
            ("any", SessionAttrs::Any),
            ("read-write", SessionAttrs::ReadWrite),
            ("read-only", SessionAttrs::ReadOnly),
            ("primary", SessionAttrs::Primary),
            ("standby", SessionAttrs::Standby),
            ("prefer-standby", SessionAttrs::PreferStandby),
        ];
        // Zero, or a negative number, means no timeout.
        let timeout_seconds = given.number::<i64>("connect_timeout")?.unwrap_or(5);
        let timeout = u64::try_from(timeout_seconds).unwrap_or(0);
        let application_name = given
            .text("application_name")
            .or_else(|| given.text("fallback_application_name"));
        Ok(ConnInfo {
            hosts: given.hosts()?,
            dbname: given.text("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: given.text("options"),
            application_name: application_name.unwrap_or_else(|| "txferry".to_owned()),
            connect_timeout: (timeout > 0).then(|| Duration::from_secs(timeout)),
            tcp: given.tcp()?,
            ssl: given.ssl()?,
            channel_binding: given.choice("channel_binding", &binding_modes)?,
            session_attrs: given.choice("target_session_attrs", &session_attrs)?,
            require_auth: given.text("require_auth"),
            password: given.text("password"),
            passfile: given
                .text("passfile")
                .map(PathBuf::from)
                .or_else(|| Some(given.home.as_ref()?.join(".pgpass"))),
        })
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn database(&self) -> &str {
        &self.dbname
    }

    /// The same server and login, with another database.
    #[must_use]
    pub fn with_database(&self, name: &str) -> ConnInfo {
        ConnInfo {
            dbname: name.to_owned(),
            ..self.clone()
        }
    }

    /// The password that was given, or else the pgpass file's. That file is read for each
    /// connection, so a changed password needs no restart.
    pub(crate) fn password_for(&self, host: &Host) -> Option<Vec<u8>> {
        if let Some(password) = &self.password {
            return Some(password.clone().into_bytes());
        }
        // In a pgpass file, `localhost` also stands for the usual socket.
        let alias = if SOCKET_FOLDERS.contains(&host.name.as_str()) {
            "localhost"
        } else {
            &host.name
        };
        let wanted: [&[&str]; 4] = [
            &[&host.name, alias],
            &[&host.port.to_string()],
            &[&self.dbname],
            &[&self.user],
        ];
        files::password(self.passfile.as_ref()?, wanted)
    }

    /// Whether `require_auth` allows a method. It lists those that are allowed, or else those that
    /// are not, each behind a `!`.
    pub(crate) fn allows_auth(&self, method: &str) -> bool {
        let Some(list) = &self.require_auth else {
            return true;
        };
        let is_listed = list
            .split(',')
            .any(|entry| entry.trim_start_matches('!') == method);
        if list.starts_with('!') {
            !is_listed
        } else {
            is_listed
        }
    }
}

impl Host {
    /// The path of the Unix socket, if that is how this host is reached.
    pub fn socket_path(&self) -> Option<String> {
        (self.address.is_none() && self.name.starts_with('/'))
            .then(|| format!("{}/.s.PGSQL.{}", self.name, self.port))
    }
}

impl Default for Tcp {
    /// A dead peer is noticed in about a minute. The user timeout also runs while a busy server
    /// reads nothing.
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Tcp {
            keepalives: true,
            idle: seconds(15),
            interval: seconds(5),
            count: 9,
            user_timeout: seconds(120),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Host { name, port, .. } = self;
        if name.contains(':') {
            write!(f, "[{name}]:{port}")
        } else {
            write!(f, "{name}:{port}")
        }
    }
}

impl fmt::Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}@{}/{}", self.user, hosts.join(","), self.dbname)
    }
}

impl fmt::Debug for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests;
