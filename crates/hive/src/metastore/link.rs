//! One connection to one server: a socket, perhaps TLS, and perhaps SASL or frames. Every wait has
//! a bound, and heeds a stop.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use txferry_core::{Error, Result, Stop};
use txferry_store::failure;

use super::address::{Address, Endpoint};
use super::sasl::Session;
use crate::thrift::wire::{MAX_BYTES, Protocol, Reply, TOO_LARGE, fill};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const GREETING_SECONDS: u64 = 12;
/// Hive's own clients wait as long.
const CALL_SECONDS: u64 = 600;
const POLL: Duration = Duration::from_millis(200);

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Link {
    stream: BufReader<Box<dyn Stream>>,
    protocol: Protocol,
    framed: bool,
    sasl: Option<Session>,
    patience_seconds: Arc<AtomicU64>,
}

impl Link {
    pub fn open(address: &Address, endpoint: &Endpoint, stop: &Stop) -> Result<Self> {
        let patience_seconds = Arc::new(AtomicU64::new(GREETING_SECONDS));
        let socket =
            connect(endpoint, POLL).map_err(|error| Error::transient(error.to_string()))?;
        let socket = Socket {
            socket,
            stop: stop.clone(),
            patience_seconds: patience_seconds.clone(),
        };
        let mut stream: Box<dyn Stream> = if address.tls {
            secure(address, endpoint, socket)?
        } else {
            Box::new(socket)
        };
        let negotiate =
            |principal: &String| Session::negotiate(&mut stream, principal, &endpoint.host);
        let sasl = address.principal.as_ref().map(negotiate).transpose()?;
        let stream = BufReader::with_capacity(64 << 10, stream);
        Ok(Self {
            stream,
            protocol: address.protocol,
            framed: address.framed,
            sasl,
            patience_seconds,
        })
    }

    /// Sends a call and waits for its reply. After an error the link is of no more use.
    pub fn exchange(&mut self, call: &[u8]) -> Result<Reply> {
        let reply = if let Some(sasl) = &mut self.sasl {
            write_frame(self.stream.get_mut(), &[], &sasl.wrap(call)?)?;
            self.protocol
                .read_reply(&mut sasl.unwrap(read_frame(&mut self.stream)?)?.as_slice())?
        } else if self.framed {
            write_frame(self.stream.get_mut(), &[], call)?;
            self.protocol
                .read_reply(&mut read_frame(&mut self.stream)?.as_slice())?
        } else {
            self.stream
                .get_mut()
                .write_all(call)
                .and_then(|()| self.stream.get_mut().flush())
                .map_err(failure)?;
            self.protocol.read_reply(&mut self.stream)?
        };
        self.patience_seconds.store(CALL_SECONDS, Ordering::Relaxed);
        Ok(reply)
    }
}

pub fn write_frame(out: &mut dyn Write, prefix: &[u8], body: &[u8]) -> Result<()> {
    let frame = [prefix, &(body.len() as u32).to_be_bytes(), body].concat();
    out.write_all(&frame)
        .and_then(|()| out.flush())
        .map_err(failure)
}

pub fn read_frame(input: &mut dyn Read) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    fill(input, &mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_BYTES {
        return Err(
            Error::failed(format!("a frame is over {} MB", MAX_BYTES >> 20)).with_code(TOO_LARGE),
        );
    }
    let mut body = vec![0; length];
    fill(input, &mut body).map(|()| body)
}

pub fn connect(endpoint: &Endpoint, timeout: Duration) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("its name has no address"));
    for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

fn secure(address: &Address, endpoint: &Endpoint, mut socket: Socket) -> Result<Box<dyn Stream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(match &address.ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| {
                Error::failed(format!(
                    "cannot read the certificates in {}: {error}",
                    path.display()
                ))
            })?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let refused = |error: &dyn std::fmt::Display| {
        Error::failed(format!("TLS failed: {error}")).with_help(
            "add ?ca_file=PATH to the URL, with the server's authority in PEM, and use its certificate's host",
        )
    };
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let config = config
        .with_safe_default_protocol_versions()
        .map_err(|error| refused(&error))?;
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let name = ServerName::try_from(endpoint.host.clone()).map_err(|error| refused(&error))?;
    let mut session =
        rustls::ClientConnection::new(Arc::new(config), name).map_err(|error| refused(&error))?;
    while session.is_handshaking() {
        session
            .complete_io(&mut socket)
            .map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => refused(&error),
                io::ErrorKind::UnexpectedEof => Error::transient("the connection was closed"),
                _ => failure(error),
            })?;
    }
    Ok(Box::new(rustls::StreamOwned::new(session, socket)))
}

struct Socket {
    socket: TcpStream,
    stop: Stop,
    patience_seconds: Arc<AtomicU64>,
}

impl Socket {
    fn patiently(
        &mut self,
        mut attempt: impl FnMut(&mut TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        let (started, seconds) = (
            Instant::now(),
            self.patience_seconds.load(Ordering::Relaxed),
        );
        loop {
            match attempt(&mut self.socket) {
                Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => {}
                outcome => {
                    return outcome
                        .map_err(|error| io::Error::other(Error::transient(error.to_string())));
                }
            }
            self.stop.check().map_err(io::Error::other)?;
            if started.elapsed().as_secs() >= seconds {
                return Err(io::Error::other(Error::transient(format!(
                    "there was no answer for {seconds} s"
                ))));
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
