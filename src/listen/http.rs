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
const HEADERS: &str = "Connection: close\r\nCache-Control: no-store\r\nAllow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\n\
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

    pub fn plain(status: &'static str, line: &str) -> Self {
        Response {
            status,
            media_type: "text/plain",
            body: format!("{line}\n"),
        }
    }
}

type Answer<'a> = &'a (dyn Fn(&str) -> Response + Sync);

pub fn serve(listener: &TcpListener, answer: Answer<'_>) {
    let is_private = listener
        .local_addr()
        .is_ok_and(|address| address.ip().is_loopback());
    let open = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                std::thread::sleep(PAUSE_AFTER_ERROR);
                continue;
            };
            let work = move || {
                converse(stream, is_private, answer).ok();
                open.fetch_sub(1, Ordering::SeqCst);
            };
            let has_room = open.fetch_add(1, Ordering::SeqCst) < MAX_CONNECTIONS;
            if !has_room
                || std::thread::Builder::new()
                    .spawn_scoped(scope, work)
                    .is_err()
            {
                open.fetch_sub(1, Ordering::SeqCst);
            }
        }
    });
}

fn converse(mut stream: TcpStream, is_private: bool, answer: Answer<'_>) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    let (mut buffer, mut filled) = (vec![0; MAX_REQUEST_BYTES], 0);
    let Response {
        status,
        media_type,
        body,
    } = loop {
        // A timeout of zero is an error, which ends a request that takes too long.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let count = stream.read(&mut buffer[filled..])?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(httparse::Status::Partial) if count > 0 => {}
            Ok(httparse::Status::Complete(_)) => break respond(&request, is_private, answer),
            _ => break Response::plain("400 Bad Request", "this port speaks plain HTTP"),
        }
    };
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\n{HEADERS}Content-Type: {media_type}; charset=utf-8\r\nContent-Length: {length}\r\n\r\n"
    );
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(
        if buffer.starts_with(b"HEAD ") {
            head
        } else {
            head + &body
        }
        .as_bytes(),
    )
}

fn respond(request: &httparse::Request<'_, '_>, is_private: bool, answer: Answer<'_>) -> Response {
    let host = request
        .headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case("host"));
    if !matches!(request.method, Some("GET" | "HEAD")) {
        Response::plain("405 Method Not Allowed", "everything here is read-only")
    } else if is_private
        && host.is_some_and(|host| !is_direct(&String::from_utf8_lossy(host.value)))
    {
        Response::plain(
            "403 Forbidden",
            "on loopback, ask for localhost or an IP address",
        )
    } else {
        answer(
            request
                .path
                .and_then(|path| path.split('?').next())
                .unwrap_or("/"),
        )
    }
}

/// A web site can point its own name at loopback, and so read this port through a visitor's
/// browser.
fn is_direct(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or(host);
    host.starts_with('[')
        || name.eq_ignore_ascii_case("localhost")
        || name.parse::<IpAddr>().is_ok()
}
