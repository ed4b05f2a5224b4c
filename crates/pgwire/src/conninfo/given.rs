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
    pub(super) fn gather(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Given> {
        let home = variable("HOME").map(PathBuf::from);
        let mut stated = syntax::parse(text)?;
        let mut pairs = Pairs::new();
        for (key, name) in KEYWORDS
            .iter()
            .filter(|(key, name)| !name.is_empty() && !stated.contains_key(key))
        {
            if let Some(value) = variable(name) {
                syntax::set(&mut pairs, key, value).map_err(|error| error.context(name))?;
            }
        }
        if let Some(service) = stated
            .get("service")
            .or(pairs.get("service"))
            .filter(|name| !name.is_empty())
        {
            let own = variable("PGSERVICEFILE").map(PathBuf::from);
            let shared =
                variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".to_owned());
            let mut paths =
                Vec::from_iter(own.or_else(|| Some(home.as_ref()?.join(".pg_service.conf"))));
            paths.push(Path::new(&shared).join("pg_service.conf"));
            pairs.append(&mut files::service(service, &paths)?);
        }
        pairs.append(&mut stated);
        Ok(Given { pairs, home })
    }

    pub(super) fn text(&self, key: &str) -> Option<String> {
        self.pairs
            .get(key)
            .filter(|value| !value.is_empty())
            .cloned()
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        self.text(key)
            .map(|text| {
                text.trim()
                    .parse()
                    .map_err(|_| malformed(format!("{key} is not a number")))
            })
            .transpose()
    }

    /// The first choice is the default.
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
        required.chain(given).next().map_or(Ok(()), |key| {
            Err(Error::usage(format!(
                "txferry does not support this use of the connection parameter {key}"
            ))
            .with_help(
                "leave it out; sslmode=verify-full with sslrootcert and sslcrl checks the server",
            ))
        })
    }

    pub(super) fn hosts(&self) -> Result<Vec<Host>> {
        let list = |key| {
            self.pairs
                .get(key)
                .map_or(Vec::new(), |text| text.split(',').map(str::trim).collect())
        };
        let (names, addresses, ports): (Vec<&str>, _, _) =
            (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err(malformed("the numbers of hosts and ports differ"));
        }
        let host = |index: usize| {
            let port = match ports
                .get(index)
                .or(ports.first())
                .filter(|port| !port.is_empty())
            {
                Some(port) => port.parse().ok().filter(|port| *port > 0),
                None => Some(5432),
            };
            let port = port.ok_or_else(|| malformed("the port is not a number from 1 to 65535"))?;
            let address = addresses.get(index).filter(|address| !address.is_empty());
            let name = names
                .get(index)
                .filter(|name| !name.is_empty())
                .or(address)
                .copied();
            let address = address.map(|address| address.parse()).transpose();
            let address = address.map_err(|_| malformed("hostaddr is not an IP address"))?;
            Ok(Host {
                name: name
                    .unwrap_or_else(|| default_socket_folder(port))
                    .to_owned(),
                address,
                port,
            })
        };
        (0..count).map(host).collect()
    }

    pub(super) fn tcp(&self) -> Result<Tcp> {
        let usual = Tcp::default();
        let positive = |key| {
            self.number::<u32>(key)
                .map(|number| number.filter(|number| *number > 0))
        };
        let seconds = |key, usual| {
            positive(key).map(|given| given.map_or(usual, |s| Duration::from_secs(s.into())))
        };
        Ok(Tcp {
            keepalives: self.number::<u32>("keepalives")? != Some(0),
            idle: seconds("keepalives_idle", usual.idle)?,
            interval: seconds("keepalives_interval", usual.interval)?,
            count: positive("keepalives_count")?.unwrap_or(usual.count),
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
        // Anyone can get a certificate from a public authority, so with those only the name proves
        // anything.
        let mode = self.choice("sslmode", if system_roots { &modes[5..] } else { &modes })?;
        if direct && mode < SslMode::Require {
            return Err(malformed(
                "sslnegotiation=direct needs sslmode=require or stronger",
            ));
        }
        let file = |key, usual: &str| {
            let usual = || {
                Some(self.home.as_ref()?.join(".postgresql").join(usual))
                    .filter(|path| path.exists())
            };
            self.text(key).map(PathBuf::from).or_else(usual)
        };
        let minimum = [
            ("TLSv1.2", true),
            ("TLSv1.3", false),
            ("TLSv1.1", true),
            ("TLSv1", true),
        ];
        Ok(Ssl {
            mode,
            root_cert: file("sslrootcert", "root.crt"),
            crl: file("sslcrl", "root.crl"),
            cert: file("sslcert", "postgresql.crt")
                .filter(|_| self.text("sslcertmode").as_deref() != Some("disable")),
            key: file("sslkey", "postgresql.key"),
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
