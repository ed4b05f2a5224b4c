//! The stream of a walsender.

use std::time::{Duration, Instant, SystemTime};

use txferry_core::{Error, Result};

use crate::Conn;
use crate::message::{self, Fields, unexpected};

/// One call of `receive` reads about this much at most.
const RECEIVE_BYTES: usize = 4 << 20;
/// From 1970 to 2000, where the server's clock starts.
const SERVER_EPOCH: Duration = Duration::from_secs(946_684_800);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replication<'a> {
    Data {
        lsn: u64,
        wal_end: u64,
        bytes: &'a [u8],
    },
    Keepalive {
        wal_end: u64,
        reply: bool,
    },
}

impl<'a> Replication<'a> {
    #[inline]
    fn decode(body: &'a [u8]) -> Result<Self> {
        let mut fields = Fields(body);
        match fields.array()? {
            [b'w'] => {
                let (lsn, wal_end, _sent_at) = (fields.u64()?, fields.u64()?, fields.u64()?);
                Ok(Replication::Data {
                    lsn,
                    wal_end,
                    bytes: fields.0,
                })
            }
            [b'k'] => {
                let (wal_end, _sent_at) = (fields.u64()?, fields.u64()?);
                Ok(Replication::Keepalive {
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
        self.exchange(|conn| {
            let frame = conn.next()?;
            match frame.tag {
                b'W' => Ok(Ok(())),
                b'E' => Ok(Err(
                    conn.end_with(message::server_error(conn.wire.body(&frame)))
                )),
                tag => Err(unexpected(tag)),
            }
        })??;
        self.streaming = true;
        Ok(())
    }

    /// Waits up to `timeout` for data, hands over each complete message that the socket holds, and
    /// returns the number of bytes read. After a stop, `send_status` and `end_copy_both` still
    /// work.
    pub fn receive(
        &mut self,
        timeout: Duration,
        mut each: impl FnMut(Replication<'_>) -> Result<()>,
    ) -> Result<usize> {
        if !self.streaming {
            return Err(Error::failed(
                "the connection is not in a replication stream",
            ));
        }
        // Some may have been read along with the start of the stream, or during a write.
        let mut total = self.hand_over(&mut each)?;
        while total < RECEIVE_BYTES {
            let read = if total == 0 {
                self.wire.fill(Instant::now().checked_add(timeout))
            } else {
                self.wire.read()
            };
            match read? {
                0 => break,
                count => total += count,
            }
            self.hand_over(&mut each)?;
        }
        Ok(total)
    }

    fn hand_over(&mut self, each: &mut impl FnMut(Replication<'_>) -> Result<()>) -> Result<usize> {
        let mut bytes = 0;
        while let Some(frame) = self.wire.take()? {
            let body = self.wire.body(&frame);
            if frame.tag == b'd' {
                bytes += body.len();
                each(Replication::decode(body)?)?;
            } else if self.exchange(|conn| conn.note(&frame))? {
                return match frame.tag {
                    b'E' => Err(self.end_with(message::server_error(self.wire.body(&frame)))),
                    _ => self.exchange(|_| {
                        Err(Error::transient("the server ended the replication stream"))
                    }),
                };
            }
        }
        Ok(bytes)
    }

    fn end_with(&mut self, error: Error) -> Error {
        self.streaming = false;
        self.exchange(Conn::drain).ok();
        error
    }

    /// Tells the server how far the stream has been received, and how far it may be discarded.
    pub fn send_status(&mut self, received: u64, flushed: u64, ask_reply: bool) -> Result<()> {
        let now = (SystemTime::UNIX_EPOCH + SERVER_EPOCH)
            .elapsed()
            .unwrap_or_default()
            .as_micros() as u64;
        let [received, flushed, now] = [received, flushed, now].map(u64::to_be_bytes);
        self.exchange(|conn| {
            conn.wire.send(
                b'd',
                &[
                    b"r",
                    &received,
                    &flushed,
                    &flushed,
                    &now,
                    &[u8::from(ask_reply)],
                ],
            )?;
            conn.wire.flush()
        })
    }

    /// Ends the stream and discards what was on its way. On success the server has released the
    /// slot.
    pub fn end_copy_both(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.streaming) {
            return Ok(());
        }
        self.exchange(|conn| conn.wire.send(b'c', &[]).and_then(|()| conn.drain()))
    }

    /// Sets `SO_RCVBUF`. The system may grant less.
    pub fn set_receive_buffer(&mut self, bytes: usize) {
        if let Err(error) = self.wire.socket.set_recv_buffer_size(bytes) {
            tracing::debug!("cannot size the socket's buffer: {error}");
        }
    }
}
