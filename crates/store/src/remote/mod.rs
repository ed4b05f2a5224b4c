//! What S3 and HDFS share: one small runtime for their clients, one client for each server, and a
//! bound on each wait.

mod hdfs;
mod s3;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
pub(crate) use s3::S3;
use tokio::runtime::Runtime;
use txferry_core::{Error, Result};

use crate::driver::{Driver, Reader};

/// The longest wait for one request, or for one piece of a file.
const PATIENCE: Duration = Duration::from_secs(300);

/// The driver for a server, made on first use and then shared. `authority` is a bucket, a name
/// service, or a NameNode's host and port.
pub(crate) fn driver(scheme: &str, authority: &str) -> Result<Arc<dyn Driver>> {
    static OPEN: Mutex<BTreeMap<String, Arc<dyn Driver>>> = Mutex::new(BTreeMap::new());
    let is_s3 = scheme.starts_with("s3");
    if authority.contains('@') || (is_s3 && authority.contains(':')) {
        return Err(Error::usage(format!(
            "a {scheme}:// URL must not hold a user, a key or an S3 server's address"
        ))
        .with_help("for S3, set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"));
    }
    let url = format!("{scheme}://{authority}");
    let mut open = OPEN.lock();
    if let Some(driver) = open.get(&url) {
        return Ok(driver.clone());
    }
    let driver: Arc<dyn Driver> = if is_s3 {
        Arc::new(S3::from_environment(authority)?)
    } else {
        Arc::new(hdfs::Hdfs::new(&url)?)
    };
    open.insert(url, driver.clone());
    Ok(driver)
}

fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
    });
    RUNTIME
        .as_ref()
        .map_err(|error| io::Error::other(format!("cannot start network threads: {error}")))
}

/// Runs a request on the runtime, and blocks until it ends or `patience` runs out.
fn wait<T>(patience: Duration, request: impl Future<Output = T>) -> io::Result<T> {
    let late = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer within {} s", patience.as_secs()),
        )
    };
    runtime()?
        .block_on(async { tokio::time::timeout(patience, request).await })
        .map_err(late)
}

/// A file of a known size, as it arrives. If it ends early, that is an error.
struct Download {
    pieces: BoxStream<'static, io::Result<Bytes>>,
    piece: Bytes,
    remaining: u64,
}

impl Download {
    fn reader(pieces: BoxStream<'static, io::Result<Bytes>>, size: u64) -> Reader {
        Box::new(Self {
            pieces: pieces.fuse().boxed(),
            piece: Bytes::new(),
            remaining: size,
        })
    }

    fn next_piece(&mut self) -> io::Result<Bytes> {
        match wait(PATIENCE, self.pieces.next())? {
            Some(Ok(piece)) => Ok(piece),
            Some(Err(error)) => {
                // A stream may go on after a piece that failed, which would leave a hole.
                self.pieces = futures_util::stream::empty().boxed();
                Err(error)
            }
            None => Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "the server sent only part of the file",
            )),
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() && self.remaining > 0 {
            self.piece = self.next_piece()?;
            self.remaining = self.remaining.saturating_sub(self.piece.len() as u64);
        }
        let piece = self.piece.split_to(buffer.len().min(self.piece.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}
