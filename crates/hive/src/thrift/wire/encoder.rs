//! Writes values in the binary or the compact protocol.

use super::{CALL, COMPACT_FALSE, COMPACT_TRUE, LONG_LIST, Protocol};
use crate::thrift::{Struct, Type, Value};

pub struct Encoder {
    protocol: Protocol,
    out: Vec<u8>,
}

impl Encoder {
    pub fn new(protocol: Protocol) -> Self {
        Self {
            protocol,
            out: Vec::new(),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        self.out
    }

    pub fn call_header(&mut self, name: &str, sequence: i32) {
        match self.protocol {
            Protocol::Binary => {
                self.out.extend([0x80, 1, 0, CALL]);
                self.bytes(name.as_bytes());
                self.integer(sequence.into(), 4);
            }
            Protocol::Compact => {
                self.out.extend([0x82, CALL << 5 | 1]);
                self.varint(sequence.cast_unsigned().into());
                self.bytes(name.as_bytes());
            }
        }
    }

    pub fn fields(&mut self, fields: &Struct) {
        let mut previous_id = 0;
        for (id, value) in fields.fields() {
            if let Value::Bool(truth) = value
                && self.is_compact()
            {
                self.field_header(compact_bool(*truth), *id, previous_id);
            } else {
                self.field_header(self.protocol.number_of(value.kind()), *id, previous_id);
                self.value(value);
            }
            previous_id = *id;
        }
        self.out.push(0);
    }

    /// The compact protocol puts a small step from the previous id in the same byte as the type.
    fn field_header(&mut self, type_number: u8, id: i16, previous_id: i16) {
        let step = i32::from(id) - i32::from(previous_id);
        if self.is_compact() && (1..16).contains(&step) {
            self.out.push((step as u8) << 4 | type_number);
        } else {
            self.out.push(type_number);
            self.integer(id.into(), 2);
        }
    }

    fn value(&mut self, value: &Value) {
        match value {
            Value::Bool(truth) if self.is_compact() => self.out.push(compact_bool(*truth)),
            Value::Bool(truth) => self.out.push(u8::from(*truth)),
            Value::Byte(number) => self.out.push(number.cast_unsigned()),
            Value::I16(number) => self.integer((*number).into(), 2),
            Value::I32(number) => self.integer((*number).into(), 4),
            Value::I64(number) => self.integer(*number, 8),
            Value::Double(bits) if self.is_compact() => self.out.extend(bits.to_le_bytes()),
            Value::Double(bits) => self.out.extend(bits.to_be_bytes()),
            Value::Bytes(bytes) => self.bytes(bytes),
            Value::Struct(fields) => self.fields(fields),
            Value::List(kind, items) | Value::Set(kind, items) => self.items(*kind, items),
            Value::Map(keys, values, entries) => self.map(*keys, *values, entries),
        }
    }

    fn items(&mut self, kind: Type, items: &[Value]) {
        let type_number = self.protocol.number_of(kind);
        if !self.is_compact() {
            self.out.push(type_number);
            self.length(items.len());
        } else if items.len() < LONG_LIST.into() {
            self.out.push((items.len() as u8) << 4 | type_number);
        } else {
            self.out.push(LONG_LIST << 4 | type_number);
            self.length(items.len());
        }
        for item in items {
            self.value(item);
        }
    }

    fn map(&mut self, keys: Type, values: Type, entries: &[(Value, Value)]) {
        let keys = self.protocol.number_of(keys);
        let values = self.protocol.number_of(values);
        if self.is_compact() {
            self.length(entries.len());
            if !entries.is_empty() {
                self.out.push(keys << 4 | values);
            }
        } else {
            self.out.extend([keys, values]);
            self.length(entries.len());
        }
        for (key, value) in entries {
            self.value(key);
            self.value(value);
        }
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.length(bytes.len());
        self.out.extend(bytes);
    }

    fn length(&mut self, length: usize) {
        match self.protocol {
            Protocol::Binary => self.integer(length as i64, 4),
            Protocol::Compact => self.varint(length as u64),
        }
    }

    /// The binary protocol takes `width` bytes. The compact one takes a zigzag varint.
    fn integer(&mut self, number: i64, width: usize) {
        match self.protocol {
            Protocol::Binary => self.out.extend(&number.to_be_bytes()[8 - width..]),
            Protocol::Compact => self.varint((number << 1 ^ number >> 63).cast_unsigned()),
        }
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.out.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.out.push(number as u8);
    }

    fn is_compact(&self) -> bool {
        self.protocol == Protocol::Compact
    }
}

fn compact_bool(truth: bool) -> u8 {
    if truth { COMPACT_TRUE } else { COMPACT_FALSE }
}
