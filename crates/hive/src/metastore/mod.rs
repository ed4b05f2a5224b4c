//! A client of Hive's metastore, versions 3 and 4.
//!
//! No call is ever repeated here. When a connection breaks the call fails as transient, and the
//! next one connects anew, to the next server if there are several. The caller looks again at what
//! is there, and goes on from that.
//!
//! Requests are built with the field ids of Hive's `hive_metastore.thrift`.

mod address;
mod catalog;
mod constraints;
pub mod exception;
mod grants;
mod kerberos;
mod link;
mod notifications;
mod sasl;
mod socket;
mod statistics;
mod txns;
mod write_ids;

use std::time::Instant;

use txferry_core::{Error, ErrorKind, Result, Stop};

use self::address::Address;
pub use self::catalog::TableFiles;
pub use self::grants::GrantChange;
use self::link::Link;
pub use self::notifications::{LISTENER_REMEDY, Notification};
pub use self::statistics::StatisticsByPart;
pub use self::txns::TxnInfo;
use crate::model::{HiveVersion, TableName};
use crate::thrift::wire::Reply;
use crate::thrift::{Struct, Value, fields};

/// The most objects that one call takes. Hive's own clients use as many.
pub const BATCH: usize = 300;
/// Hive 3 closes the connection when it breaks down over a call. So a call that has lost its
/// connection this often in a row has failed for good.
const MAX_DISCONNECTS: u32 = 4;

/// A connection to a metastore, which is made again whenever a call needs it.
pub struct Metastore {
    /// `source` or `target`, for messages.
    role: &'static str,
    address: Address,
    /// The index of the endpoint in use.
    current: usize,
    link: Option<Link>,
    stop: Stop,
    sequence: i32,
    /// The version of the connected server, once it has been asked.
    version: Option<HiveVersion>,
    /// The call that last lost its connection, until it works again.
    failing_call: Option<&'static str>,
    /// How often that call has lost its connection.
    disconnects: u32,
}

impl Metastore {
    /// Checks the URL. The first call connects.
    pub fn new(role: &'static str, url: &str, stop: &Stop) -> Result<Self> {
        let site = txferry_store::site_file("HIVE_CONF_DIR", "hive-site.xml")?;
        Ok(Self {
            role,
            address: Address::parse(url, &site)?,
            current: 0,
            link: None,
            stop: stop.clone(),
            sequence: 0,
            version: None,
            failing_call: None,
            disconnects: 0,
        })
    }

    /// Connects to the first server that answers, unless there is a connection already.
    pub fn connect(&mut self) -> Result<()> {
        let mut untried = self.address.endpoints.len();
        while self.link.is_none() {
            let Err(error) = self.greet() else {
                break;
            };
            untried -= 1;
            let error = error.context(format!("cannot reach {self}"));
            if error.kind() == ErrorKind::Transient {
                self.hang_up();
                if untried > 0 {
                    continue;
                }
            }
            if error.help().is_some() {
                return Err(error);
            }
            return Err(error.with_help(
                "check the host and port, and the URL's tls, principal, transport and protocol",
            ));
        }
        Ok(())
    }

    /// Opens a link to the current server, and makes one call to see that it is understood.
    fn greet(&mut self) -> Result<()> {
        let endpoint = &self.address.endpoints[self.current];
        let mut link = Link::open(&self.address, endpoint, &self.stop)?;
        // Without Kerberos, a metastore takes the client's word for who it is.
        let (call, arguments) = match self.address.principal {
            Some(_) => ("getStatus", fields!()),
            None => ("set_ugi", fields!(1 => user(), 2 => Value::texts([""; 0]))),
        };
        link.exchange(&self.address.protocol.encode_call(call, 0, &arguments))?;
        self.link = Some(link);
        Ok(())
    }

    /// Closes the link, and moves on to the next server.
    fn hang_up(&mut self) {
        self.link = None;
        self.version = None;
        self.current = (self.current + 1) % self.address.endpoints.len();
    }

