//! Gathers connection parameters from every place that libpq looks in, and checks their values.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use txferry_core::{Error, Result};

use super::syntax::{self, KEYWORDS, Pairs, malformed};
use super::{Host, SOCKET_FOLDERS, Ssl, SslMode, Tcp, files};

/// The parameters that were given anywhere, still as text.
pub(super) struct Given {
    pairs: Pairs,
    pub(super) home: Option<PathBuf>,
}

impl Given {
    /// Reads the variables, then the service, then the string. Each overrides those before it.
    pub(super) fn gather(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Given> {
        let home = variable("HOME").map(PathBuf::from);
        let mut stated = syntax::parse(text)?;
        let mut pairs = Pairs::new();
        for (key, name) in KEYWORDS {
            if !name.is_empty()
                && !stated.contains_key(key)
                && let Some(value) = variable(name)
            {
                syntax::set(&mut pairs, key, value).map_err(|error| error.context(name))?;
            }
        }
        if let Some(service) = stated.get("service").or(pairs.get("service"))
            && !service.is_empty()
        {
            let paths = service_files(home.as_deref(), variable);
            pairs.append(&mut files::service(service, &paths)?);
        }
        pairs.append(&mut stated);
        Ok(Given { pairs, home })
    }

    /// A parameter's value. An empty one counts as not given.
    pub(super) fn text(&self, key: &str) -> Option<String> {
        self.pairs
            .get(key)
            .filter(|value| !value.is_empty())
            .cloned()
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        let Some(text) = self.text(key) else {
            return Ok(None);
        };
        match text.trim().parse() {
            Ok(number) => Ok(Some(number)),
            Err(_) => Err(malformed(format!("{key} is not a number"))),
        }
    }

    /// A number, where 0 counts as not given.
    fn positive(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.number(key)?.filter(|number| *number > 0))
    }

