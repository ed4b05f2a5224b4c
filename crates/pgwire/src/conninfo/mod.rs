//! Where and how to connect, resolved as libpq does: the string, then its service, then `PG*` variables, then defaults.

mod files;
mod syntax;

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use txferry_core::{Error, Result};

use self::syntax::{KEYWORDS, Pairs, malformed};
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
        let user = given.text("user").or_else(files::account_name).or_else(|| variable("USER"));
        let user = user.ok_or_else(|| malformed("it names no user"))?;
        let wishes = [("prefer", Wish::Prefer), ("disable", Wish::Disable), ("require", Wish::Require)];
        let session_attrs = [
            ("any", SessionAttrs::Any),
            ("read-write", SessionAttrs::ReadWrite),
            ("read-only", SessionAttrs::ReadOnly),
            ("primary", SessionAttrs::Primary),
            ("standby", SessionAttrs::Standby),
            ("prefer-standby", SessionAttrs::PreferStandby),
        ];
        let timeout = u64::try_from(given.number::<i64>("connect_timeout")?.unwrap_or(5)).unwrap_or(0);
        let application_name = given.text("application_name").or_else(|| given.text("fallback_application_name"));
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
            passfile: given.text("passfile").map(PathBuf::from).or_else(|| Some(given.home.as_ref()?.join(".pgpass"))),
        })
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    /// The pgpass file is read for each connection, so a changed password needs no restart.
    pub(crate) fn password_for(&self, host: &Host) -> Option<Vec<u8>> {
        self.password.clone().map(String::into_bytes).or_else(|| {
            let alias = if SOCKET_FOLDERS.contains(&host.name.as_str()) { "localhost" } else { &host.name };
            let wanted: [&[&str]; 4] =
                [&[&host.name, alias], &[&host.port.to_string()], &[&self.dbname], &[&self.user]];
            files::password(self.passfile.as_ref()?, wanted)
        })
    }

    pub(crate) fn allows_auth(&self, method: &str) -> bool {
        self.require_auth.as_ref().is_none_or(|list| {
            let listed = list.split(',').any(|entry| entry.trim_start_matches('!') == method);
            listed != list.starts_with('!')
        })
    }
}

/// The parameters that were given anywhere, still as text.
struct Given {
    pairs: Pairs,
    home: Option<PathBuf>,
}

impl Given {
    fn gather(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Given> {
        let home = variable("HOME").map(PathBuf::from);
        let mut stated = syntax::parse(text)?;
        let mut pairs = Pairs::new();
        for (key, name) in KEYWORDS.iter().filter(|(key, name)| !name.is_empty() && !stated.contains_key(key)) {
            if let Some(value) = variable(name) {
                syntax::set(&mut pairs, key, value).map_err(|error| error.context(name))?;
            }
        }
        if let Some(service) = stated.get("service").or(pairs.get("service")).filter(|name| !name.is_empty()) {
            let own = variable("PGSERVICEFILE").map(PathBuf::from);
            let shared = variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".to_owned());
            let mut paths = Vec::from_iter(own.or_else(|| Some(home.as_ref()?.join(".pg_service.conf"))));
            paths.push(Path::new(&shared).join("pg_service.conf"));
            pairs.append(&mut files::service(service, &paths)?);
        }
        pairs.append(&mut stated);
        Ok(Given { pairs, home })
    }

    fn text(&self, key: &str) -> Option<String> {
        self.pairs.get(key).filter(|value| !value.is_empty()).cloned()
    }

    fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        self.text(key)
            .map(|text| text.trim().parse().map_err(|_| malformed(format!("{key} is not a number"))))
            .transpose()
    }

