//! Thrift's binary and compact protocols.

use std::io::{self, Read};

use txferry_core::{Error, Result};
use txferry_store::failure;

use super::{MAX_DEPTH, Struct, Type, Value};

/// The [`Error::code`] of a value that would take more than [`MAX_BYTES`] of memory.
pub const TOO_LARGE: &str = "too_large";
pub const MAX_BYTES: usize = 192 << 20;

/// Each type with its number in the binary protocol, and in the compact one.
const TYPES: [(Type, u8, u8); 12] = [
    (Type::Bool, 2, 1),
    (Type::Bool, 2, 2),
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
const CALL: u8 = 1;
const REPLY: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Binary,
    Compact,
}

pub struct Reply {
    /// The server could not make sense of the call, or broke down over it.
    pub is_exception: bool,
    pub sequence: i32,
    pub body: Struct,
}

impl Protocol {
    pub fn encode(self, fields: &Struct) -> Vec<u8> {
        let mut writer = Writer {
            protocol: self,
            out: Vec::new(),
        };
        writer.fields(fields);
        writer.out
    }

    pub fn decode(self, mut bytes: &[u8]) -> Result<Struct> {
        Reader {
            protocol: self,
            input: &mut bytes,
            room: MAX_BYTES,
        }
        .fields(0)
    }

    pub fn encode_call(self, name: &str, sequence: i32, arguments: &Struct) -> Vec<u8> {
        let mut writer = Writer {
            protocol: self,
            out: Vec::new(),
        };
        match self {
            Protocol::Binary => {
                writer.out.extend([0x80, 1, 0, CALL]);
                writer.bytes(name.as_bytes());
                writer.integer(sequence.into(), 4);
            }
            Protocol::Compact => {
                writer.out.extend([0x82, CALL << 5 | 1]);
                writer.varint(sequence.cast_unsigned().into());
                writer.bytes(name.as_bytes());
            }
        }
        writer.fields(arguments);
        writer.out
    }

    pub fn read_reply(self, input: &mut dyn Read) -> Result<Reply> {
        let mut reader = Reader {
            protocol: self,
            input,
            room: MAX_BYTES,
        };
        let (kind, sequence) = match (self, reader.array()?) {
            (Protocol::Binary, [0x80, 1]) => {
                let [_, kind] = reader.array()?;
                reader.bytes()?;
                (kind, reader.integer(4)? as i32)
            }
            (Protocol::Compact, [0x82, kind]) => {
                let sequence = reader.varint()? as i32;
                reader.bytes()?;
                (kind >> 5, sequence)
            }
            _ => return Err(malformed("it does not start as a Thrift message does")),
        };
        Ok(Reply {
            is_exception: kind != REPLY,
            sequence,
            body: reader.fields(0)?,
        })
    }

    fn number_of(self, kind: Type) -> u8 {
        let (_, binary, compact) = TYPES
            .into_iter()
            .find(|row| row.0 == kind)
            .expect("every type has a row");
        if self == Protocol::Binary {
            binary
        } else {
            compact
        }
    }

    fn type_of(self, number: u8) -> Result<Type> {
        let row = TYPES.into_iter().find(|row| {
            number
                == if self == Protocol::Binary {
                    row.1
                } else {
                    row.2
                }
        });
        row.map(|row| row.0)
            .ok_or_else(|| malformed(&format!("there is no type {number}")))
    }
}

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

struct Writer {
    protocol: Protocol,
    out: Vec<u8>,
}

impl Writer {
    fn is_compact(&self) -> bool {
        self.protocol == Protocol::Compact
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.out.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.out.push(number as u8);
    }

    fn integer(&mut self, number: i64, width: usize) {
        match self.protocol {
            Protocol::Binary => self.out.extend(&number.to_be_bytes()[8 - width..]),
            Protocol::Compact => self.varint((number << 1 ^ number >> 63).cast_unsigned()),
        }
    }

    fn length(&mut self, length: usize) {
        if self.is_compact() {
            self.varint(length as u64)
        } else {
            self.integer(length as i64, 4)
        }
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.length(bytes.len());
        self.out.extend(bytes);
    }

    fn fields(&mut self, fields: &Struct) {
        let mut previous = 0;
        for (id, value) in fields.fields() {
            // The compact protocol keeps a field's truth in its type.
            let truth = if let Value::Bool(truth) = value {
                Some(*truth).filter(|_| self.is_compact())
            } else {
                None
            };
            let kind = self.protocol.number_of(value.kind()) + u8::from(truth == Some(false));
            match i32::from(*id) - previous {
                step @ 1..16 if self.is_compact() => self.out.push((step as u8) << 4 | kind),
                _ => {
                    self.out.push(kind);
                    self.integer((*id).into(), 2);
                }
            }
            previous = (*id).into();
            if truth.is_none() {
                self.value(value);
            }
        }
        self.out.push(0);
    }