    fn seconds(&self, key: &str) -> Result<Option<Duration>> {
        let seconds = self.positive(key)?;
        Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// A list with commas between its items.
    fn list(&self, key: &str) -> Vec<&str> {
        match self.pairs.get(key) {
            Some(text) => text.split(',').map(str::trim).collect(),
            None => Vec::new(),
        }
    }

    /// The file that a parameter names, or else the usual one in `~/.postgresql`, if that exists.
    fn file(&self, key: &str, usual_name: &str) -> Option<PathBuf> {
        if let Some(path) = self.text(key) {
            return Some(PathBuf::from(path));
        }
        let path = self.home.as_ref()?.join(".postgresql").join(usual_name);
        path.exists().then_some(path)
    }

    /// The value of the word that was given. The first choice is the default.
    pub(super) fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text(key);
        let chosen = choices
            .iter()
            .find(|(word, _)| given.as_ref().is_none_or(|given| given == word));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
            Error::usage(format!(
                "invalid connection string: {key} must be one of {}",
                words.join(", ")
            ))
        })
    }

    /// A demand for safety that cannot be met is never ignored.
    pub(super) fn refuse_unsupported(&self) -> Result<()> {
        let required = ["gssencmode", "sslcertmode"]
            .into_iter()
            .filter(|key| self.text(key).as_deref() == Some("require"));
        let given = ["requirepeer", "sslcrldir"]
            .into_iter()
            .filter(|key| self.text(key).is_some());
        let Some(key) = required.chain(given).next() else {
            return Ok(());
        };
        let message =
            format!("txferry does not support this use of the connection parameter {key}");
        Err(Error::usage(message).with_help(
            "leave it out; sslmode=verify-full with sslrootcert and sslcrl checks the server",
        ))
    }

    /// The lists `host`, `hostaddr` and `port`, item by item. A single port serves every host.
    pub(super) fn hosts(&self) -> Result<Vec<Host>> {
        let names = self.list("host");
        let addresses = self.list("hostaddr");
        let ports = self.list("port");
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err(malformed("the numbers of hosts and ports differ"));
        }
        let mut hosts = Vec::new();
        for index in 0..count {
            let name = names.get(index).unwrap_or(&"");
            let address = addresses.get(index).unwrap_or(&"");
            let port = ports.get(index).or(ports.first()).unwrap_or(&"");
            hosts.push(host(name, address, port)?);
        }
        Ok(hosts)
    }

    pub(super) fn tcp(&self) -> Result<Tcp> {
        let usual = Tcp::default();
        Ok(Tcp {
            keepalives: self.number::<u32>("keepalives")? != Some(0),
            idle: self.seconds("keepalives_idle")?.unwrap_or(usual.idle),
            interval: self
                .seconds("keepalives_interval")?
                .unwrap_or(usual.interval),
            count: self.positive("keepalives_count")?.unwrap_or(usual.count),
            user_timeout: self
                .number("tcp_user_timeout")?
                .map_or(usual.user_timeout, Duration::from_millis),
        })
    }

    pub(super) fn ssl(&self) -> Result<Ssl> {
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
        // Anyone can get a certificate from a public authority, so with the system's roots only
        // the name in it proves anything.
        let verify_full_only = [("verify-full", SslMode::VerifyFull)];
        let allowed: &[_] = if system_roots {
            &verify_full_only
        } else {
            &modes
        };
        let mode = self.choice("sslmode", allowed)?;
        if direct && mode < SslMode::Require {
            return Err(malformed(
                "sslnegotiation=direct needs sslmode=require or stronger",
            ));
        }
        let cert = match self.text("sslcertmode").as_deref() {
            Some("disable") => None,
            _ => self.file("sslcert", "postgresql.crt"),
        };
        let minimum = [
            ("TLSv1.2", true),
            ("TLSv1.3", false),
            ("TLSv1.1", true),
            ("TLSv1", true),
        ];
        Ok(Ssl {
            mode,
            root_cert: self.file("sslrootcert", "root.crt"),
            crl: self.file("sslcrl", "root.crl"),
            cert,
            key: self.file("sslkey", "postgresql.key"),
            sni: self.number::<u32>("sslsni")? != Some(0),
            direct,
            allows_1_2: self.choice("ssl_min_protocol_version", &minimum)?,
            allows_1_3: self.choice(
                "ssl_max_protocol_version",
                &[("TLSv1.3", true), ("TLSv1.2", false)],
            )?,
        })
    }
}

/// libpq has one folder built in, which differs between distributions.
fn default_socket_folder(port: u16) -> &'static str {
    let [usual, fallback] = SOCKET_FOLDERS;
    let serves = |folder| Path::new(&format!("{folder}/.s.PGSQL.{port}")).exists();
    if !serves(usual) && serves(fallback) {
        fallback
    } else {
        usual
    }
}

/// One host, from its three parameters. Each of them may be empty.
fn host(name: &str, address: &str, port: &str) -> Result<Host> {
    const DEFAULT_PORT: u16 = 5432;
    let port = match port.parse() {
        _ if port.is_empty() => DEFAULT_PORT,
        Ok(port) if port > 0 => port,
        _ => return Err(malformed("the port is not a number from 1 to 65535")),
    };
    let name = match (name, address) {
        ("", "") => default_socket_folder(port),
        ("", address) => address,
        (name, _) => name,
    };
    let address = match address.parse() {
        _ if address.is_empty() => None,
        Ok(address) => Some(address),
        Err(_) => return Err(malformed("hostaddr is not an IP address")),
    };
    Ok(Host {
        name: name.to_owned(),
        address,
        port,
    })
}

/// Where services are defined: the user's own file, then the system's.
fn service_files(home: Option<&Path>, variable: &dyn Fn(&str) -> Option<String>) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Some(path) = variable("PGSERVICEFILE") {
        paths.push(PathBuf::from(path));
    } else if let Some(home) = home {
        paths.push(home.join(".pg_service.conf"));
    }
    let shared = variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".to_owned());
    paths.push(Path::new(&shared).join("pg_service.conf"));
    paths
}