    /// Makes a call, whose result is in field 0 of the reply. Any other field holds an exception,
    /// and its id becomes the error's code.
    fn call(&mut self, name: &'static str, arguments: Struct) -> Result<Struct> {
        self.stop.check()?;
        self.connect()?;
        let context = format!("{name} failed on {self}");
        let started = Instant::now();
        let outcome = self.exchange(name, &arguments);
        tracing::debug!("{} {name} took {:.1?}", self.role, started.elapsed());
        let reply = match outcome {
            Ok(reply) => reply,
            Err(error) => {
                self.hang_up();
                return Err(self.count_disconnect(name, error).context(context));
            }
        };
        if self.failing_call == Some(name) {
            self.failing_call = None;
        }
        if reply.is_exception {
            return Err(exception::to_error(&reply.body).context(context));
        }
        let not_the_result = reply.body.fields().iter().find(|(id, _)| *id != 0);
        if let Some((id, Value::Struct(thrown))) = not_the_result {
            let error = exception::to_error(thrown).with_code(id.to_string());
            return Err(error.context(context));
        }
        Ok(reply.body)
    }

    fn exchange(&mut self, name: &str, arguments: &Struct) -> Result<Reply> {
        self.sequence = self.sequence.wrapping_add(1);
        let protocol = self.address.protocol;
        let link = self.link.as_mut().expect("it has just connected");
        let reply = link.exchange(&protocol.encode_call(name, self.sequence, arguments))?;
        if reply.sequence != self.sequence {
            return Err(Error::transient("the reply belongs to another call"));
        }
        Ok(reply)
    }

    /// Makes a call that takes one struct and returns another.
    fn request(&mut self, name: &'static str, request: Struct) -> Result<Struct> {
        Ok(self.call(name, fields!(1 => request))?.take_child(0))
    }

    /// Makes a call that returns a string.
    fn call_for_text(&mut self, name: &'static str, arguments: Struct) -> Result<String> {
        let reply = self.call(name, arguments)?;
        Ok(reply.text(0).unwrap_or_default().to_owned())
    }

    /// Passes on the error of a lost connection. It is no longer transient once the same call has
    /// lost [`MAX_DISCONNECTS`] of them.
    fn count_disconnect(&mut self, name: &'static str, error: Error) -> Error {
        if error.kind() != ErrorKind::Transient {
            return error;
        }
        if self.failing_call != Some(name) {
            self.failing_call = Some(name);
            self.disconnects = 0;
        }
        self.disconnects += 1;
        if self.disconnects < MAX_DISCONNECTS {
            return error;
        }
        error
            .with_kind(ErrorKind::Failed)
            .with_note("it does so every time")
            .with_help("the metastore's log says why")
    }

    pub fn version(&mut self) -> Result<HiveVersion> {
        if let Some(version) = self.version {
            return Ok(version);
        }
        let text = self.call_for_text("getVersion", fields!())?;
        let version = match text.split('.').next().map(str::parse::<u32>) {
            Some(Ok(4..)) => HiveVersion::Hive4,
            _ => HiveVersion::Hive3,
        };
        self.version = Some(version);
        Ok(version)
    }

    pub fn is_hive4(&mut self) -> Result<bool> {
        Ok(self.version()? == HiveVersion::Hive4)
    }

    /// What tells this metastore from every other, whichever of its servers answers.
    pub fn identity(&mut self) -> Result<String> {
        self.call_for_text("get_metastore_db_uuid", fields!())
    }

    /// The value of one of the server's settings, which is empty if it is not set.
    pub fn setting(&mut self, key: &str) -> Result<String> {
        self.call_for_text("get_config_value", fields!(1 => key, 2 => ""))
    }
}

impl std::fmt::Display for Metastore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let endpoint = &self.address.endpoints[self.current];
        write!(f, "the {} {endpoint}", self.role)
    }
}

/// The start of the many requests whose first two fields are a database and a table.
fn named(table: &TableName) -> Struct {
    fields!(1 => &table.db, 2 => &table.table)
}

fn user() -> String {
    ["HADOOP_USER_NAME", "USER"]
        .iter()
        .find_map(|name| std::env::var(name).ok())
        .unwrap_or_else(|| "txferry".into())
}
