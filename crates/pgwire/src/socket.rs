//! Opening a nonblocking socket, and waiting on one without missing a stop or a deadline.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use txferry_core::{Error, Result, Stop};

use crate::conninfo::{Host, Tcp};

const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// What ends a wait early.
#[derive(Clone, Default)]
pub(crate) struct Patience {
    pub stop: Stop,
    pub deadline: Option<Instant>,
}

impl Patience {
    /// Waits so long, whether or not the job is stopping.
    pub fn at_most(duration: Duration) -> Self {
        Patience {
            stop: Stop::default(),
            deadline: Instant::now().checked_add(duration),
        }
    }

    fn check(&self) -> Result<()> {
        self.stop.check()?;
        match self.deadline {
            Some(deadline) if Instant::now() >= deadline => {
                Err(Error::transient("the server did not answer in time"))
            }
            _ => Ok(()),
        }
    }

    /// Waits for one of `events`, and says whether it came before `until`.
    pub fn wait(&self, socket: &Socket, events: PollFlags, until: Option<Instant>) -> Result<bool> {
        let mut heard_at = Instant::now();
        loop {
            self.check()?;
            let left = until.map_or(Duration::MAX, |until| {
                until.saturating_duration_since(Instant::now())
            });
            let timeout = Timespec {
                tv_sec: 0,
                tv_nsec: left.min(STOP_CHECK_INTERVAL).subsec_nanos().into(),
            };
            match poll(&mut [PollFd::new(socket, events)], Some(&timeout)) {
                Ok(0) if left <= STOP_CHECK_INTERVAL => return Ok(false),
                Ok(0) | Err(Errno::INTR) => allow_for_a_busy_peer(socket, &mut heard_at),
                Ok(_) => return Ok(true),
                Err(errno) => return Err(network_error(errno.into())),
            }
        }
    }
}

/// The kernel's `TCP_USER_TIMEOUT` is for a peer that has vanished. But it also ends a connection
/// whose peer reads nothing for that long, as a server does while it builds an index or waits for a
/// lock. So well before then, the timeout is lifted if the peer still accepts connections. The
/// keepalives and the kernel's limit on retransmissions then bound the wait for a peer that dies.
#[cfg(target_os = "linux")]
fn allow_for_a_busy_peer(socket: &Socket, heard_at: &mut Instant) {
    const KNOCK_PATIENCE: Duration = Duration::from_secs(2);
    let Ok(Some(timeout)) = socket.tcp_user_timeout() else {
        return;
    };
    if heard_at.elapsed() < timeout / 4 {
        return;
    }
    let knock = socket.peer_addr().and_then(|peer| {
        Socket::new(peer.domain(), Type::STREAM, None)?.connect_timeout(&peer, KNOCK_PATIENCE)
    });
    if knock.is_ok() {
        socket.set_tcp_user_timeout(None).ok();
    }
    *heard_at = Instant::now();
}

#[cfg(not(target_os = "linux"))]
fn allow_for_a_busy_peer(_: &Socket, _: &mut Instant) {}

fn network_error(error: io::Error) -> Error {
    Error::transient(error.to_string())
}

/// The addresses to try for a host.
pub(crate) fn resolve(host: &Host, patience: &Patience) -> Result<Vec<SockAddr>> {
    if let Some(path) = host.socket_path() {
        let address = SockAddr::unix(path).map_err(|error| Error::failed(error.to_string()))?;
        return Ok(vec![address]);
    }
    if let Some(address) = host.address.or_else(|| host.name.parse::<IpAddr>().ok()) {
        return Ok(vec![SocketAddr::new(address, host.port).into()]);
    }
    // The system's resolver cannot be interrupted, so it gets a thread that can be left behind.
    let (sender, receiver) = mpsc::channel();
    let query = (host.name.clone(), host.port);
    std::thread::Builder::new()
        .spawn(move || sender.send(query.to_socket_addrs()))
        .map_err(network_error)?;
    loop {
        match receiver.recv_timeout(STOP_CHECK_INTERVAL) {
            Ok(found) => return Ok(found.map_err(network_error)?.map(SockAddr::from).collect()),
            Err(RecvTimeoutError::Timeout) => patience.check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::transient("the host's name was not resolved"));
            }
        }
    }
}

/// Opens a nonblocking socket.
pub(crate) fn connect(address: &SockAddr, tcp: &Tcp, patience: &Patience) -> Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None).map_err(network_error)?;
    socket.set_nonblocking(true).map_err(network_error)?;
    if address.domain() == Domain::UNIX {
        // The default holds less than one flush. The system may grant less than this, which is only
        // slower.
        socket.set_send_buffer_size(4 << 20).ok();
    } else {
        tune(&socket, tcp).map_err(network_error)?;
    }
    match socket.connect(address) {
        Ok(()) => Ok(socket),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => {
            patience.wait(&socket, PollFlags::OUT, None)?;
            match socket.take_error().map_err(network_error)? {
                Some(error) => Err(network_error(error)),
                None => Ok(socket),
            }
        }
        Err(error) => Err(network_error(error)),
    }
}

/// Makes a TCP socket send at once, and notice a dead peer.
fn tune(socket: &Socket, tcp: &Tcp) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    if tcp.keepalives {
        let keepalive = TcpKeepalive::new()
            .with_time(tcp.idle)
            .with_interval(tcp.interval)
            .with_retries(tcp.count);
        socket.set_tcp_keepalive(&keepalive)?;
    }
    // Some sandboxed kernels lack this option; keepalives still find a dead peer there.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(tcp.user_timeout)).ok();
    Ok(())
}
