//! Writing an object: in one request if it is small, and otherwise in parts.

use std::io::{self, Write};
use std::time::SystemTime;

use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt};
use tokio::task::JoinHandle;

use super::error::{call, convert};
use crate::driver::Upload;
use crate::remote::{PATIENCE, runtime, wait};

/// A part's size doubles after every so many, because an upload can have only 10,000. That allows
/// 496 GB.
const FIRST_PART_BYTES: usize = 8 << 20;
const PARTS_OF_ONE_SIZE: usize = 2000;
const MAX_DOUBLINGS: usize = 4;

/// An upload that holds at most two parts: one on its way, and one being filled.
pub(super) struct S3Upload {
    bucket: AmazonS3,
    key: Path,
    pending: Vec<u8>,
    parts_sent: usize,
    /// From the first part until the upload is complete.
    multipart: Option<Box<dyn MultipartUpload>>,
    in_flight: Option<JoinHandle<object_store::Result<()>>>,
}

impl S3Upload {
    pub fn new(bucket: AmazonS3, key: Path) -> Self {
        Self {
            bucket,
            key,
            pending: Vec::new(),
            parts_sent: 0,
            multipart: None,
            in_flight: None,
        }
    }

    fn part_bytes(&self) -> usize {
        FIRST_PART_BYTES << (self.parts_sent / PARTS_OF_ONE_SIZE).min(MAX_DOUBLINGS)
    }

    /// Starts to send the pending bytes, once the part before them has arrived.
    fn send_part(&mut self) -> io::Result<()> {
        self.wait_for_part()?;
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            none => none.insert(call(self.bucket.put_multipart(&self.key))?),
        };
        let runtime = runtime()?;
        let part = std::mem::take(&mut self.pending);
        self.in_flight = Some(runtime.spawn(multipart.put_part(part.into())));
        self.parts_sent += 1;
        Ok(())
    }

    fn wait_for_part(&mut self) -> io::Result<()> {
        let Some(task) = self.in_flight.take() else {
            return Ok(());
        };
        let joined = wait(PATIENCE, task)?;
        joined?.map_err(convert)
    }
}

impl Write for S3Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == self.part_bytes() && !bytes.is_empty() {
            self.send_part()?;
        }
        let taken = bytes.len().min(self.part_bytes() - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for S3Upload {
    fn finish(mut self: Box<Self>, _: Option<SystemTime>) -> io::Result<()> {
        if self.parts_sent == 0 {
            let content = std::mem::take(&mut self.pending);
            call(self.bucket.put(&self.key, content.into()))?;
            return Ok(());
        }
        self.send_part()?;
        self.wait_for_part()?;
        if let Some(multipart) = &mut self.multipart {
            call(multipart.complete())?;
        }
        self.multipart = None;
        Ok(())
    }
}

impl Drop for S3Upload {
    fn drop(&mut self) {
        if let Some(task) = &self.in_flight {
            task.abort();
        }
        if let Some(multipart) = &mut self.multipart {
            let _ = call(multipart.abort());
        }
    }
}
