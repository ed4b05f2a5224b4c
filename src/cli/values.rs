//! Flags' values, from text. Each error is a phrase that follows "invalid value".

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use txferry_core::Policy;

/// Leaves room in PostgreSQL's 63-byte names for what txferry adds.
const LONGEST_NAME: usize = 40;

pub fn name(text: &str) -> Result<String, String> {
    let fits = (1..=LONGEST_NAME).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !fits {
        return Err(format!(
            "a name is up to {LONGEST_NAME} letters, digits and _"
        ));
    }
    Ok(text.to_ascii_lowercase())
}

pub fn policy(text: &str) -> Result<Policy, String> {
    text.parse()
        .map_err(|error: txferry_core::Error| error.help().unwrap_or_default().to_owned())
}

pub fn role_pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((old, new)) if !old.is_empty() && !new.is_empty() => {
            Ok((old.to_owned(), new.to_owned()))
        }
        _ => Err("write OLD=NEW"),
    }
}

/// A folder's name may hold a `=`, so the two are split at the last one before the second URL's
/// scheme.
pub fn location_pair(text: &str) -> Result<(String, String), &'static str> {
    let scheme_end = text.rfind(":/").unwrap_or(0);
    match text[..scheme_end].rfind('=') {
        Some(at) if at > 0 => Ok((text[..at].to_owned(), text[at + 1..].to_owned())),
        _ => Err("write OLD=NEW, where NEW is a URL such as hdfs://new/lake"),
    }
}

/// The place of a dump. What looks like a connection string is refused, because a place appears in
/// messages.
pub fn place(text: &str) -> Result<String, &'static str> {
    let has_login = text
        .split_once("://")
        .is_some_and(|(_, rest)| rest.split('/').next().unwrap_or(rest).contains('@'));
    let is_database = ["postgres://", "postgresql://", "thrift://", "password="]
        .iter()
        .any(|mark| text.contains(mark));
    if text.is_empty() || has_login || is_database {
        Err("write a folder or s3://BUCKET/PREFIX")
    } else {
        Ok(text.to_owned())
    }
}

/// A number with a unit of time, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [
        ("ms", 0.001),
        ("s", 1.0),
        ("min", 60.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("d", 86_400.0),
        ("", 1.0),
    ];
    let seconds = units.iter().find_map(|(unit, seconds)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds)
    });
    let duration = seconds
        .filter(|seconds| *seconds < 1e9)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("write a time such as 30, 500ms, 30s, 5m or 2h")
}

/// A number of bytes, with a decimal (`kB`) or a binary (`KiB`) unit or none.
pub fn size(text: &str) -> Result<u64, &'static str> {
    parse_size(&text.to_ascii_lowercase()).ok_or("write a size such as 500kB, 20MB or 1GiB")
}

fn parse_size(text: &str) -> Option<u64> {
    const PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let base: f64 = if unit.ends_with('i') { 1024.0 } else { 1000.0 };
    let prefix = unit.strip_suffix('i').unwrap_or(unit);
    let power = PREFIXES.iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
    (0.0..1e18).contains(&bytes).then_some(bytes as u64)
}

/// A [`size`] a second, with or without `/s`.
pub fn rate(text: &str) -> Result<u64, &'static str> {
    match size(text.strip_suffix("/s").unwrap_or(text))? {
        0 => Err("write more than 0"),
        bytes => Ok(bytes),
    }
}

/// A port alone means loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let address = text.to_socket_addrs().ok().and_then(|mut all| all.next());
    address.ok_or("write PORT or ADDRESS:PORT")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_and_default_to_seconds() {
        for (text, millis) in [
            ("30", 30_000),
            ("0.5", 500),
            ("250ms", 250),
            ("5m", 300_000),
            ("2 h", 7_200_000),
            ("0", 0),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1", "soon", "nan", "inf", "1e30", "5 weeks"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(
            ["7", "1.5kB", "2 MiB", "1g"].map(size),
            [7, 1500, 2 << 20, 1_000_000_000].map(Ok)
        );
        assert_eq!(rate("3MB/s"), Ok(3_000_000));
        for text in ["", "-1", "0", "5 parsecs", "inf", "1e30"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_alone_is_on_loopback() {
        for (text, expected) in [
            ("9187", "127.0.0.1:9187"),
            (":80", "127.0.0.1:80"),
            ("[::]:80", "[::]:80"),
        ] {
            assert_eq!(address(text).unwrap().to_string(), expected);
        }
    }
}
