//! Buffered messages over a socket, with or without TLS.
//!
//! A write that would block reads meanwhile, so the two ends can never wait for each other. A
//! message that is taken stays in place, and can be borrowed, until the next read.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::time::Instant;

use rustix::event::PollFlags;
use rustls::ClientConnection;
use socket2::Socket;
use txferry_core::{Error, Result};

use crate::error::lost;
use crate::message::server_error;
use crate::socket::Patience;
use crate::tag::backend;

const HEADER_BYTES: usize = 5;
const SMALLEST_READ_BUFFER: usize = 16 << 10;
const USUAL_READ_BUFFER: usize = 512 << 10;
/// Holds the largest message, or all the answers to a pipeline.
const LARGEST_READ_BUFFER: usize = (1 << 30) + USUAL_READ_BUFFER;
const FLUSH_BYTES: usize = 256 << 10;
/// A slice this long is written from where it lies.
const UNCOPIED_BYTES: usize = 64 << 10;

/// A message in the read buffer.
pub(crate) struct Message {
    pub tag: u8,
    body: Range<usize>,
}

/// A socket, with a buffer for each direction.
pub(crate) struct Wire {
    pub socket: Socket,
    pub tls: Option<Box<ClientConnection>>,
    pub patience: Patience,
    input: Vec<u8>,
    /// The part of `input` that has been read from the socket, and not yet taken.
    unread: Range<usize>,
    output: Vec<u8>,
}

impl Wire {
    pub fn new(socket: Socket, patience: Patience) -> Self {
        Wire {
            socket,
            tls: None,
            patience,
            input: vec![0; SMALLEST_READ_BUFFER],
            unread: 0..0,
            output: Vec::new(),
        }
    }

    /// Buffers a message made of these parts.
    pub fn send(&mut self, tag: u8, parts: &[&[u8]]) -> Result<()> {
        self.begin(tag, parts.iter().map(|part| part.len()).sum())?;
        for part in parts {
            self.put(part)?;
        }
        Ok(())
    }

    /// Buffers the header of a message whose body follows through `put`.
    pub fn begin(&mut self, tag: u8, body_bytes: usize) -> Result<()> {
        let length = i32::try_from(body_bytes + 4)
            .map_err(|_| Error::failed("a message to the server passes 2 GB"))?;
        self.output.push(tag);
        self.put(&length.to_be_bytes())
    }

    /// Buffers bytes, and writes the buffer out if it has grown large.
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() >= UNCOPIED_BYTES {
            self.flush()?;
            return self.write_all(bytes);
        }
        self.output.extend_from_slice(bytes);
        if self.output.len() >= FLUSH_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes all that is buffered.
    pub fn flush(&mut self) -> Result<()> {
        let mut output = std::mem::take(&mut self.output);
        let written = self.write_all(&output);
        output.clear();
        self.output = output;
        written
    }

