//! The messages of `pgoutput`, protocols 2 and 3. Rows are left as the bytes that they arrived as.

use txferry_core::event::Kind;
use txferry_core::{Error, ObjectPath, Position, Result};

use crate::payload::{Description, Time};

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// Of a transaction that is sent whole, up to its commit or its prepare.
    Begin {
        xid: u32,
    },
    StreamStart {
        xid: u32,
        first: bool,
    },
    StreamStop,
    /// `subxid` is `xid` when the whole transaction aborted.
    StreamAbort {
        xid: u32,
        subxid: u32,
    },
    /// A commit, a prepare or the rollback of a prepared transaction. Without an xid it ends the
    /// one that began last.
    End {
        kind: Kind,
        xid: Option<u32>,
        position: Position,
        time: Time,
    },
    /// `subxid` is 0 outside a stream.
    Within {
        subxid: u32,
        content: Content<'a>,
    },
    /// Types and origins, which say nothing that is needed.
    Other,
}

#[derive(Debug, PartialEq)]
pub enum Content<'a> {
    Relation {
        table: u32,
        description: Description,
    },
    Row {
        kind: Kind,
        table: u32,
        payload: &'a [u8],
    },
    Truncate {
        tables: Vec<u32>,
    },
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        body: &'a [u8],
    },
}

/// Between a stream's start and its stop, each message has an xid that it otherwise lacks.
#[inline]
pub fn parse(bytes: &[u8], in_stream: bool) -> Result<Message<'_>> {
    Reader(bytes).message(in_stream).ok_or_else(|| {
        let tag = bytes.first().map_or('?', |tag| char::from(*tag));
        Error::failed(format!(
            "the source sent a malformed or unknown replication message, of type {tag:?}"
        ))
    })
}

/// Whether a message describes a table or a type.
#[inline]
pub fn is_description(bytes: &[u8]) -> bool {
    matches!(bytes.first(), Some(b'R' | b'Y'))
}

/// The transaction that a message commits, if it is the commit of a prepared one.
#[inline]
pub fn committed_prepare(bytes: &[u8]) -> Option<u32> {
    Reader(bytes.strip_prefix(b"K")?)
        .skip(FLAGS + 2 * LSN + TIME)?
        .u32()
}

/// The sizes of the fields that are skipped.
const LSN: usize = 8;
const TIME: usize = 8;
const FLAGS: usize = 1;

/// The bytes of a message that have not been read yet. Each method returns `None` if they are too
/// few.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn message(&mut self, in_stream: bool) -> Option<Message<'a>> {
        let tag = self.byte()?;
        Some(match tag {
            b'R' | b'I' | b'U' | b'D' | b'T' | b'M' => Message::Within {
                subxid: if in_stream { self.u32()? } else { 0 },
                content: self.content(tag)?,
            },
            b'B' => Message::Begin {
                xid: self.skip(LSN + TIME)?.u32()?,
            },
            b'b' => Message::Begin {
                xid: self.skip(2 * LSN + TIME)?.u32()?,
            },
            b'S' => Message::StreamStart {
                xid: self.u32()?,
                first: self.byte()? == 1,
            },
            b'E' => Message::StreamStop,
            b'A' => Message::StreamAbort {
                xid: self.u32()?,
                subxid: self.u32()?,
            },
            b'C' | b'c' => {
                let xid = if tag == b'c' { Some(self.u32()?) } else { None };
                Message::End {
                    kind: Kind::CommitTxn,
                    xid,
                    position: self.skip(FLAGS + LSN)?.lsn()?,
                    time: self.time()?,
                }
            }
            b'P' | b'p' | b'K' => {
                let kind = if tag == b'K' {
                    Kind::CommitTxn
                } else {
                    Kind::PrepareTxn
                };
                Message::End {
                    kind,
                    position: self.skip(FLAGS + LSN)?.lsn()?,
                    time: self.time()?,
                    xid: Some(self.u32()?),
                }
            }
            b'r' => Message::End {
                kind: Kind::AbortTxn,
                position: self.skip(FLAGS + LSN)?.lsn()?,
                time: self.skip(TIME)?.time()?,
                xid: Some(self.u32()?),
            },
            b'Y' | b'O' => Message::Other,
            _ => return None,
        })
    }

    #[inline]
    fn content(&mut self, tag: u8) -> Option<Content<'a>> {
        let kind = match tag {
            b'I' => Kind::Insert,
            b'U' => Kind::Update,
            b'D' => Kind::Delete,
            b'R' => return self.relation(),
            b'T' => {
                let count = self.u32()?;
                self.skip(FLAGS)?;
                return Some(Content::Truncate {
                    tables: (0..count).map(|_| self.u32()).collect::<Option<_>>()?,
                });
            }
            _ => {
                let transactional = self.byte()? & 1 == 1;
                let prefix = self.skip(LSN)?.until_nul()?;
                let length = self.u32()? as usize;
                return Some(Content::Logical {
                    transactional,
                    prefix,
                    body: self.0.get(..length)?,
                });
            }
        };
        Some(Content::Row {
            kind,
            table: self.u32()?,
            payload: self.0,
        })
    }

    fn relation(&mut self) -> Option<Content<'a>> {
        let table = self.u32()?;
        let path = ObjectPath::table(self.name()?, self.name()?);
        let has_full_identity = self.byte()? == b'f';
        let count = u16::from_be_bytes(self.array()?);
        let mut columns = Vec::new();
        let mut key = Vec::new();
        let mut types = Vec::new();
        for column in 0..usize::from(count) {
            let is_in_identity = self.byte()? & 1 == 1;
            if is_in_identity && !has_full_identity {
                key.push(column);
            }
            columns.push(self.name()?);
            types.push((self.u32()?, i32::from_be_bytes(self.array()?)));
        }
        Some(Content::Relation {
            table,
            description: Description {
                path,
                columns,
                key,
                types,
            },
        })
    }

    #[inline]
    fn skip(&mut self, bytes: usize) -> Option<&mut Self> {
        self.0 = self.0.get(bytes..)?;
        Some(self)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline]
    fn byte(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn lsn(&mut self) -> Option<Position> {
        self.array().map(u64::from_be_bytes).map(Position)
    }

    fn time(&mut self) -> Option<Time> {
        const YEAR_2000: i64 = 946_684_800_000_000;
        self.array()
            .map(|bytes| Time(i64::from_be_bytes(bytes).saturating_add(YEAR_2000)))
    }

    fn until_nul(&mut self) -> Option<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0)?;
        let text = self.0.split_off(..length)?;
        self.skip(1)?;
        Some(text)
    }

    fn name(&mut self) -> Option<String> {
        self.until_nul().map(txferry_pgwire::decode)
    }
}
