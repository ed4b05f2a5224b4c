//! A network between txferry and one server on loopback, which fails when it is told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Proxy {
    port: u16,
    server_port: u16,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    /// Bytes until the next cut. None is due unless this is positive.
    fuse: AtomicI64,
    cuts: AtomicUsize,
    /// The next answer to a request that holds these bytes is lost, with its connection.
    doomed_request: Mutex<Option<Vec<u8>>>,
    stalled: AtomicBool,
    drops_parameters: AtomicBool,
    closed: AtomicBool,
    links: Mutex<Vec<Arc<Link>>>,
}

#[derive(Debug)]
struct Link {
    client: TcpStream,
    server: TcpStream,
    /// The server has gone, and the client learns it only when it next sends.
    half_open: AtomicBool,
    doomed: AtomicBool,
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        Self::with_delay(server_port, Duration::ZERO)
    }

    /// Each byte takes this long in either direction.
    pub fn with_delay(server_port: u16, delay: Duration) -> Self {
        let (listener, shared) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            Arc::<Shared>::default(),
        );
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            server_port,
            shared: shared.clone(),
        };
        std::thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.closed.load(SeqCst))
            {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else {
                    continue;
                };
                let link = Arc::new(Link {
                    client,
                    server,
                    half_open: false.into(),
                    doomed: false.into(),
                });
                shared.links.lock().unwrap().push(link.clone());
                for is_request in [true, false] {
                    let (shared, link) = (shared.clone(), link.clone());
                    std::thread::spawn(move || shared.carry(&link, is_request, delay));
                }
            }
        });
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
        self.shared.fuse.store(bytes as i64, SeqCst);
    }

    /// Lets the next request that holds these bytes through, and cuts its connection in place of
    /// the answer.
    pub fn lose_answer_to(&self, request: &[u8]) {
        *self.shared.doomed_request.lock().unwrap() = Some(request.to_vec());
    }

    /// How many connections have been cut in those two ways.
    pub fn cuts(&self) -> usize {
        self.shared.cuts.load(SeqCst)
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
        for link in self.shared.links.lock().unwrap().iter() {
            link.half_open.store(true, SeqCst);
            let _ = link.server.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    fn carry(&self, link: &Arc<Link>, is_request: bool, delay: Duration) {
        let (from, mut to) = if is_request {
            (&link.client, &link.server)
        } else {
            (&link.server, &link.client)
        };
        let _ = to.set_nodelay(true);
        let mut edits_next = is_request && self.drops_parameters.load(SeqCst);
        for (sent_at, mut buffer) in arrivals(from.try_clone().unwrap()) {
            if std::mem::take(&mut edits_next) {
                buffer = with_few_parameters(&buffer);
            }
            let length = buffer.len();
            std::thread::sleep(delay.saturating_sub(sent_at.elapsed()));
            while self.stalled.load(SeqCst) && !self.closed.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(10));
            }
            let holds = |wanted: &mut Vec<u8>| {
                is_request && buffer.windows(wanted.len()).any(|part| part == wanted)
            };
            if self.doomed_request.lock().unwrap().take_if(holds).is_some() {
                link.doomed.store(true, SeqCst);
            }
            let cut_at = match self.fuse.fetch_sub(length as i64, SeqCst) {
                _ if !is_request && link.doomed.load(SeqCst) => Some(0),
                left => usize::try_from(left)
                    .ok()
                    .filter(|left| (1..=length).contains(left)),
            };
            if to.write_all(&buffer[..cut_at.unwrap_or(length)]).is_err() || cut_at.is_some() {
                self.cuts.fetch_add(cut_at.is_some().into(), SeqCst);
                break;
            }
        }
        if is_request || !link.half_open.load(SeqCst) {
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            self.links
                .lock()
                .unwrap()
                .retain(|other| !Arc::ptr_eq(other, link));
        }
    }
}

fn with_few_parameters(startup: &[u8]) -> Vec<u8> {
    const KEPT: [&[u8]; 4] = [b"user", b"database", b"application_name", b"replication"];
    let words: Vec<&[u8]> = startup[8..].split(|byte| *byte == 0).collect();
    let kept = words.chunks_exact(2).filter(|pair| KEPT.contains(&pair[0]));
    let body: Vec<u8> = kept
        .flatten()
        .flat_map(|word| word.iter().copied().chain([0]))
        .collect();
    [
        &(body.len() as u32 + 9).to_be_bytes(),
        &startup[4..8],
        &body,
        b"\0",
    ]
    .concat()
}

/// What a socket receives, with the time. It is read ahead, so that a delay does not slow the flow.
fn arrivals(mut socket: TcpStream) -> mpsc::Receiver<(Instant, Vec<u8>)> {
    let (sender, receiver) = mpsc::sync_channel(1024);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = socket.read(&mut buffer)
            && sender
                .send((Instant::now(), buffer[..length].to_vec()))
                .is_ok()
        {}
    });
    receiver
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