    fn write_all(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() || self.tls.as_ref().is_some_and(|tls| tls.wants_write()) {
            let written = match &mut self.tls {
                Some(tls) if tls.wants_write() => tls.write_tls(&mut self.socket).map(|_| 0),
                Some(tls) => tls.writer().write(bytes),
                None => self.socket.write(bytes),
            };
            match written {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.patience
                        .wait(&self.socket, PollFlags::IN | PollFlags::OUT, None)?;
                    if let Err(error) = self.read() {
                        return Err(self.closing_error().unwrap_or(error));
                    }
                }
                Err(error) => return Err(self.closing_error().unwrap_or_else(|| lost(&error))),
            }
        }
        Ok(())
    }

    /// The reason that the server gave before it closed the connection.
    fn closing_error(&mut self) -> Option<Error> {
        loop {
            match self.take().ok()? {
                Some(message) if message.tag == backend::ERROR_RESPONSE => {
                    return Some(server_error(self.body(&message)));
                }
                Some(_) => {}
                None if self.read().ok()? == 0 => return None,
                None => {}
            }
        }
    }

    /// The next message, if all of it has been read.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Message>> {
        let Some((tag, length)) = self.header() else {
            return Ok(None);
        };
        if !(HEADER_BYTES..LARGEST_READ_BUFFER).contains(&length) {
            return Err(Error::failed(
                "the server does not speak PostgreSQL's protocol",
            ));
        }
        if self.unread.len() < length {
            return Ok(None);
        }
        let start = self.unread.start;
        self.unread.start += length;
        Ok(Some(Message {
            tag,
            body: start + HEADER_BYTES..start + length,
        }))
    }

    /// The type and whole length of the next message.
    #[inline]
    pub fn header(&self) -> Option<(u8, usize)> {
        let [tag, length @ ..] = *self.input[self.unread.clone()].first_chunk::<HEADER_BYTES>()?;
        Some((tag, u32::from_be_bytes(length) as usize + 1))
    }

    #[inline]
    pub fn body(&self, message: &Message) -> &[u8] {
        &self.input[message.body.clone()]
    }

    /// Waits for the next message.
    #[inline]
    pub fn next(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            self.fill(None)?;
        }
    }

    /// Waits for more bytes, and says how many came. Only reaching `until` gives 0.
    pub fn fill(&mut self, until: Option<Instant>) -> Result<usize> {
        self.patience.stop.check()?;
        loop {
            let count = self.read()?;
            if count > 0 || !self.patience.wait(&self.socket, PollFlags::IN, until)? {
                return Ok(count);
            }
        }
    }

    /// Reads without waiting, and says how many bytes came.
    pub fn read(&mut self) -> Result<usize> {
        self.make_room()?;
        let room = &mut self.input[self.unread.end..];
        let read = match &mut self.tls {
            Some(tls) => read_tls(tls, &mut self.socket, room),
            None => self.socket.read(room),
        };
        match read {
            Ok(0) => Err(lost(&ErrorKind::UnexpectedEof.into())),
            Ok(count) => {
                self.unread.end += count;
                Ok(count)
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(0)
            }
            Err(error) => Err(lost(&error)),
        }
    }

    /// Moves the unread bytes to the front of the buffer. The buffer grows when a read has filled
    /// it, and shrinks once a giant message has gone.
    fn make_room(&mut self) -> Result<()> {
        let size = self.input.len();
        let held = self.unread.len();
        let was_filled = self.unread.end == size;
        if self.unread.start > 0 {
            self.input.copy_within(self.unread.clone(), 0);
            self.unread = 0..held;
        }
        let next_message = self.header().map_or(0, |(_, length)| length);
        if held == size {
            let wanted = if next_message > size {
                (size * 4).min(next_message + HEADER_BYTES)
            } else {
                size * 2
            };
            if size >= LARGEST_READ_BUFFER {
                return Err(Error::failed(
                    "the server sent more than 1 GB of answers at once",
                ));
            }
            self.resize(wanted.min(LARGEST_READ_BUFFER));
        } else if size > 4 * USUAL_READ_BUFFER && held.max(next_message) < USUAL_READ_BUFFER {
            self.input.truncate(USUAL_READ_BUFFER);
            self.input.shrink_to_fit();
        } else if was_filled && size < USUAL_READ_BUFFER {
            self.resize(USUAL_READ_BUFFER.min(size * 4));
        }
        Ok(())
    }

    fn resize(&mut self, size: usize) {
        self.input.reserve_exact(size - self.input.len());
        self.input.resize(size, 0);
    }
}

/// Decrypts as much as the socket holds and `room` takes.
fn read_tls(tls: &mut ClientConnection, socket: &mut Socket, room: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < room.len() {
        let step = match tls.reader().read(&mut room[filled..]) {
            Ok(0) => break,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                receive_records(tls, socket).map(|()| 0)
            }
            other => other,
        };
        match step {
            Ok(count) => filled += count,
            // What came before the error goes first. The next read meets the error again.
            Err(_) if filled > 0 => break,
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// Reads what the socket holds, and decrypts it into TLS's own buffer.
fn receive_records(tls: &mut ClientConnection, socket: &mut Socket) -> io::Result<()> {
    tls.read_tls(socket)?;
    tls.process_new_packets()
        .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
    Ok(())
}
