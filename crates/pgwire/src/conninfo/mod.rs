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
use crate::Conn;

const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// Shows as `user@host:port/database`, never with a password.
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
    pub(crate) channel_binding: Wish,
    pub(crate) session_attrs: SessionAttrs,
    require_auth: Option<String>,
    password: Option<String>,
    passfile: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    /// A host name, an address, or the folder of a Unix socket.
    pub name: String,
    pub address: Option<IpAddr>,
    pub port: u16,
}

#[derive(Clone)]
pub(crate) struct Tcp {
    pub keepalives: bool,
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
    pub user_timeout: Duration,
}

#[derive(Clone)]
pub(crate) struct Ssl {
    pub mode: SslMode,
    /// The word `system` stands for the system's own roots.
    pub root_cert: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub sni: bool,
    pub direct: bool,
    pub allows_1_2: bool,
    pub allows_1_3: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wish {
    Disable,
    Prefer,
    Require,
}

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
        let wishes = [
            ("prefer", Wish::Prefer),
            ("disable", Wish::Disable),
            ("require", Wish::Require),
        ];
        let session_attrs = [
            ("any", SessionAttrs::Any),
            ("read-write", SessionAttrs::ReadWrite),
            ("read-only", SessionAttrs::ReadOnly),
            ("primary", SessionAttrs::Primary),
            ("standby", SessionAttrs::Standby),
            ("prefer-standby", SessionAttrs::PreferStandby),
        ];
        let timeout =
            u64::try_from(given.number::<i64>("connect_timeout")?.unwrap_or(5)).unwrap_or(0);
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
            channel_binding: given.choice("channel_binding", &wishes)?,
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

    /// The pgpass file is read for each connection, so a changed password needs no restart.
    pub(crate) fn password_for(&self, host: &Host) -> Option<Vec<u8>> {
        self.password.clone().map(String::into_bytes).or_else(|| {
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
        })
    }

    pub(crate) fn allows_auth(&self, method: &str) -> bool {
        self.require_auth.as_ref().is_none_or(|list| {
            let listed = list
                .split(',')
                .any(|entry| entry.trim_start_matches('!') == method);
            listed != list.starts_with('!')
        })
    }
}

impl Host {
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

impl SessionAttrs {
    pub fn accepts(self, conn: &Conn) -> bool {
        let standby = conn.parameter("in_hot_standby") == Some("on");
        let read_only = standby || conn.parameter("default_transaction_read_only") == Some("on");
        match self {
            SessionAttrs::Any | SessionAttrs::PreferStandby => true,
            SessionAttrs::ReadWrite => !read_only,
            SessionAttrs::ReadOnly => read_only,
            SessionAttrs::Primary => !standby,
            SessionAttrs::Standby => standby,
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
