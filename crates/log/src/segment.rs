//! A segment is a file of frames, each behind a header. Its index has one entry for each span of
//! frames, not each frame.

use std::io;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use txferry_core::event::Frame;
use txferry_core::{EventId, Position};

use crate::disk::Disk;
use crate::error::damage;

pub(crate) const HEADER_BYTES: usize = 36;
/// A span of several frames is no larger than this.
pub(crate) const SPAN_BYTES: u64 = 256 << 10;

/// What is stored before each frame. A checksum of its own follows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub first: EventId,
    pub position: Position,
    /// The size in bytes of the frame's events.
    pub length: u64,
    pub count: u32,
    /// The checksum of the frame's events.
    pub checksum: u32,
}

impl Header {
    pub fn new(first: EventId, position: Position, count: u32, body: &[u8]) -> Self {
        Self {
            first,
            position,
            length: body.len() as u64,
            count,
            checksum: crc32c::crc32c(body),
        }
    }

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

/// The index of one segment file.
#[derive(Debug)]
pub(crate) struct Segment {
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

    /// Counts a frame at the end of the file.
    pub fn add(&mut self, header: &Header) {
        let size = self.size + HEADER_BYTES as u64 + header.length;
        let last_span = self.spans.last();
        if last_span.is_none_or(|(_, start)| size - start > SPAN_BYTES) {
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
        let end = match self.spans.get(after) {
            Some((_, next_start)) => *next_start,
            None => self.size,
        };
        Span {
            segment: self.number,
            first,
            bytes: start..end,
        }
    }
}

/// One or more neighbouring frames, which are read in one call.
pub(crate) struct Span {
    pub segment: u64,
    first: EventId,
    bytes: Range<u64>,
}

impl Span {
    /// Reads the frames, and checks each of them.
    pub fn read(&self, disk: &dyn Disk) -> io::Result<Vec<Frame>> {
        let name = name(self.segment);
        let mut buffer = vec![0; (self.bytes.end - self.bytes.start) as usize];
        disk.open(&name)?.read(self.bytes.start, &mut buffer)?;
        let mut rest = Bytes::from(buffer);
        let mut frames = Vec::new();
        let mut next = self.first;
        while !rest.is_empty() {
            let Some(frame) = take_frame(&mut rest, next) else {
                return Err(damage(format!("event {next} in {name} fails its checksum")));
            };
            next = frame.end();
            frames.push(frame);
        }
        Ok(frames)
    }
}

/// Takes the frame off the front of `rest`, if it is sound and starts with the event `first`.
fn take_frame(rest: &mut Bytes, first: EventId) -> Option<Frame> {
    let header = Header::decode(rest, first)?;
    rest.advance(HEADER_BYTES);
    if header.length > rest.len() as u64 {
        return None;
    }
    let bytes = rest.split_to(header.length as usize);
    (crc32c::crc32c(&bytes) == header.checksum).then_some(Frame {
        first,
        count: header.count,
        bytes,
    })
}

/// The name of a segment's file.
pub(crate) fn name(number: u64) -> String {
    format!("{number:012}.log")
}

/// The number of the segment whose file has exactly this name.
pub(crate) fn number(name: &str) -> Option<u64> {
    let number = name.strip_suffix(".log")?.parse().ok()?;
    (self::name(number) == name).then_some(number)
}
