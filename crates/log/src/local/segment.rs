//! A segment is a file of frames, each behind a header. Its index has one entry for each span of
//! frames, not each frame.

use std::io;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use txferry_core::event::Frame;
use txferry_core::{EventId, Position};

use super::damage;
use crate::disk::DiskFile;

pub(super) const HEADER_BYTES: usize = 36;
/// A span is read in one call. It is one frame, or smaller than this.
pub(super) const SPAN_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub first: EventId,
    pub position: Position,
    pub length: u64,
    pub count: u32,
    pub checksum: u32,
}

impl Header {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64_le(self.first.0);
        out.put_u64_le(self.position.0);
        out.put_u64_le(self.length);
        out.put_u32_le(self.count);
        out.put_u32_le(self.checksum);
        out.put_u32_le(crc32c::crc32c(&out[start..]));
    }

    /// The header at the front of `bytes`, if it is sound and its frame starts with the event
    /// `first`.
    pub fn decode(bytes: &[u8], first: EventId) -> Option<Self> {
        let mut fields = bytes.get(..HEADER_BYTES)?;
        let header = Self {
            first: EventId(fields.get_u64_le()),
            position: Position(fields.get_u64_le()),
            length: fields.get_u64_le(),
            count: fields.get_u32_le(),
            checksum: fields.get_u32_le(),
        };
        let sound = fields.get_u32_le() == crc32c::crc32c(&bytes[..HEADER_BYTES - 4]);
        let counted = header.count > 0 && first.0.checked_add(header.count.into()).is_some();
        (sound && counted && header.first == first).then_some(header)
    }
}

#[derive(Debug)]
pub(super) struct Segment {
    pub number: u64,
    pub size: u64,
    /// The id after its last event, and the log's position there.
    pub end: EventId,
    pub position: Position,
    /// The first id and the offset of each span.
    spans: Vec<(EventId, u64)>,
}

impl Segment {
    pub fn empty(number: u64, next_id: EventId, position: Position) -> Self {
        Self {
            number,
            size: 0,
            end: next_id,
            position,
            spans: Vec::new(),
        }
    }

    /// The empty segment that follows this one.
    pub fn next(&self) -> Self {
        Self::empty(self.number + 1, self.end, self.position)
    }

    pub fn add(&mut self, header: &Header) {
        let size = self.size + HEADER_BYTES as u64 + header.length;
        if self
            .spans
            .last()
            .is_none_or(|(_, start)| size - start > SPAN_BYTES)
        {
            self.spans.push((header.first, self.size));
        }
        self.size = size;
        self.end = EventId(header.first.0 + u64::from(header.count));
        self.position = self.position.max(header.position);
    }

    /// The span that holds an event of this segment.
    pub fn span(&self, id: EventId) -> Span {
        let after = self.spans.partition_point(|(first, _)| *first <= id);
        let (first, start) = self.spans[after - 1];
        Span {
            segment: self.number,
            first,
            bytes: start..self.spans.get(after).map_or(self.size, |(_, next)| *next),
        }
    }
}

pub(super) struct Span {
    pub segment: u64,
    first: EventId,
    bytes: Range<u64>,
}

impl Span {
    pub fn read(&self, file: &dyn DiskFile) -> io::Result<Vec<Frame>> {
        let mut buffer = vec![0; (self.bytes.end - self.bytes.start) as usize];
        file.read(self.bytes.start, &mut buffer)?;
        let (mut rest, mut frames, mut next) = (Bytes::from(buffer), Vec::new(), self.first);
        while !rest.is_empty() {
            let bad = || {
                damage(format!(
                    "event {next} in {} fails its checksum",
                    name(self.segment)
                ))
            };
            let frame = take_frame(&mut rest, next).ok_or_else(bad)?;
            next = frame.end();
            frames.push(frame);
        }
        Ok(frames)
    }
}

fn take_frame(rest: &mut Bytes, first: EventId) -> Option<Frame> {
    let header = Header::decode(rest, first)?;
    rest.advance(HEADER_BYTES);
    let bytes =
        (header.length <= rest.len() as u64).then(|| rest.split_to(header.length as usize))?;
    (crc32c::crc32c(&bytes) == header.checksum).then_some(Frame {
        first,
        count: header.count,
        bytes,
    })
}

pub(super) fn name(number: u64) -> String {
    format!("{number:012}.log")
}

pub(super) fn number(name: &str) -> Option<u64> {
    name.strip_suffix(".log")?
        .parse()
        .ok()
        .filter(|number| self::name(*number) == name)
}
