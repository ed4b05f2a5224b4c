//! The stream of a walsender.

use std::time::{Duration, Instant, SystemTime};

use txferry_core::{Error, Result};

use super::{Addressee, Conn};
use crate::message::{self, Fields, unexpected};
use crate::tag::{backend, frontend, stream};
use crate::wire::Message;

/// One call of `receive` reads about this much at most.
const RECEIVE_BYTES: usize = 4 << 20;
/// From 1970 to 2000, where the server's clock starts.
const SERVER_EPOCH: Duration = Duration::from_secs(946_684_800);

/// One message of a replication stream. `wal_end` is how far the server says that its WAL goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamMessage<'a> {
    /// A message of the output plugin.
    Data {
        lsn: u64,
        wal_end: u64,
        bytes: &'a [u8],
    },
    /// With `reply`, the server wants a status soon, and may otherwise end the stream.
    Keepalive { wal_end: u64, reply: bool },
}

impl<'a> StreamMessage<'a> {
    #[inline]
    fn decode(body: &'a [u8]) -> Result<Self> {
        let mut fields = Fields(body);
        match fields.array()? {
            [stream::XLOG_DATA] => {
                let lsn = fields.u64()?;
                let wal_end = fields.u64()?;
                let _sent_at = fields.u64()?;
                Ok(StreamMessage::Data {
                    lsn,
                    wal_end,
                    bytes: fields.0,
                })
            }
            [stream::PRIMARY_KEEPALIVE] => {
                let wal_end = fields.u64()?;
                let _sent_at = fields.u64()?;
                Ok(StreamMessage::Keepalive {
                    wal_end,
                    reply: fields.array()? != [0],
                })
            }
            [tag] => Err(unexpected(tag)),
        }
    }
}

impl Conn {
    /// Runs `START_REPLICATION`.
    pub fn start_copy_both(&mut self, sql: &str) -> Result<()> {
        self.send_query(sql)?;
        let answer = self.exchange(Conn::next)?;
        match answer.tag {
            backend::COPY_BOTH_RESPONSE => {
                self.streaming = true;
                Ok(())
            }
            backend::ERROR_RESPONSE => Err(self.end_with_error(&answer)),
            tag => self.exchange(|_| Err(unexpected(tag))),
        }
    }

    /// Waits up to `timeout` for data, hands over each complete message that the socket holds, and
    /// returns the number of bytes read. After a stop, `send_status` and `end_copy_both` still
    /// work.
    pub fn receive(
        &mut self,
        timeout: Duration,
        mut each: impl FnMut(StreamMessage<'_>) -> Result<()>,
    ) -> Result<usize> {
        if !self.streaming {
            return Err(Error::failed(
                "the connection is not in a replication stream",
            ));
        }
        // Some may have been read along with the start of the stream, or during a write.
        let mut total = self.hand_over(&mut each)?;
        while total < RECEIVE_BYTES {
            let count = if total == 0 {
                self.wire.fill(Instant::now().checked_add(timeout))?
            } else {
                self.wire.read()?
            };
            if count == 0 {
                break;
            }
            total += count;
            self.hand_over(&mut each)?;
        }
        Ok(total)
    }

    /// Hands over the messages that are in the buffer whole, and returns their size in bytes.
    fn hand_over(
        &mut self,
        each: &mut impl FnMut(StreamMessage<'_>) -> Result<()>,
    ) -> Result<usize> {
        let mut bytes = 0;
        while let Some(message) = self.wire.take()? {
            if message.tag == backend::COPY_DATA {
                let body = self.wire.body(&message);
                bytes += body.len();
                each(StreamMessage::decode(body)?)?;
                continue;
            }
            if self.exchange(|conn| conn.route(&message))? == Addressee::Connection {
                continue;
            }
            if message.tag == backend::ERROR_RESPONSE {
                return Err(self.end_with_error(&message));
            }
            let ended = Error::transient("the server ended the replication stream");
            return self.exchange(|_| Err(ended));
        }
        Ok(bytes)
    }

    /// Leaves the stream after an ErrorResponse, and returns the error in it.
    fn end_with_error(&mut self, response: &Message) -> Error {
        let error = message::server_error(self.wire.body(response));
        self.streaming = false;
        // If this fails the connection is broken, which the next call will report.
        self.exchange(Conn::drain).ok();
        error
    }

    /// Tells the server how far the stream has been received, and how far it may be discarded.
    pub fn send_status(&mut self, received: u64, flushed: u64, ask_reply: bool) -> Result<()> {
        let now = (SystemTime::UNIX_EPOCH + SERVER_EPOCH)
            .elapsed()
            .unwrap_or_default()
            .as_micros() as u64;
        let applied = flushed;
        let update: [&[u8]; 6] = [
            &[stream::STANDBY_STATUS_UPDATE],
            &received.to_be_bytes(),
            &flushed.to_be_bytes(),
            &applied.to_be_bytes(),
            &now.to_be_bytes(),
            &[u8::from(ask_reply)],
        ];
        self.exchange(|conn| {
            conn.wire.send(frontend::COPY_DATA, &update)?;
            conn.wire.flush()
        })
    }

    /// Ends the stream and discards what was on its way. On success the server has released the
    /// slot.
    pub fn end_copy_both(&mut self) -> Result<()> {
        if !self.streaming {
            return Ok(());
        }
        self.streaming = false;
        self.exchange(|conn| {
            conn.wire.send(frontend::COPY_DONE, &[])?;
            conn.drain()
        })
    }

    /// Sets `SO_RCVBUF`. The system may grant less.
    pub fn set_receive_buffer(&mut self, bytes: usize) {
        if let Err(error) = self.wire.socket.set_recv_buffer_size(bytes) {
            tracing::debug!("cannot size the socket's buffer: {error}");
        }
    }
}
