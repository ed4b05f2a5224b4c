//! A network between txferry and one server on loopback, which fails when it is told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A TCP proxy on a free port. It stops accepting connections when it is dropped.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    server_port: u16,
    shared: Arc<Shared>,
}

/// What the test and the proxy's threads share: the faults that are due, and the connections.
#[derive(Debug, Default)]
struct Shared {
    /// How long each byte takes, in either direction.
    delay: Duration,
    /// No cut is due unless this is positive.
    bytes_until_cut: AtomicI64,
    cuts: AtomicUsize,
    bytes_passed: AtomicUsize,
    /// The next answer to a request that holds these bytes is lost, with its connection.
    request_to_lose: Mutex<Option<Vec<u8>>>,
    stalled: AtomicBool,
    drops_parameters: AtomicBool,
    closed: AtomicBool,
    links: Mutex<Vec<Arc<Link>>>,
}

/// One client's connection, and the one to the server that was made for it.
#[derive(Debug)]
struct Link {
    client: TcpStream,
    server: TcpStream,
    /// The server has gone, and the client learns it only when it next sends.
    half_open: AtomicBool,
    /// The connection is cut as soon as the server answers.
    loses_answer: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

impl Proxy {
    /// A proxy for the server on this port of loopback.
    pub fn to(server_port: u16) -> Self {
        Self::with_delay(server_port, Duration::ZERO)
    }

    /// Each byte takes this long in either direction.
    pub fn with_delay(server_port: u16, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared {
            delay,
            ..Shared::default()
        });
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            server_port,
            shared: shared.clone(),
        };
        std::thread::spawn(move || shared.accept(&listener, server_port));
        proxy
    }

    /// A URL of the server, changed to go through this proxy.
    pub fn url(&self, direct: &str) -> String {
        direct.replacen(
            &format!(":{}", self.server_port),
            &format!(":{}", self.port),
            1,
        )
    }

    /// Cuts whichever connection carries the byte that is this far off, at that byte.
    pub fn cut_after(&self, bytes: usize) {
        self.shared.bytes_until_cut.store(bytes as i64, SeqCst);
    }

    /// Lets the next request that holds these bytes through, and cuts its connection in place of
    /// the answer.
    pub fn lose_answer_to(&self, request: &[u8]) {
        *self.shared.request_to_lose.lock() = Some(request.to_vec());
    }

    /// How many connections have been cut in those two ways.
    pub fn cuts(&self) -> usize {
        self.shared.cuts.load(SeqCst)
    }

    /// How much has passed, in both directions together.
    pub fn bytes_passed(&self) -> usize {
        self.shared.bytes_passed.load(SeqCst)
    }

    /// From now on it passes on only the start-up parameters that some hosted services do. Use
    /// `sslmode=disable`.
    pub fn drop_parameters(&self) {
        self.shared.drops_parameters.store(true, SeqCst);
    }

    /// While stalled, connections are accepted and nothing moves on them.
    pub fn set_stalled(&self, stalled: bool) {
        self.shared.stalled.store(stalled, SeqCst);
    }

    /// Ends each present connection at the server, as a reboot does, without telling the client.
    pub fn leave_half_open(&self) {
        for link in self.shared.links.lock().iter() {
            link.half_open.store(true, SeqCst);
            let _ = link.server.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    /// Connects each client to the server, with a thread for each direction.
    fn accept(self: Arc<Self>, listener: &TcpListener, server_port: u16) {
        for client in listener.incoming().flatten() {
            if self.closed.load(SeqCst) {
                return;
            }
            let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else {
                continue;
            };
            let link = Arc::new(Link {
                client,
                server,
                half_open: false.into(),
                loses_answer: false.into(),
            });
            self.links.lock().push(link.clone());
            for direction in [Direction::ToServer, Direction::ToClient] {
                let shared = self.clone();
                let link = link.clone();
                std::thread::spawn(move || shared.forward(&link, direction));
            }
        }
    }

    /// Passes bytes on in one direction, until the connection ends or is cut.
    fn forward(&self, link: &Arc<Link>, direction: Direction) {
        let (from, mut to) = match direction {
            Direction::ToServer => (&link.client, &link.server),
            Direction::ToClient => (&link.server, &link.client),
        };
        let _ = to.set_nodelay(true);
        let edits_startup = direction == Direction::ToServer && self.drops_parameters.load(SeqCst);
        let arrivals = arrivals(from.try_clone().unwrap());
        for (number, (sent_at, mut bytes)) in arrivals.into_iter().enumerate() {
            if number == 0 && edits_startup {
                bytes = with_few_parameters(&bytes);
            }
            std::thread::sleep(self.delay.saturating_sub(sent_at.elapsed()));
            while self.stalled.load(SeqCst) && !self.closed.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(10));
            }
            if direction == Direction::ToServer {
                self.watch_for_request_to_lose(link, &bytes);
            }
            if let Some(length) = self.cut_point(link, direction, bytes.len()) {
                let _ = to.write_all(&bytes[..length]);
                self.cuts.fetch_add(1, SeqCst);
                break;
            }
            self.bytes_passed.fetch_add(bytes.len(), SeqCst);
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        // The client of a half-open connection must not be told that the server has gone.
        if direction == Direction::ToClient && link.half_open.load(SeqCst) {
            return;
        }
        let _ = from.shutdown(Shutdown::Both);
        let _ = to.shutdown(Shutdown::Both);
        self.links.lock().retain(|other| !Arc::ptr_eq(other, link));
    }

    fn watch_for_request_to_lose(&self, link: &Link, request: &[u8]) {
        let mut to_lose = self.request_to_lose.lock();
        if let Some(wanted) = to_lose.as_deref()
            && request.windows(wanted.len()).any(|part| part == wanted)
        {
            *to_lose = None;
            link.loses_answer.store(true, SeqCst);
        }
    }

    /// Counts `length` bytes towards the next cut. If the connection is to be cut now, gives how
    /// many of them pass first.
    fn cut_point(&self, link: &Link, direction: Direction, length: usize) -> Option<usize> {
        let left = self.bytes_until_cut.fetch_sub(length as i64, SeqCst);
        if direction == Direction::ToClient && link.loses_answer.load(SeqCst) {
            return Some(0);
        }
        usize::try_from(left)
            .ok()
            .filter(|left| (1..=length).contains(left))
    }
}

/// PostgreSQL's start-up message, with only the parameters that some hosted services pass on.
fn with_few_parameters(startup: &[u8]) -> Vec<u8> {
    const KEPT: [&[u8]; 4] = [b"user", b"database", b"application_name", b"replication"];
    // The message is its length, the protocol's version, names and values, and a zero byte.
    let mut body = startup[4..8].to_vec();
    let words: Vec<&[u8]> = startup[8..].split(|byte| *byte == 0).collect();
    for parameter in words.chunks_exact(2) {
        if KEPT.contains(&parameter[0]) {
            for word in parameter {
                body.extend_from_slice(word);
                body.push(0);
            }
        }
    }
    body.push(0);
    let length = body.len() as u32 + 4;
    [&length.to_be_bytes()[..], &body].concat()
}

/// What a socket receives, with the time. It is read ahead, so that a delay does not slow the flow.
fn arrivals(mut socket: TcpStream) -> mpsc::Receiver<(Instant, Vec<u8>)> {
    let (sender, receiver) = mpsc::sync_channel(1024);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = socket.read(&mut buffer) {
            let arrival = (Instant::now(), buffer[..length].to_vec());
            if sender.send(arrival).is_err() {
                return;
            }
        }
    });
    receiver
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        // This wakes the thread that waits in `accept`, so that it sees the flag.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
