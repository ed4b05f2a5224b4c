//! Where a metastore is, and how it wants to be spoken to: from its URL, and from `hive-site.xml`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use txferry_core::{Error, Result};

use crate::thrift::wire::Protocol;

const DEFAULT_PORT: u16 = 9083;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (open, close) = if self.host.contains(':') {
            ("[", "]")
        } else {
            ("", "")
        };
        write!(f, "thrift://{open}{}{close}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// Servers of one metastore, in the order in which they are tried.
    pub endpoints: Vec<Endpoint>,
    pub protocol: Protocol,
    pub framed: bool,
    pub tls: bool,
    /// Certificates to trust instead of the system's, in PEM.
    pub ca_file: Option<PathBuf>,
    /// The server's Kerberos principal, where `_HOST` stands for its host.
    pub principal: Option<String>,
}

impl Address {
    /// `thrift://HOST[:PORT][,HOST…][?KEY=VALUE&…]`. Where `site` names one of these servers, or
    /// the URL names none, it adds its other servers and its settings.
    pub fn parse(url: &str, site: &BTreeMap<String, String>) -> Result<Self> {
        let rest = url
            .strip_prefix("thrift://")
            .ok_or_else(|| refusal("does not start with thrift://"))?;
        let (hosts, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut address = Self {
            endpoints: endpoints(hosts)?,
            ..Self::default()
        };
        let setting = |keys: [&str; 2]| {
            keys.iter()
                .find_map(|key| site.get(*key))
                .map_or("", |value| value.trim())
        };
        let listed = endpoints(setting(["metastore.thrift.uris", "hive.metastore.uris"]))
            .unwrap_or_default();
        if address.endpoints.is_empty()
            || address
                .endpoints
                .iter()
                .any(|endpoint| listed.contains(endpoint))
        {
            let others: Vec<_> = listed
                .into_iter()
                .filter(|other| !address.endpoints.contains(other))
                .collect();
            let setting = |key: &str| {
                setting([
                    &format!("metastore.{key}"),
                    &format!("hive.metastore.{key}"),
                ])
            };
            let is_on = |key| setting(key).eq_ignore_ascii_case("true");
            address.endpoints.extend(others);
            address.protocol = if is_on("thrift.compact.protocol.enabled") {
                Protocol::Compact
            } else {
                Protocol::Binary
            };
            (address.framed, address.tls) =
                (is_on("thrift.framed.transport.enabled"), is_on("use.SSL"));
            address.principal =
                is_on("sasl.enabled").then(|| setting("kerberos.principal").to_owned());
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or((pair, "")) {
                ("protocol", "binary") => address.protocol = Protocol::Binary,
                ("protocol", "compact") => address.protocol = Protocol::Compact,
                ("transport", kind @ ("buffered" | "framed")) => address.framed = kind == "framed",
                ("tls", truth @ ("true" | "false")) => address.tls = truth == "true",
                ("ca_file", path) if !path.is_empty() => {
                    (address.tls, address.ca_file) = (true, Some(path.into()))
                }
                ("principal", name) if !name.is_empty() => {
                    address.principal = Some(name.to_owned())
                }
                _ => {
                    return Err(refusal("has a setting that txferry does not know").with_help(
                        "it takes protocol=binary|compact, transport=buffered|framed, tls=true|false, ca_file and principal",
                    ));
                }
            }
        }
        if address.endpoints.is_empty() {
            return Err(refusal(
                "names no host, and no hive-site.xml in HIVE_CONF_DIR does",
            ));
        }
        Ok(address)
    }
}

fn endpoints(list: &str) -> Result<Vec<Endpoint>> {
    let endpoint = |text: &str| {
        let text = text
            .strip_prefix("thrift://")
            .unwrap_or(text)
            .trim_end_matches('/');
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, DEFAULT_PORT),
        };
        let host = host.trim_matches(['[', ']']).to_lowercase();
        let is_host = !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_alphanumeric() || ".-_:".contains(c));
        is_host.then_some(Endpoint { host, port })
    };
    let parts = list
        .split(',')
        .map(str::trim)
        .filter(|text| !text.is_empty());
    parts
        .map(|text| endpoint(text).ok_or_else(|| refusal("has a malformed host or port")))
        .collect()
}

/// The URL is not repeated, lest someone has put a password in it.
fn refusal(why: &str) -> Error {
    Error::usage(format!("the URL of a metastore {why}")).with_help("write thrift://HOST:PORT")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_site_file_speaks_only_for_its_own_servers() {
        let site = [
            ("hive.metastore.uris", "thrift://a:1, thrift://b:2"),
            ("hive.metastore.sasl.enabled", "true"),
            ("hive.metastore.kerberos.principal", "hive/_HOST@X"),
        ];
        let site = site
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into();
        let parse = |url| {
            let address = Address::parse(url, &site).unwrap();
            (
                address
                    .endpoints
                    .iter()
                    .map(Endpoint::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
                address.principal.is_some(),
            )
        };
        assert_eq!(
            parse("thrift://b:2"),
            ("thrift://b:2 thrift://a:1".to_owned(), true)
        );
        assert_eq!(
            parse("thrift://"),
            ("thrift://a:1 thrift://b:2".to_owned(), true)
        );
        assert_eq!(
            parse("thrift://c,[::1]:3"),
            ("thrift://c:9083 thrift://[::1]:3".to_owned(), false)
        );
    }

    #[test]
    fn a_malformed_url_is_refused_without_being_repeated() {
        for url in [
            "thrift://",
            "thrift://me:secret@a:1",
            "thrift://a:secret",
            "thrift://a?password=secret",
            "secret",
        ] {
            assert!(
                !Address::parse(url, &BTreeMap::new())
                    .unwrap_err()
                    .to_string()
                    .contains("secret"),
                "{url}"
            );
        }
    }
}
