//! Pipelines that are sent before the answers to earlier ones have come.
//!
//! Whoever sends one has gone on as if it had succeeded. So its failure breaks the connection, and
//! every call that waits for an answer first hears how those before it have ended.

use txferry_core::{ErrorKind, Result};

use super::{Addressee, Conn};
use crate::message;
use crate::tag::backend;
use crate::wire::Message;

/// The [`Error::code`](txferry_core::Error::code) of a pipeline that was sent ahead, and refused.
pub const FAILED_AHEAD: &str = "failed ahead";

impl Conn {
    /// As [`Conn::finish`], without waiting. The statements' results are thrown away.
    pub fn send_ahead(&mut self) -> Result<()> {
        self.pipeline.forget_statements();
        self.unanswered += 1;
        self.exchange(Conn::send_sync)
    }

    /// Takes the answers that have come, and waits until at most so many pipelines that were sent
    /// ahead lack theirs. Returns how many do.
    pub fn await_answers(&mut self, at_most: usize) -> Result<usize> {
        if self.unanswered == 0 {
            return Ok(0);
        }
        self.exchange(|conn| {
            while conn.unanswered > 0 {
                match conn.wire.take()? {
                    Some(message) => conn.hear_ahead(&message)?,
                    None if conn.unanswered > at_most => drop(conn.wire.fill(None)?),
                    None if conn.wire.read()? == 0 => break,
                    None => {}
                }
            }
            Ok(conn.unanswered)
        })
    }

    fn hear_ahead(&mut self, message: &Message) -> Result<()> {
        if self.route(message)? == Addressee::Connection {
            return Ok(());
        }
        match message.tag {
            backend::ERROR_RESPONSE => {
                let error = message::server_error(self.wire.body(message));
                return Err(error
                    .with_kind(ErrorKind::Transient)
                    .with_code(FAILED_AHEAD));
            }
            backend::READY_FOR_QUERY => self.unanswered -= 1,
            _ => {}
        }
        Ok(())
    }
}
