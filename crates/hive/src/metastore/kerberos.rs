//! Kerberos tickets for a metastore, from a keytab or a ticket cache. Both are found as MIT's own
//! tools find them.
//!
//! Each connection gets its ticket anew, so one that runs for months needs only a keytab, or a
//! cache kept fresh.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use rskrb5::ccache::{self, CCache};
use rskrb5::client::{self, AsRepSession as Ticket, AsReqOptions, KdcTransport, TgsReqOptions};
use rskrb5::keytab::{EncryptionKey, Keytab};
use rskrb5::{Config, Principal};
use txferry_core::{Error, Result};

use super::address::Endpoint;
use super::socket::{connect, read_frame, write_frame};

const KDC_PORT: u16 = 88;
const KDC_TIMEOUT: Duration = Duration::from_secs(5);

/// The error for any failure of Kerberos that trying again will not mend.
pub fn refusal(why: impl std::fmt::Display) -> Error {
    Error::failed(format!("Kerberos failed: {why}")).with_help(
        "run kinit with a FILE: cache, or set KRB5_CLIENT_KTNAME to a keytab; \
         and check the URL's principal",
    )
}

fn explain(error: client::Error) -> Error {
    match error {
        client::Error::Transport(why) => {
            Error::transient(format!("cannot reach a Kerberos KDC: {why}"))
        }
        error => refusal(error),
    }
}

/// A ticket for `service/host@REALM`, where `_HOST` stands for `host`.
pub fn ticket_for(principal: &str, host: &str) -> Result<Ticket> {
    let service = Principal::parse_service(principal.replace("_HOST", host)).map_err(refusal)?;
    let mut kdc = Kdc(Config::load_default().map_err(refusal)?);
    let mut ticket = match std::env::var("KRB5_CLIENT_KTNAME") {
        Ok(name) => from_keytab(&mut kdc, &name)?,
        Err(_) => from_cache(&kdc.0)?,
    };
    let home = ticket.client.realm.clone();
    if service.realm != home {
        // The KDC of another realm takes only a ticket that the client's own KDC has issued for it.
        let other_kdc = Principal {
            realm: home,
            ..Principal::tgt_service(service.realm.clone())
        };
        ticket = kdc.exchange(&ticket, other_kdc)?;
    }
    kdc.exchange(&ticket, service)
}

fn nonce() -> u32 {
    (RandomState::new().hash_one(SystemTime::now()) >> 33) as u32
}

/// Logs in as the keytab's first principal, and returns a ticket-granting ticket.
fn from_keytab(kdc: &mut Kdc, name: &str) -> Result<Ticket> {
    let keytab = Keytab::load_name(name).map_err(|error| refusal(format!("{name}: {error}")))?;
    let owner = &keytab
        .entries()
        .first()
        .ok_or_else(|| refusal(format!("{name} is empty")))?
        .principal;
    let owner = Principal::new(&owner.realm, owner.name_type, &owner.components);
    client::login_tgt_with_keytab(
        kdc,
        owner,
        &keytab,
        AsReqOptions::new(SystemTime::now(), nonce()),
    )
    .map_err(explain)
}

fn cache_name(config: &Config) -> String {
    let default = match config.libdefaults.default_ccache_name.as_str() {
        "" => "/tmp/krb5cc_%{uid}",
        name => name,
    };
    let name = std::env::var("KRB5CCNAME").unwrap_or_else(|_| default.to_owned());
    let uid = rustix::process::getuid().as_raw();
    name.replace("%{uid}", &uid.to_string())
}

/// The ticket-granting ticket that `kinit` has left in the cache.
fn from_cache(config: &Config) -> Result<Ticket> {
    let name = cache_name(config);
    let cache = CCache::load_name(&name).map_err(|error| refusal(format!("{name}: {error}")))?;
    let time = |seconds: u32| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
    let found = cache
        .get_entry(&["krbtgt", cache.client_realm()])
        .filter(|it| time(it.times.end_time) > SystemTime::now());
    let found =
        found.ok_or_else(|| refusal(format!("{name} holds no ticket that is still valid")))?;
    let principal =
        |it: &ccache::Principal| Principal::new(&it.realm, it.name_type, &it.components);
    Ok(Ticket {
        client: principal(&found.client),
        service: principal(&found.server),
        session_key: EncryptionKey {
            etype: found.key.etype,
            value: found.key.value.clone(),
        },
        ticket: found.ticket.clone(),
        ticket_flags: found.ticket_flags,
        auth_time: time(found.times.auth_time),
        start_time: time(found.times.start_time),
        end_time: time(found.times.end_time),
        renew_till: None,
        key_expiration: None,
    })
}

/// The KDCs that `krb5.conf` lists, over TCP.
struct Kdc(Config);

impl Kdc {
    /// Gets a ticket for a service with a ticket-granting one.
    fn exchange(&mut self, ticket: &Ticket, service: Principal) -> Result<Ticket> {
        let realm = service.realm.clone();
        let options = TgsReqOptions::new(SystemTime::now(), nonce());
        let request =
            client::build_tgs_req_for_realm(ticket, &realm, service, options).map_err(explain)?;
        let reply = self.send(&realm, &request.der).map_err(explain)?;
        client::process_tgs_rep(&request, &reply, &ticket.session_key).map_err(explain)
    }
}

impl KdcTransport for Kdc {
    fn send(&mut self, realm: &str, request: &[u8]) -> Result<Vec<u8>, client::Error> {
        let mut last_error = format!("krb5.conf lists none for {realm}");
        for address in self.0.configured_kdcs(realm).unwrap_or_default() {
            match ask_kdc(address, request) {
                Ok(reply) => return Ok(reply),
                Err(error) => last_error = format!("{address}: {error}"),
            }
        }
        Err(client::Error::Transport(last_error))
    }
}

/// Sends a request to the KDC at `HOST` or `HOST:PORT`, and returns its reply.
fn ask_kdc(address: &str, request: &[u8]) -> Result<Vec<u8>> {
    let with_port = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = with_port.unwrap_or((address, KDC_PORT));
    let endpoint = Endpoint {
        host: host.trim_matches(['[', ']']).to_owned(),
        port,
    };
    let mut socket = connect(&endpoint, KDC_TIMEOUT).map_err(txferry_store::failure)?;
    write_frame(&mut socket, &[], request)?;
    read_frame(&mut socket)
}
