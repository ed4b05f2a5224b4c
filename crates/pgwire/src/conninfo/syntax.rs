//! The two spellings of a connection string.
//!
//! A mistyped string can put its password anywhere, so no error here quotes any part of it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use txferry_core::{Error, Result};

/// Values by their keywords.
pub(super) type Pairs = BTreeMap<&'static str, String>;

/// libpq's keywords, each with its environment variable.
pub(super) const KEYWORDS: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssdelegation", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("gsslib", ""),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("krbsrvname", ""),
    ("load_balance_hosts", ""),
    ("max_protocol_version", ""),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("replication", ""),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcompression", ""),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

pub(super) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::usage(format!("invalid connection string: {why}")).with_help(
        "write a URL like postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters \
         percent-encoded, or pairs like \"host=HOST dbname=DATABASE\"",
    )
}

/// Reads a URL, `key=value` pairs or a database's name.
pub(super) fn parse(text: &str) -> Result<Pairs> {
    let text = text.trim_start();
    let after_scheme = text
        .strip_prefix("postgres://")
        .or(text.strip_prefix("postgresql://"));
    let before_any_value = text.split('=').next().unwrap_or_default();
    let fits_name = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    let mut pairs = Pairs::new();
    if let Some(rest) = after_scheme {
        parse_url(rest.trim_end(), &mut pairs)?;
    } else if before_any_value.contains([':', '/', '@']) {
        return Err(malformed(
            "a URL must start with postgres:// or postgresql://",
        ));
    } else if !text.is_empty() && text.chars().all(fits_name) {
        set(&mut pairs, "dbname", text.to_owned())?;
    } else {
        parse_pairs(text, &mut pairs)?;
    }
    Ok(pairs)
}

fn keyword(name: &str) -> Option<&'static str> {
    KEYWORDS
        .iter()
        .map(|(keyword, _)| *keyword)
        .find(|keyword| *keyword == name)
}

/// Checks one parameter, and stores it over any earlier value.
pub(super) fn set(pairs: &mut Pairs, name: &str, value: String) -> Result<()> {
    let key = keyword(name).ok_or_else(|| unknown_parameter(name))?;
    // A mistyped string can leave a password inside another value, and other values appear in
    // messages, the server's too.
    let swallowed = value.contains("password=")
        || value.contains("://")
        || (key == "host" && value.contains('@'));
    if value.contains('\0') || (swallowed && !key.ends_with("password")) {
        return Err(malformed(format!(
            "the value of {key} runs into another part"
        )));
    }
    pairs.insert(key, value);
    Ok(())
}

fn unknown_parameter(name: &str) -> Error {
    const MAX_TYPOS: usize = 2;
    let nearest = KEYWORDS
        .iter()
        .map(|(key, _)| (strsim::damerau_levenshtein(key, name), key))
        .min();
    match nearest {
        Some((typos, key)) if typos <= MAX_TYPOS => {
            malformed(format!("it has an unknown parameter; did you mean {key}?"))
        }
        _ => malformed("it has an unknown parameter"),
    }
}

fn parse_pairs(mut text: &str, pairs: &mut Pairs) -> Result<()> {
    while !text.is_empty() {
        let (name, rest) = text
            .split_once('=')
            .ok_or_else(|| malformed("a word lacks its \"=\""))?;
        let (value, rest) = take_value(rest.trim_start())?;
        set(pairs, name.trim_end(), value)?;
        text = rest.trim_start();
    }
    Ok(())
}

/// Splits `text` into the value at its front and the rest. A value is a word, or is in single
/// quotes. A backslash escapes the character after it.
fn take_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut chars = text.strip_prefix('\'').unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            None if quoted => return Err(malformed("a quote is not closed")),
            None => break,
            Some('\\') => {
                if let Some(escaped) = chars.next() {
                    value.push(escaped);
                }
            }
            Some('\'') if quoted => break,
            Some(c) if !quoted && c.is_ascii_whitespace() => break,
            Some(c) => value.push(c),
        }
    }
    Ok((value, chars.as_str()))
}

/// Reads what follows the scheme: `user:password@host:port,host:port/dbname?key=value&key=value`.
fn parse_url(text: &str, pairs: &mut Pairs) -> Result<()> {
    let (login, rest) = split_login(text);
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    if dbname.contains('@') {
        return Err(malformed("the URL has an \"@\" after a \"/\""));
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (names, ports): (Vec<_>, Vec<_>) =
        hosts.split(',').map(split_host).collect::<Result<_>>()?;
    for (key, value) in [
        ("user", user),
        ("password", password),
        ("host", &names.join(",")),
        ("port", &ports.join(",")),
        ("dbname", dbname),
    ] {
        if !value.is_empty() {
            set(pairs, key, decode(value)?)?;
        }
    }
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=') {
            Some(("ssl", "true")) => set(pairs, "sslmode", "require".to_owned())?,
            Some((name, value)) => set(pairs, &decode(name)?, decode(value)?)?,
            None => return Err(malformed("a parameter of the URL lacks its \"=\"")),
        }
    }
    Ok(())
}

/// Splits a URL at the `@` that ends its user and password.
fn split_login(text: &str) -> (&str, &str) {
    // A "?" may be part of the password, unless a parameter follows it.
    let starts_query = |at: usize| {
        text[at + 1..]
            .split_once('=')
            .is_some_and(|(name, _)| keyword(name).is_some())
    };
    let end_of_hosts = text
        .match_indices(['/', '?'])
        .find(|(at, sign)| *sign == "/" || starts_query(*at))
        .map_or(text.len(), |(at, _)| at);
    match text[..end_of_hosts].rfind('@') {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => ("", text),
    }
}

/// Splits `host:port` or `[address]:port`. The port may be missing.
fn split_host(text: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return Ok(text.split_once(':').unwrap_or((text, "")));
    };
    match bracketed.split_once(']') {
        Some((address, port)) if port.is_empty() || port.starts_with(':') => {
            Ok((address, port.get(1..).unwrap_or("")))
        }
        _ => Err(malformed("the URL's IPv6 address is not closed by \"]\"")),
    }
}

/// Undoes percent-encoding.
fn decode(text: &str) -> Result<String> {
    let is_escape = |after: &str| {
        after
            .as_bytes()
            .get(..2)
            .is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit))
    };
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if text.split('%').skip(1).all(is_escape) => Ok(decoded.into_owned()),
        _ => Err(malformed(
            "the URL has a \"%\" that does not encode a character",
        )),
    }
}
