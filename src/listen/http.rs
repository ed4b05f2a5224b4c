//! As much HTTP as a monitor and a browser need: one GET for each connection, with every size and
//! wait bounded.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// The page can load nothing from elsewhere, and run no script that a name might smuggle in.
const HEADERS: &str = "\
    Connection: close\r\n\
    Cache-Control: no-store\r\n\
    Allow: GET, HEAD\r\n\
    X-Content-Type-Options: nosniff\r\n\
    Content-Security-Policy: default-src 'self'; img-src data:; frame-ancestors 'none'\r\n";

pub struct Response {
    status: &'static str,
    media_type: &'static str,
    body: String,
}

impl Response {
    pub fn ok(media_type: &'static str, body: impl Into<String>) -> Self {
        Response {
            status: "200 OK",
            media_type,
            body: body.into(),
        }
    }

    /// One line of text.
    pub fn plain(status: &'static str, line: &str) -> Self {
        Response {
            status,
            media_type: "text/plain",
            body: format!("{line}\n"),
        }
    }

    /// The status line and the headers.
    fn head(&self) -> String {
        format!(
            "HTTP/1.1 {}\r\n{HEADERS}Content-Type: {}; charset=utf-8\r\nContent-Length: {}\r\n\r\n",
            self.status,
            self.media_type,
            self.body.len()
        )
    }
}

/// Answers each request, on a thread of its own, with what `answer` gives for its path.
pub fn serve(listener: &TcpListener, answer: &(dyn Fn(&str) -> Response + Sync)) {
    let address = listener.local_addr();
    let site = &Site {
        is_on_loopback: address.is_ok_and(|address| address.ip().is_loopback()),
        answer,
    };
    let open = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                std::thread::sleep(PAUSE_AFTER_ERROR);
                continue;
            };
            // Only this thread raises the count, so it cannot pass the limit.
            if open.load(Ordering::SeqCst) >= MAX_CONNECTIONS {
                continue;
            }
            open.fetch_add(1, Ordering::SeqCst);
            let spawned = std::thread::Builder::new().spawn_scoped(scope, move || {
                site.converse(stream).ok();
                open.fetch_sub(1, Ordering::SeqCst);
            });
            if spawned.is_err() {
                open.fetch_sub(1, Ordering::SeqCst);
            }
        }
    });
}

/// What is served, and where.
struct Site<'a> {
    is_on_loopback: bool,
    answer: &'a (dyn Fn(&str) -> Response + Sync),
}

impl Site<'_> {
    /// Reads one request, and writes its response.
    fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        let mut buffer = vec![0; MAX_REQUEST_BYTES];
        let mut filled = 0;
        let response = loop {
            // A timeout of zero is an error, which ends a request that takes too long.
            stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
            let count = stream.read(&mut buffer[filled..])?;
            filled += count;
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&buffer[..filled]) {
                Ok(httparse::Status::Partial) if count > 0 => {}
                Ok(httparse::Status::Complete(_)) => break self.respond(&request),
                _ => break Response::plain("400 Bad Request", "this port speaks plain HTTP"),
            }
        };
        let mut text = response.head();
        if !buffer.starts_with(b"HEAD ") {
            text += &response.body;
        }
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.write_all(text.as_bytes())
    }

    fn respond(&self, request: &httparse::Request<'_, '_>) -> Response {
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return Response::plain("405 Method Not Allowed", "everything here is read-only");
        }
        let mut headers = request.headers.iter();
        let host = headers.find(|header| header.name.eq_ignore_ascii_case("host"));
        if self.is_on_loopback
            && let Some(host) = host
            && !is_direct(&String::from_utf8_lossy(host.value))
        {
            let line = "on loopback, ask for localhost or an IP address";
            return Response::plain("403 Forbidden", line);
        }
        let path = request.path.and_then(|path| path.split('?').next());
        (self.answer)(path.unwrap_or("/"))
    }
}

/// Whether a `Host` header is an IP address or `localhost`. Other names are refused on loopback,
/// because a web site can point its own name there, and so read this port through a visitor's
/// browser.
fn is_direct(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or(host);
    host.starts_with('[')
        || name.eq_ignore_ascii_case("localhost")
        || name.parse::<IpAddr>().is_ok()
}
