//! Where a metastore is, and how it wants to be spoken to: from its URL, and from `hive-site.xml`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use txferry_core::{Error, Result};

use crate::thrift::wire::Protocol;

const DEFAULT_PORT: u16 = 9083;

/// The settings in `hive-site.xml`.
type Site = BTreeMap<String, String>;

/// One server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.host.contains(':') {
            write!(f, "thrift://[{}]:{}", self.host, self.port)
        } else {
            write!(f, "thrift://{}:{}", self.host, self.port)
        }
    }
}

/// The servers of one metastore, and the settings that all of them share.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// In the order in which they are tried.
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
    /// Parses `thrift://HOST[:PORT][,HOST…][?KEY=VALUE&…]`. If `site` names one of these servers,
    /// or the URL names none, then `site` adds its other servers and its settings.
    pub fn parse(url: &str, site: &Site) -> Result<Self> {
        let rest = url
            .strip_prefix("thrift://")
            .ok_or_else(|| refusal("does not start with thrift://"))?;
        let (hosts, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut address = Self {
            endpoints: endpoints(hosts)?,
            ..Self::default()
        };
        let uris = first_setting(site, ["metastore.thrift.uris", "hive.metastore.uris"]);
        let mut listed = endpoints(uris).unwrap_or_default();
        let is_listed = address.endpoints.iter().any(|it| listed.contains(it));
        if is_listed || address.endpoints.is_empty() {
            listed.retain(|other| !address.endpoints.contains(other));
            address.endpoints.extend(listed);
            address.apply_site(site);
        }
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            address.apply_url_setting(setting)?;
        }
        if address.endpoints.is_empty() {
            return Err(refusal(
                "names no host, and no hive-site.xml in HIVE_CONF_DIR does",
            ));
        }
        Ok(address)
    }

    fn apply_site(&mut self, site: &Site) {
        let setting = |key: &str| {
            let new_key = format!("metastore.{key}");
            let old_key = format!("hive.metastore.{key}");
            first_setting(site, [&new_key, &old_key])
        };
        let is_on = |key| setting(key).eq_ignore_ascii_case("true");
        if is_on("thrift.compact.protocol.enabled") {
            self.protocol = Protocol::Compact;
        }
        self.framed = is_on("thrift.framed.transport.enabled");
        self.tls = is_on("use.SSL");
        if is_on("sasl.enabled") {
            self.principal = Some(setting("kerberos.principal").to_owned());
        }
    }

    /// Takes one `KEY=VALUE` of the URL.
    fn apply_url_setting(&mut self, setting: &str) -> Result<()> {
        match setting.split_once('=').unwrap_or((setting, "")) {
            ("protocol", "binary") => self.protocol = Protocol::Binary,
            ("protocol", "compact") => self.protocol = Protocol::Compact,
            ("transport", "buffered") => self.framed = false,
            ("transport", "framed") => self.framed = true,
            ("tls", "true") => self.tls = true,
            ("tls", "false") => self.tls = false,
            ("ca_file", path) if !path.is_empty() => {
                self.tls = true;
                self.ca_file = Some(path.into());
            }
            ("principal", name) if !name.is_empty() => self.principal = Some(name.to_owned()),
            _ => {
                let help = "it takes protocol=binary|compact, transport=buffered|framed, \
                            tls=true|false, ca_file and principal";
                return Err(refusal("has a setting that txferry does not know").with_help(help));
            }
        }
        Ok(())
    }
}

/// The value of the first of the keys that is set. It is empty if neither is.
fn first_setting<'a>(site: &'a Site, keys: [&str; 2]) -> &'a str {
    let value = keys.iter().find_map(|key| site.get(*key));
    value.map_or("", |value| value.trim())
}

/// Parses a list of servers with commas between them.
fn endpoints(list: &str) -> Result<Vec<Endpoint>> {
    list.split(',')
        .map(str::trim)
        .filter(|text| !text.is_empty())
        .map(|text| endpoint(text).ok_or_else(|| refusal("has a malformed host or port")))
        .collect()
}

fn endpoint(text: &str) -> Option<Endpoint> {
    let text = text.strip_prefix("thrift://").unwrap_or(text);
    let text = text.trim_end_matches('/');
    let (host, port) = match text.rsplit_once(':') {
        // The colons in the brackets of an IPv6 address do not start a port.
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok()?),
        _ => (text, DEFAULT_PORT),
    };
    let host = host.trim_matches(['[', ']']).to_lowercase();
    let is_allowed = |c: char| c.is_alphanumeric() || ".-_:".contains(c);
    if host.is_empty() || !host.chars().all(is_allowed) {
        return None;
    }
    Some(Endpoint { host, port })
}

/// The error for a bad URL. It does not repeat the URL, in case someone has put a password in it.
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
