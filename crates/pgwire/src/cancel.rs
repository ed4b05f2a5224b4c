//! Cancelling a connection's statement from another thread.

use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;
use txferry_core::Result;

use crate::conninfo::Tcp;
use crate::socket::{self, Patience};
use crate::wire::Wire;

const CANCEL_REQUEST: i32 = 80_877_102;
const TIMEOUT: Duration = Duration::from_secs(2);

/// What it takes to cancel the statements of one connection.
#[derive(Clone)]
pub struct Canceller {
    pub(crate) address: Arc<SockAddr>,
    /// The body of BackendKeyData: the process id, then the secret.
    pub(crate) key: Vec<u8>,
}

impl Canceller {
    /// Asks the server to cancel whatever the connection is running. As in libpq, nothing says
    /// whether it did.
    pub fn cancel(&self) {
        if let Err(error) = self.request() {
            tracing::debug!("cannot cancel a statement: {error}");
        }
    }

    /// The process id that the server, or a proxy before it, gave with the key.
    pub(crate) fn pid(&self) -> Option<i32> {
        self.key.first_chunk().copied().map(i32::from_be_bytes)
    }

    fn request(&self) -> Result<()> {
        let patience = Patience::at_most(TIMEOUT);
        let socket = socket::connect(&self.address, &Tcp::default(), &patience)?;
        let mut wire = Wire::new(socket, patience);
        let length = 8 + self.key.len() as i32;
        wire.put(&length.to_be_bytes())?;
        wire.put(&CANCEL_REQUEST.to_be_bytes())?;
        wire.put(&self.key)?;
        wire.flush()?;
        // The server hangs up once it has sent the signal, which then cannot hit a later statement.
        wire.fill(None).ok();
        Ok(())
    }
}
