//! An increment's file of events: frames, each behind its count of events and its size in bytes.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut, Bytes};
use txferry_core::event::{Block, Frame};
use txferry_core::{EventId, Result};
use txferry_store::failure;

const HEADER_BYTES: usize = 12;

pub(crate) fn write(out: &mut impl Write, block: &Block) -> io::Result<()> {
    let mut header = Vec::with_capacity(HEADER_BYTES);
    header.put_u32_le(block.count());
    header.put_u64_le(block.bytes().len() as u64);
    out.write_all(&header)?;
    out.write_all(block.bytes())
}

/// Reads the frame that starts with the event `first`. Returns `None` if what comes next is cut
/// short, has no events, or has events from `end` onwards.
pub(crate) fn read(input: &mut impl Read, first: EventId, end: EventId) -> Result<Option<Frame>> {
    let Some(mut header) = take(input, HEADER_BYTES as u64)? else {
        return Ok(None);
    };
    let count = header.get_u32_le();
    let length = header.get_u64_le();
    if count == 0 || u64::from(count) > end.0 - first.0 {
        return Ok(None);
    }
    Ok(take(input, length)?.map(|bytes| Frame {
        first,
        count,
        bytes,
    }))
}

/// The next `length` bytes, or `None` if there are fewer.
fn take(input: &mut impl Read, length: u64) -> Result<Option<Bytes>> {
    // The length may be wrong, so only so much is set aside before the bytes have come.
    const MAX_RESERVED_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::with_capacity(length.min(MAX_RESERVED_BYTES) as usize);
    let mut part = input.take(length);
    part.read_to_end(&mut bytes).map_err(failure)?;
    if bytes.len() as u64 != length {
        return Ok(None);
    }
    Ok(Some(Bytes::from(bytes)))
}
