//! Thrift's binary and compact protocols.

mod decoder;
mod encoder;

use std::io::{self, Read};

use txferry_core::{Error, Result};
use txferry_store::failure;

use self::decoder::Decoder;
use self::encoder::Encoder;
use super::{Struct, Type};

/// The [`Error::code`] of a value that would take more than [`MAX_BYTES`] of memory.
pub const TOO_LARGE: &str = "too_large";
pub const MAX_BYTES: usize = 192 << 20;

/// In the compact protocol, the type of a boolean field is its value.
const COMPACT_TRUE: u8 = 1;
const COMPACT_FALSE: u8 = 2;
/// In the compact protocol, a list's header holds lengths below this. Any other follows it.
const LONG_LIST: u8 = 15;

/// Each type with its number in the binary protocol, and in the compact one.
const TYPES: [(Type, u8, u8); 12] = [
    (Type::Bool, 2, COMPACT_TRUE),
    (Type::Bool, 2, COMPACT_FALSE),
    (Type::Byte, 3, 3),
    (Type::I16, 6, 4),
    (Type::I32, 8, 5),
    (Type::I64, 10, 6),
    (Type::Double, 4, 7),
    (Type::Bytes, 11, 8),
    (Type::List, 15, 9),
    (Type::Set, 14, 10),
    (Type::Map, 13, 11),
    (Type::Struct, 12, 12),
];

/// The kinds of message.
const CALL: u8 = 1;
const REPLY: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Binary,
    Compact,
}

/// A server's answer to a call.
pub struct Reply {
    /// The server could not make sense of the call, or broke down over it.
    pub is_exception: bool,
    pub sequence: i32,
    pub body: Struct,
}

impl Protocol {
    pub fn encode(self, fields: &Struct) -> Vec<u8> {
        let mut encoder = Encoder::new(self);
        encoder.fields(fields);
        encoder.finish()
    }

    pub fn decode(self, mut bytes: &[u8]) -> Result<Struct> {
        Decoder::new(self, &mut bytes).fields(0)
    }

    pub fn encode_call(self, name: &str, sequence: i32, arguments: &Struct) -> Vec<u8> {
        let mut encoder = Encoder::new(self);
        encoder.call_header(name, sequence);
        encoder.fields(arguments);
        encoder.finish()
    }

    pub fn read_reply(self, input: &mut dyn Read) -> Result<Reply> {
        Decoder::new(self, input).reply()
    }

    /// Each type with its number in this protocol.
    fn types(self) -> impl Iterator<Item = (Type, u8)> {
        TYPES
            .into_iter()
            .map(move |(kind, binary, compact)| match self {
                Protocol::Binary => (kind, binary),
                Protocol::Compact => (kind, compact),
            })
    }

    fn number_of(self, kind: Type) -> u8 {
        let row = self.types().find(|(other, _)| *other == kind);
        row.expect("every type has a row").1
    }

    fn type_of(self, number: u8) -> Result<Type> {
        match self.types().find(|(_, other)| *other == number) {
            Some((kind, _)) => Ok(kind),
            None => Err(malformed(&format!("there is no type {number}"))),
        }
    }
}

/// Reads a whole buffer. If the input ends first, the error is transient.
pub fn fill(input: &mut dyn Read, buffer: &mut [u8]) -> Result<()> {
    input
        .read_exact(buffer)
        .map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::transient("the connection was closed"),
            _ => failure(error),
        })
}

fn malformed(why: &str) -> Error {
    Error::failed(format!("a Thrift value is malformed: {why}"))
}