    /// The first choice is the default.
    fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text(key);
        let chosen = choices.iter().find(|(word, _)| given.as_ref().is_none_or(|given| given == word));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
            Error::usage(format!("invalid connection string: {key} must be one of {}", words.join(", ")))
        })
    }

    /// A demand for safety that cannot be met is never ignored.
    fn refuse_unsupported(&self) -> Result<()> {
        let required =
            ["gssencmode", "sslcertmode"].into_iter().filter(|key| self.text(key).as_deref() == Some("require"));
        let given = ["requirepeer", "sslcrldir"].into_iter().filter(|key| self.text(key).is_some());
        required.chain(given).next().map_or(Ok(()), |key| {
            Err(Error::usage(format!("txferry does not support this use of the connection parameter {key}"))
                .with_help("leave it out; sslmode=verify-full with sslrootcert and sslcrl checks the server"))
        })
    }

    fn hosts(&self) -> Result<Vec<Host>> {
        let list = |key| self.pairs.get(key).map_or(Vec::new(), |text| text.split(',').map(str::trim).collect());
        let (names, addresses, ports): (Vec<&str>, _, _) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err(malformed("the numbers of hosts and ports differ"));
        }
        let host = |index: usize| {
            let port = match ports.get(index).or(ports.first()).filter(|port| !port.is_empty()) {
                Some(port) => port.parse().ok().filter(|port| *port > 0),
                None => Some(5432),
            };
            let port = port.ok_or_else(|| malformed("the port is not a number from 1 to 65535"))?;
            let address = addresses.get(index).filter(|address| !address.is_empty());
            let name = names.get(index).filter(|name| !name.is_empty()).or(address).copied();
            let address = address.map(|address| address.parse()).transpose();
            let address = address.map_err(|_| malformed("hostaddr is not an IP address"))?;
            Ok(Host { name: name.unwrap_or_else(|| default_socket_folder(port)).to_owned(), address, port })
        };
        (0..count).map(host).collect()
    }

    fn tcp(&self) -> Result<Tcp> {
        let usual = Tcp::default();
        let positive = |key| self.number::<u32>(key).map(|number| number.filter(|number| *number > 0));
        let seconds = |key, usual| positive(key).map(|given| given.map_or(usual, |s| Duration::from_secs(s.into())));
        Ok(Tcp {
            keepalives: self.number::<u32>("keepalives")? != Some(0),
            idle: seconds("keepalives_idle", usual.idle)?,
            interval: seconds("keepalives_interval", usual.interval)?,
            count: positive("keepalives_count")?.unwrap_or(usual.count),
            user_timeout: self.number("tcp_user_timeout")?.map_or(usual.user_timeout, Duration::from_millis),
        })
    }

    fn ssl(&self) -> Result<Ssl> {
        let modes = [
            ("prefer", SslMode::Prefer),
            ("disable", SslMode::Disable),
            ("allow", SslMode::Allow),
            ("require", SslMode::Require),
            ("verify-ca", SslMode::VerifyCa),
            ("verify-full", SslMode::VerifyFull),
        ];
        let direct = self.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        let system_roots = self.text("sslrootcert").as_deref() == Some("system");
        // Anyone can get a certificate from a public authority, so with those only the name proves anything.
        let mode = self.choice("sslmode", if system_roots { &modes[5..] } else { &modes })?;
        if direct && mode < SslMode::Require {
            return Err(malformed("sslnegotiation=direct needs sslmode=require or stronger"));
        }
        let file = |key, usual: &str| {
            let usual = || Some(self.home.as_ref()?.join(".postgresql").join(usual)).filter(|path| path.exists());
            self.text(key).map(PathBuf::from).or_else(usual)
        };
        let minimum = [("TLSv1.2", true), ("TLSv1.3", false), ("TLSv1.1", true), ("TLSv1", true)];
        Ok(Ssl {
            mode,
            root_cert: file("sslrootcert", "root.crt"),
            crl: file("sslcrl", "root.crl"),
            cert: file("sslcert", "postgresql.crt").filter(|_| self.text("sslcertmode").as_deref() != Some("disable")),
            key: file("sslkey", "postgresql.key"),
            sni: self.number::<u32>("sslsni")? != Some(0),
            direct,
            allows_1_2: self.choice("ssl_min_protocol_version", &minimum)?,
            allows_1_3: self.choice("ssl_max_protocol_version", &[("TLSv1.3", true), ("TLSv1.2", false)])?,
        })
    }
}

/// libpq has one folder built in, which differs between distributions.
fn default_socket_folder(port: u16) -> &'static str {
    let [usual, fallback] = SOCKET_FOLDERS;
    let serves = |folder| Path::new(&format!("{folder}/.s.PGSQL.{port}")).exists();
    if !serves(usual) && serves(fallback) { fallback } else { usual }
}

impl Host {
    pub fn socket_path(&self) -> Option<String> {
        (self.address.is_none() && self.name.starts_with('/')).then(|| format!("{}/.s.PGSQL.{}", self.name, self.port))
    }
}

impl Default for Tcp {
    /// A dead peer is noticed in about a minute. The user timeout also runs while a busy server reads nothing.
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Tcp { keepalives: true, idle: seconds(15), interval: seconds(5), count: 9, user_timeout: seconds(120) }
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
        if name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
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