    fn value(&mut self, value: &Value) {
        match value {
            Value::Bool(truth) => self.out.push(if self.is_compact() {
                2 - u8::from(*truth)
            } else {
                (*truth).into()
            }),
            Value::Byte(number) => self.out.push(number.cast_unsigned()),
            Value::I16(number) => self.integer((*number).into(), 2),
            Value::I32(number) => self.integer((*number).into(), 4),
            Value::I64(number) => self.integer(*number, 8),
            Value::Double(bits) => self.out.extend(if self.is_compact() {
                bits.to_le_bytes()
            } else {
                bits.to_be_bytes()
            }),
            Value::Bytes(bytes) => self.bytes(bytes),
            Value::Struct(fields) => self.fields(fields),
            Value::List(kind, items) | Value::Set(kind, items) => {
                let short = if self.is_compact() {
                    items.len().min(15) as u8
                } else {
                    0
                };
                self.out.push(short << 4 | self.protocol.number_of(*kind));
                if !self.is_compact() || short == 15 {
                    self.length(items.len());
                }
                items.iter().for_each(|item| self.value(item));
            }
            Value::Map(keys, values, entries) => {
                let (keys, values) = (
                    self.protocol.number_of(*keys),
                    self.protocol.number_of(*values),
                );
                if !self.is_compact() {
                    self.out.extend([keys, values]);
                }
                self.length(entries.len());
                if self.is_compact() && !entries.is_empty() {
                    self.out.push(keys << 4 | values);
                }
                entries
                    .iter()
                    .flat_map(|(key, value)| [key, value])
                    .for_each(|part| self.value(part));
            }
        }
    }
}

struct Reader<'a> {
    protocol: Protocol,
    input: &'a mut dyn Read,
    /// The bytes of memory that the value may still take.
    room: usize,
}

impl Reader<'_> {
    fn is_compact(&self) -> bool {
        self.protocol == Protocol::Compact
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        fill(self.input, buffer)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let [byte] = self.array()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed("a number does not end"))
    }

    fn integer(&mut self, width: usize) -> Result<i64> {
        if self.is_compact() {
            return self
                .varint()
                .map(|number| (number >> 1).cast_signed() ^ -(number & 1).cast_signed());
        }
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width])?;
        Ok(i64::from_be_bytes(bytes) >> (64 - 8 * width))
    }

    fn length(&mut self) -> Result<usize> {
        let length = if self.is_compact() {
            self.varint()?.cast_signed()
        } else {
            self.integer(4)?
        };
        length
            .try_into()
            .map_err(|_| malformed("a length is negative"))
    }

    fn reserve(&mut self, count: usize, each: usize) -> Result<()> {
        let too_large = || {
            Error::failed(format!("a Thrift value is over {} MB", MAX_BYTES >> 20))
                .with_code(TOO_LARGE)
        };
        self.room = self
            .room
            .checked_sub(count.saturating_mul(each))
            .ok_or_else(too_large)?;
        Ok(())
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        let length = self.length()?;
        self.reserve(length, 1)?;
        let mut bytes = vec![0; length];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fields(&mut self, depth: usize) -> Result<Struct> {
        let (mut fields, mut id) = (Struct::default(), 0i16);
        loop {
            let [header] = self.array()?;
            if header == 0 {
                return Ok(fields);
            }
            self.reserve(1, size_of::<(i16, Value)>())?;
            let (step, kind) = if self.is_compact() {
                (header >> 4, header & 15)
            } else {
                (0, header)
            };
            id = if step == 0 {
                self.integer(2)? as i16
            } else {
                id.wrapping_add(step.into())
            };
            match self.protocol.type_of(kind)? {
                Type::Bool if self.is_compact() => fields.set(id, kind == 1),
                kind => fields.set(id, self.value(kind, depth + 1)?),
            }
        }
    }

    fn value(&mut self, kind: Type, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH {
            return Err(malformed(&format!("it is more than {MAX_DEPTH} deep")));
        }
        Ok(match kind {
            Type::Bool => Value::Bool(self.array()? == [1]),
            Type::Byte => Value::Byte(i8::from_be_bytes(self.array()?)),
            Type::I16 => Value::I16(self.integer(2)? as i16),
            Type::I32 => Value::I32(self.integer(4)? as i32),
            Type::I64 => Value::I64(self.integer(8)?),
            Type::Double if self.is_compact() => Value::Double(u64::from_le_bytes(self.array()?)),
            Type::Double => Value::Double(u64::from_be_bytes(self.array()?)),
            Type::Bytes => Value::Bytes(self.bytes()?),
            Type::Struct => Value::Struct(self.fields(depth)?),
            Type::List => self
                .items(depth)
                .map(|(kind, items)| Value::List(kind, items))?,
            Type::Set => self
                .items(depth)
                .map(|(kind, items)| Value::Set(kind, items))?,
            Type::Map => self.map(depth)?,
        })
    }

    fn items(&mut self, depth: usize) -> Result<(Type, Vec<Value>)> {
        let [header] = self.array()?;
        let (short, kind) = if self.is_compact() {
            (header >> 4, header & 15)
        } else {
            (15, header)
        };
        let (kind, count) = (
            self.protocol.type_of(kind)?,
            if short == 15 {
                self.length()?
            } else {
                short.into()
            },
        );
        self.reserve(count, size_of::<Value>())?;
        Ok((
            kind,
            (0..count)
                .map(|_| self.value(kind, depth + 1))
                .collect::<Result<_>>()?,
        ))
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let ([keys, values], count) = match self.protocol {
            Protocol::Binary => (self.array()?, self.length()?),
            Protocol::Compact => match self.length()? {
                // An empty map does not say its types, and no reader asks.
                0 => return Ok(Value::Map(Type::Bytes, Type::Bytes, Vec::new())),
                count => (self.array().map(|[both]| [both >> 4, both & 15])?, count),
            },
        };
        let (keys, values) = (self.protocol.type_of(keys)?, self.protocol.type_of(values)?);
        self.reserve(count, size_of::<(Value, Value)>())?;
        let entries =
            (0..count).map(|_| Ok((self.value(keys, depth + 1)?, self.value(values, depth + 1)?)));
        Ok(Value::Map(keys, values, entries.collect::<Result<_>>()?))
    }
}
