//! One connection to one server: a socket, perhaps TLS, and perhaps SASL or frames.

use std::io::{self, BufReader, Write};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use txferry_core::{Error, Result, Stop};
use txferry_store::failure;

use super::address::{Address, Endpoint};
use super::sasl::SaslSession;
use super::socket::{Socket, Stream, Timeout, read_frame, write_frame};
use crate::thrift::wire::{Protocol, Reply};

/// A server that expects other settings often says nothing, so the first wait is short.
const GREETING_SECONDS: u64 = 12;
/// Hive's own clients wait as long.
const CALL_SECONDS: u64 = 600;

pub struct Link {
    stream: BufReader<Box<dyn Stream>>,
    protocol: Protocol,
    framed: bool,
    sasl: Option<SaslSession>,
    timeout: Timeout,
}

impl Link {
    pub fn open(address: &Address, endpoint: &Endpoint, stop: &Stop) -> Result<Self> {
        let timeout = Timeout::new(GREETING_SECONDS);
        let socket = Socket::open(endpoint, stop, &timeout)?;
        let mut stream: Box<dyn Stream> = if address.tls {
            start_tls(address, endpoint, socket)?
        } else {
            Box::new(socket)
        };
        let sasl = match &address.principal {
            Some(name) => Some(SaslSession::negotiate(&mut stream, name, &endpoint.host)?),
            None => None,
        };
        Ok(Self {
            stream: BufReader::with_capacity(64 << 10, stream),
            protocol: address.protocol,
            framed: address.framed,
            sasl,
            timeout,
        })
    }

    /// Sends a call and waits for its reply. After an error the link is of no more use.
    pub fn exchange(&mut self, call: &[u8]) -> Result<Reply> {
        let out = self.stream.get_mut();
        let reply = if let Some(sasl) = &mut self.sasl {
            write_frame(out, &[], &sasl.wrap(call)?)?;
            let message = sasl.unwrap(read_frame(&mut self.stream)?)?;
            self.protocol.read_reply(&mut message.as_slice())?
        } else if self.framed {
            write_frame(out, &[], call)?;
            let message = read_frame(&mut self.stream)?;
            self.protocol.read_reply(&mut message.as_slice())?
        } else {
            out.write_all(call).map_err(failure)?;
            out.flush().map_err(failure)?;
            self.protocol.read_reply(&mut self.stream)?
        };
        self.timeout.set(CALL_SECONDS);
        Ok(reply)
    }
}

fn start_tls(
    address: &Address,
    endpoint: &Endpoint,
    mut socket: Socket,
) -> Result<Box<dyn Stream>> {
    let roots = trusted_roots(address)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(tls_failed)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let name = ServerName::try_from(endpoint.host.clone()).map_err(tls_failed)?;
    let mut session = ClientConnection::new(Arc::new(config), name).map_err(tls_failed)?;
    while session.is_handshaking() {
        if let Err(error) = session.complete_io(&mut socket) {
            return Err(match error.kind() {
                io::ErrorKind::InvalidData => tls_failed(error),
                io::ErrorKind::UnexpectedEof => Error::transient("the connection was closed"),
                _ => failure(error),
            });
        }
    }
    Ok(Box::new(StreamOwned::new(session, socket)))
}

/// The certificates in the URL's `ca_file`, or else the system's.
fn trusted_roots(address: &Address) -> Result<RootCertStore> {
    let certificates = match &address.ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| {
                let path = path.display();
                Error::failed(format!("cannot read the certificates in {path}: {error}"))
            })?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

fn tls_failed(error: impl std::fmt::Display) -> Error {
    Error::failed(format!("TLS failed: {error}")).with_help(
        "add ?ca_file=PATH to the URL, with the server's authority in PEM, \
         and use its certificate's host",
    )
}
