//! Gathers the COPY data of one range into chunks, and sends them to the target.

use txferry_core::{Result, Stop};
use txferry_pgwire::Conn;

use super::CHUNK_BYTES;
use crate::sync::meter::RangeMeter;

pub struct RangeWriter<'a, 'm> {
    conn: &'a mut Conn,
    meter: &'a mut RangeMeter<'m>,
    stop: &'a Stop,
    /// These go with the first chunk, so that an unreadable range starts no COPY.
    unsent_statements: Vec<String>,
    chunk: Vec<u8>,
    rows_in_chunk: u64,
}

impl<'a, 'm> RangeWriter<'a, 'm> {
    /// The last of the `opening` statements is the COPY.
    pub fn new(
        conn: &'a mut Conn,
        meter: &'a mut RangeMeter<'m>,
        stop: &'a Stop,
        opening: Vec<String>,
    ) -> Self {
        Self {
            conn,
            meter,
            stop,
            unsent_statements: opening,
            chunk: Vec::new(),
            rows_in_chunk: 0,
        }
    }

    pub fn write(&mut self, data: &[u8], rows: u64) -> Result<()> {
        self.chunk.extend_from_slice(data);
        self.rows_in_chunk += rows;
        if self.chunk.len() >= CHUNK_BYTES {
            self.send_chunk()?;
        }
        Ok(())
    }

    /// Ends the COPY, without waiting for its answer.
    pub fn end(mut self) -> Result<()> {
        self.send_chunk()?;
        self.conn.queue_copy_done()
    }

    fn send_chunk(&mut self) -> Result<()> {
        for statement in self.unsent_statements.drain(..) {
            self.conn.queue(&statement, &[])?;
        }
        self.meter
            .add(self.chunk.len(), self.rows_in_chunk, self.stop)?;
        self.conn.queue_copy_data(&self.chunk)?;
        self.chunk.clear();
        self.rows_in_chunk = 0;
        Ok(())
    }
}
