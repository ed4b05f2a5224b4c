//! Reads values in the binary or the compact protocol, within bounds on depth and memory.

use std::io::Read;

use txferry_core::{Error, Result};

use super::{
    COMPACT_TRUE, LONG_LIST, MAX_BYTES, Protocol, REPLY, Reply, TOO_LARGE, fill, malformed,
};
use crate::thrift::{MAX_DEPTH, Struct, Type, Value};

pub struct Decoder<'a> {
    protocol: Protocol,
    input: &'a mut dyn Read,
    /// The bytes of memory that the value may still take.
    room: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(protocol: Protocol, input: &'a mut dyn Read) -> Self {
        Self {
            protocol,
            input,
            room: MAX_BYTES,
        }
    }

    pub fn reply(&mut self) -> Result<Reply> {
        let (kind, sequence) = match (self.protocol, self.array()?) {
            (Protocol::Binary, [0x80, 1]) => {
                let [_, kind] = self.array()?;
                let _call_name = self.bytes()?;
                (kind, self.integer(4)? as i32)
            }
            (Protocol::Compact, [0x82, kind]) => {
                let sequence = self.varint()? as i32;
                let _call_name = self.bytes()?;
                (kind >> 5, sequence)
            }
            _ => return Err(malformed("it does not start as a Thrift message does")),
        };
        Ok(Reply {
            is_exception: kind != REPLY,
            sequence,
            body: self.fields(0)?,
        })
    }

    pub fn fields(&mut self, depth: usize) -> Result<Struct> {
        let mut fields = Struct::default();
        let mut id = 0i16;
        loop {
            let [header] = self.array()?;
            if header == 0 {
                return Ok(fields);
            }
            self.reserve(1, size_of::<(i16, Value)>())?;
            let (step, type_number) = match self.protocol {
                Protocol::Binary => (0, header),
                Protocol::Compact => (header >> 4, header & 15),
            };
            id = if step == 0 {
                self.integer(2)? as i16
            } else {
                id.wrapping_add(step.into())
            };
            match self.protocol.type_of(type_number)? {
                Type::Bool if self.is_compact() => fields.set(id, type_number == COMPACT_TRUE),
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
            Type::List => {
                let (kind, items) = self.items(depth)?;
                Value::List(kind, items)
            }
            Type::Set => {
                let (kind, items) = self.items(depth)?;
                Value::Set(kind, items)
            }
            Type::Map => self.map(depth)?,
        })
    }

    fn items(&mut self, depth: usize) -> Result<(Type, Vec<Value>)> {
        let [header] = self.array()?;
        let (short_count, type_number) = match self.protocol {
            Protocol::Binary => (LONG_LIST, header),
            Protocol::Compact => (header >> 4, header & 15),
        };
        let kind = self.protocol.type_of(type_number)?;
        let count = if short_count == LONG_LIST {
            self.length()?
        } else {
            short_count.into()
        };
        self.reserve(count, size_of::<Value>())?;
        let mut items = Vec::new();
        for _ in 0..count {
            items.push(self.value(kind, depth + 1)?);
        }
        Ok((kind, items))
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let (keys, values, count) = match self.protocol {
            Protocol::Binary => {
                let [keys, values] = self.array()?;
                (keys, values, self.length()?)
            }
            Protocol::Compact => {
                let count = self.length()?;
                if count == 0 {
                    // An empty map does not say its types, and no reader asks for them.
                    return Ok(Value::Map(Type::Bytes, Type::Bytes, Vec::new()));
                }
                let [both] = self.array()?;
                (both >> 4, both & 15, count)
            }
        };
        let keys = self.protocol.type_of(keys)?;
        let values = self.protocol.type_of(values)?;
        self.reserve(count, size_of::<(Value, Value)>())?;
        let mut entries = Vec::new();
        for _ in 0..count {
            let key = self.value(keys, depth + 1)?;
            let value = self.value(values, depth + 1)?;
            entries.push((key, value));
        }
        Ok(Value::Map(keys, values, entries))
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        let length = self.length()?;
        self.reserve(length, 1)?;
        let mut bytes = vec![0; length];
        fill(self.input, &mut bytes)?;
        Ok(bytes)
    }

    /// Counts the memory of `count` items of `each` bytes against the bound, before it is taken.
    fn reserve(&mut self, count: usize, each: usize) -> Result<()> {
        let bytes = count.saturating_mul(each);
        if bytes > self.room {
            let message = format!("a Thrift value is over {} MB", MAX_BYTES >> 20);
            return Err(Error::failed(message).with_code(TOO_LARGE));
        }
        self.room -= bytes;
        Ok(())
    }

    fn length(&mut self) -> Result<usize> {
        let length = match self.protocol {
            Protocol::Binary => self.integer(4)?,
            Protocol::Compact => self.varint()?.cast_signed(),
        };
        usize::try_from(length).map_err(|_| malformed("a length is negative"))
    }

    /// The binary protocol has `width` bytes. The compact one has a zigzag varint.
    fn integer(&mut self, width: usize) -> Result<i64> {
        if self.is_compact() {
            let zigzag = self.varint()?;
            return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
        }
        let mut bytes = [0; 8];
        fill(self.input, &mut bytes[..width])?;
        Ok(i64::from_be_bytes(bytes) >> (64 - 8 * width))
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

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        fill(self.input, &mut bytes)?;
        Ok(bytes)
    }

    fn is_compact(&self) -> bool {
        self.protocol == Protocol::Compact
    }
}
