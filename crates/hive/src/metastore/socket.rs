//! TCP sockets on which every wait has a bound, and messages that start with their length.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use txferry_core::{Error, Result, Stop};
use txferry_store::failure;

use super::address::Endpoint;
use crate::thrift::wire::{MAX_BYTES, TOO_LARGE, fill};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How often a waiting socket looks whether a stop has been requested.
const POLL: Duration = Duration::from_millis(200);

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// How many seconds a [`Socket`] waits. It is shared, so that it can be changed once the socket
/// lies under other layers.
#[derive(Clone)]
pub struct Timeout(Arc<AtomicU64>);

impl Timeout {
    pub fn new(seconds: u64) -> Self {
        Self(Arc::new(AtomicU64::new(seconds)))
    }

    pub fn set(&self, seconds: u64) {
        self.0.store(seconds, Ordering::Relaxed);
    }

    fn seconds(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A socket whose reads and writes end at a timeout, or when a stop is requested.
pub struct Socket {
    stream: TcpStream,
    stop: Stop,
    timeout: Timeout,
}

impl Socket {
    pub fn open(endpoint: &Endpoint, stop: &Stop, timeout: &Timeout) -> Result<Self> {
        let stream =
            connect(endpoint, POLL).map_err(|error| Error::transient(error.to_string()))?;
        Ok(Self {
            stream,
            stop: stop.clone(),
            timeout: timeout.clone(),
        })
    }

    /// Repeats a read or a write for as long as it would have to wait.
    fn retry(
        &mut self,
        mut attempt: impl FnMut(&mut TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        let transient = |message: String| io::Error::other(Error::transient(message));
        let started = Instant::now();
        let seconds = self.timeout.seconds();
        loop {
            match attempt(&mut self.stream) {
                Ok(bytes) => return Ok(bytes),
                Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => {}
                Err(error) => return Err(transient(error.to_string())),
            }
            self.stop.check().map_err(io::Error::other)?;
            if started.elapsed().as_secs() >= seconds {
                return Err(transient(format!("there was no answer for {seconds} s")));
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|stream| stream.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Connects to the first of a host's addresses that answers. `timeout` bounds each read and write.
pub fn connect(endpoint: &Endpoint, timeout: Duration) -> io::Result<TcpStream> {
    let mut last_error = io::Error::other("its name has no address");
    for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                stream.set_read_timeout(Some(timeout))?;
                stream.set_write_timeout(Some(timeout))?;
                return Ok(stream);
            }
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Sends `prefix`, the length of `body`, and `body`.
pub fn write_frame(out: &mut dyn Write, prefix: &[u8], body: &[u8]) -> Result<()> {
    let frame = [prefix, &(body.len() as u32).to_be_bytes(), body].concat();
    out.write_all(&frame).map_err(failure)?;
    out.flush().map_err(failure)
}

pub fn read_frame(input: &mut dyn Read) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    fill(input, &mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_BYTES {
        let message = format!("a frame is over {} MB", MAX_BYTES >> 20);
        return Err(Error::failed(message).with_code(TOO_LARGE));
    }
    let mut body = vec![0; length];
    fill(input, &mut body)?;
    Ok(body)
}
