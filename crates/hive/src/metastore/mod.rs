//! A client of Hive's metastore, versions 3 and 4.
//!
//! No call is ever repeated here. When a connection breaks the call fails as transient, and the
//! next one connects anew, to the next server if there are several. The caller looks again at what
//! is there, and goes on from that.

mod address;
mod catalog;
mod kerberos;
mod link;
mod sasl;
mod txns;

use std::time::Instant;

use address::Address;
use link::Link;
use txferry_core::{Error, ErrorKind, Result, Stop};

use crate::thrift::{Struct, Value, fields};

pub use catalog::BATCH;
pub use txns::{Notification, TxnSnapshot, WriteIds};

/// Hive 3 answers a call that it breaks down over by closing the connection, so that is not tried
/// for ever.
const MAX_DROPS: u32 = 4;

pub struct Metastore {
    /// `source` or `target`.
    role: &'static str,
    address: Address,
    /// The endpoint in use.
    current: usize,
    link: Option<Link>,
    stop: Stop,
    sequence: i32,
    is_hive4: Option<bool>,
    /// The call that last lost its connection, and how often it has since it last worked.
    drops: (&'static str, u32),
}

impl Metastore {
    /// Connects at the first call.
    pub fn new(role: &'static str, url: &str, stop: &Stop) -> Result<Self> {
        let address = Address::parse(
            url,
            &txferry_store::site_file("HIVE_CONF_DIR", "hive-site.xml")?,
        )?;
        Ok(Self {
            role,
            address,
            current: 0,
            link: None,
            stop: stop.clone(),
            sequence: 0,
            is_hive4: None,
            drops: ("", 0),
        })
    }

    pub fn connect(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..if self.link.is_none() {
            self.address.endpoints.len()
        } else {
            0
        } {
            outcome = self
                .greet()
                .map_err(|error| error.context(format!("cannot reach {self}")));
            match &outcome {
                Err(error) if error.kind() == ErrorKind::Transient => self.hang_up(),
                _ => break,
            }
        }
        outcome.map_err(|error| match error.help() {
            Some(_) => error,
            None => error.with_help(
                "check the host and port, and the URL's tls, principal, transport and protocol",
            ),
        })
    }

    fn greet(&mut self) -> Result<()> {
        let mut link = Link::open(
            &self.address,
            &self.address.endpoints[self.current],
            &self.stop,
        )?;
        // Without Kerberos, a metastore takes the client's word for who it is.
        let (call, arguments) = match self.address.principal {
            Some(_) => ("getStatus", fields!()),
            None => ("set_ugi", fields!(1 => user(), 2 => Value::texts([""; 0]))),
        };
        link.exchange(&self.address.protocol.encode_call(call, 0, &arguments))?;
        self.link = Some(link);
        Ok(())
    }

    fn hang_up(&mut self) {
        (self.link, self.is_hive4) = (None, None);
        self.current = (self.current + 1) % self.address.endpoints.len();
    }

    /// The call's result is in field 0 of the reply. An exception's field is the error's code.
    fn call(&mut self, name: &'static str, arguments: Struct) -> Result<Struct> {
        self.stop.check()?;
        self.connect()?;
        let (started, context) = (Instant::now(), format!("{name} failed on {self}"));
        self.sequence = self.sequence.wrapping_add(1);
        let call = self
            .address
            .protocol
            .encode_call(name, self.sequence, &arguments);
        let reply = self
            .link
            .as_mut()
            .expect("it has just connected")
            .exchange(&call)
            .and_then(|reply| {
                let is_ours = reply.sequence == self.sequence;
                if is_ours {
                    Ok(reply)
                } else {
                    Err(Error::transient("the reply belongs to another call"))
                }
            });
        tracing::debug!("{} {name} took {:.1?}", self.role, started.elapsed());
        let reply = reply.map_err(|error| self.broke(name, error).context(&context))?;
        if self.drops.0 == name {
            self.drops = ("", 0);
        }
        match reply.body.fields().iter().find(|(id, _)| *id != 0) {
            _ if reply.is_exception => Err(refusal(&reply.body).context(context)),
            Some((id, Value::Struct(thrown))) => {
                Err(refusal(thrown).with_code(id.to_string()).context(context))
            }
            _ => Ok(reply.body),
        }
    }

    /// A call that takes one struct and gives another.
    fn request(&mut self, name: &'static str, request: Struct) -> Result<Struct> {
        Ok(self.call(name, fields!(1 => request))?.take_child(0))
    }

    fn broke(&mut self, name: &'static str, error: Error) -> Error {
        self.hang_up();
        if error.kind() != ErrorKind::Transient {
            return error;
        }
        self.drops = (
            name,
            if self.drops.0 == name {
                self.drops.1 + 1
            } else {
                1
            },
        );
        if self.drops.1 < MAX_DROPS {
            return error;
        }
        error
            .with_kind(ErrorKind::Failed)
            .with_note("it does so every time")
            .with_help("the metastore's log says why")
    }

    pub fn is_hive4(&mut self) -> Result<bool> {
        if self.is_hive4.is_none() {
            let reply = self.call("getVersion", fields!())?;
            let major = reply
                .text(0)
                .and_then(|version| version.split('.').next()?.parse::<u32>().ok());
            self.is_hive4 = Some(major.is_some_and(|major| major >= 4));
        }
        Ok(self.is_hive4 == Some(true))
    }

    /// What tells this metastore from every other, whichever of its servers answers.
    pub fn identity(&mut self) -> Result<String> {
        Ok(self
            .call("get_metastore_db_uuid", fields!())?
            .text(0)
            .unwrap_or_default()
            .to_owned())
    }

    pub fn setting(&mut self, key: &str) -> Result<String> {
        Ok(self
            .call("get_config_value", fields!(1 => key, 2 => ""))?
            .text(0)
            .unwrap_or_default()
            .to_owned())
    }
}

impl std::fmt::Display for Metastore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "the {} {}",
            self.role, self.address.endpoints[self.current]
        )
    }
}

/// A metastore passes on the troubles of its own database in words alone.
fn refusal(thrown: &Struct) -> Error {
    const PASSING: [&str; 6] = [
        "deadlock",
        "lock wait",
        "lock could not be obtained",
        "connection",
        "communications link",
        "safe mode",
    ];
    let message = thrown
        .text(1)
        .and_then(|text| text.lines().next())
        .unwrap_or("no reason was given");
    let is_passing = PASSING
        .iter()
        .any(|words| message.to_lowercase().contains(words))
        && message.contains("Exception");
    let message: String = message.chars().take(600).collect();
    if is_passing {
        Error::transient(message)
    } else {
        Error::failed(message)
    }
}

fn user() -> String {
    ["HADOOP_USER_NAME", "USER"]
        .iter()
        .find_map(|name| std::env::var(name).ok())
        .unwrap_or_else(|| "txferry".into())
}
