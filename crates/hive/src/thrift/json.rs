//! Thrift's JSON protocol, in which Hive's events hold tables and partitions.
//!
//! It is not quite JSON: the key of a map may be a list, as in a skewed table's locations. Bytes
//! are taken for text.

use std::fmt::Write;

use txferry_core::{Error, Result};

use super::{MAX_DEPTH, Struct, Type, Value};

const TYPES: [(Type, &str); 11] = [
    (Type::Bool, "tf"),
    (Type::Byte, "i8"),
    (Type::I16, "i16"),
    (Type::I32, "i32"),
    (Type::I64, "i64"),
    (Type::Double, "dbl"),
    (Type::Bytes, "str"),
    (Type::Struct, "rec"),
    (Type::List, "lst"),
    (Type::Set, "set"),
    (Type::Map, "map"),
];

pub fn encode(fields: &Struct) -> String {
    let mut out = String::new();
    write_fields(&mut out, fields).expect("writing to a string cannot fail");
    out
}

/// One value in this protocol, for a message to the user.
pub fn show(value: &Value) -> String {
    let mut out = String::new();
    write_value(&mut out, value, "").expect("writing to a string cannot fail");
    out
}

fn name(kind: Type) -> &'static str {
    TYPES
        .into_iter()
        .find(|row| row.0 == kind)
        .expect("every type has a row")
        .1
}

fn write_fields(out: &mut String, fields: &Struct) -> std::fmt::Result {
    out.push('{');
    for (index, (id, value)) in fields.fields().iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write!(out, "\"{id}\":{{\"{}\":", name(value.kind()))?;
        write_value(out, value, "")?;
        out.push('}');
    }
    out.write_char('}')
}

/// `quote` goes around a number. It is empty, unless the number is the key of a map.
fn write_value(out: &mut String, value: &Value, quote: &str) -> std::fmt::Result {
    match value {
        Value::Bool(truth) => write!(out, "{quote}{}{quote}", u8::from(*truth)),
        Value::Byte(number) => write!(out, "{quote}{number}{quote}"),
        Value::I16(number) => write!(out, "{quote}{number}{quote}"),
        Value::I32(number) => write!(out, "{quote}{number}{quote}"),
        Value::I64(number) => write!(out, "{quote}{number}{quote}"),
        Value::Double(bits) => write!(out, "{quote}{:?}{quote}", f64::from_bits(*bits)),
        Value::Bytes(bytes) => write!(
            out,
            "{}",
            serde_json::Value::from(String::from_utf8_lossy(bytes))
        ),
        Value::Struct(fields) => write_fields(out, fields),
        Value::List(kind, items) | Value::Set(kind, items) => {
            write!(out, "[\"{}\",{}", name(*kind), items.len())?;
            for item in items {
                out.push(',');
                write_value(out, item, "")?;
            }
            out.write_char(']')
        }
        Value::Map(keys, values, entries) => {
            write!(
                out,
                "[\"{}\",\"{}\",{},{{",
                name(*keys),
                name(*values),
                entries.len()
            )?;
            for (index, (key, value)) in entries.iter().enumerate() {
                if index > 0 {
                    out.push(',');
                }
                write_value(out, key, "\"")?;
                out.push(':');
                write_value(out, value, "")?;
            }
            out.write_str("}]")
        }
    }
}

/// Parses a struct. Every value takes some of the text, so the text's length bounds the memory.
pub fn decode(text: &str) -> Result<Struct> {
    let mut parser = Parser {
        rest: text,
        too_deep: false,
    };
    if let Some(fields) = parser.fields(0)
        && parser.rest.is_empty()
    {
        return Ok(fields);
    }
    let message = if parser.too_deep {
        format!("a Thrift value is more than {MAX_DEPTH} deep")
    } else {
        let offset = text.len() - parser.rest.len();
        format!("a Thrift value is malformed at byte {offset}")
    };
    Err(Error::failed(message))
}

/// Each of its methods takes something from the start of `rest`, or returns `None` if it is not
/// there.
struct Parser<'a> {
    rest: &'a str,
    too_deep: bool,
}

impl<'a> Parser<'a> {
    fn skip(&mut self, token: char) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    /// A string, with its quotes and escapes.
    fn quoted(&mut self) -> Option<&'a str> {
        if !self.rest.starts_with('"') {
            return None;
        }
        let bytes = self.rest.as_bytes();
        let mut end = 1;
        while *bytes.get(end)? != b'"' {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        let (token, rest) = self.rest.split_at_checked(end + 1)?;
        self.rest = rest;
        Some(token)
    }

    fn number<T: std::str::FromStr>(&mut self) -> Option<T> {
        let (token, rest) = self.rest.split_at(self.rest.find([',', ':', ']', '}'])?);
        self.rest = rest;
        token.trim_matches('"').parse().ok()
    }

    /// The name of a type, followed by the character `then`.
    fn kind(&mut self, then: char) -> Option<Type> {
        let word = self.quoted()?.trim_matches('"');
        self.skip(then)?;
        TYPES.into_iter().find(|row| row.1 == word).map(|row| row.0)
    }

    fn fields(&mut self, depth: usize) -> Option<Struct> {
        let mut fields = Struct::default();
        self.skip('{')?;
        while self.skip('}').is_none() {
            if !fields.fields().is_empty() {
                self.skip(',')?;
            }
            let id = self.number()?;
            self.skip(':')?;
            self.skip('{')?;
            let kind = self.kind(':')?;
            fields.set(id, self.value(kind, depth + 1)?);
            self.skip('}')?;
        }
        Some(fields)
    }

    fn value(&mut self, kind: Type, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            self.too_deep = true;
            return None;
        }
        Some(match kind {
            Type::Bool => Value::Bool(self.number::<u8>()? != 0),
            Type::Byte => Value::Byte(self.number()?),
            Type::I16 => Value::I16(self.number()?),
            Type::I32 => Value::I32(self.number()?),
            Type::I64 => Value::I64(self.number()?),
            Type::Double => Value::Double(self.number::<f64>()?.to_bits()),
            Type::Bytes => serde_json::from_str::<String>(self.quoted()?).ok()?.into(),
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

    /// `["type",count,item,item]`
    fn items(&mut self, depth: usize) -> Option<(Type, Vec<Value>)> {
        self.skip('[')?;
        let kind = self.kind(',')?;
        let count: usize = self.number()?;
        let mut items = Vec::new();
        for _ in 0..count {
            self.skip(',')?;
            items.push(self.value(kind, depth + 1)?);
        }
        self.skip(']')?;
        Some((kind, items))
    }

    /// `["key type","value type",count,{key:value,key:value}]`
    fn map(&mut self, depth: usize) -> Option<Value> {
        self.skip('[')?;
        let keys = self.kind(',')?;
        let values = self.kind(',')?;
        let count: usize = self.number()?;
        self.skip(',')?;
        self.skip('{')?;
        let mut entries = Vec::new();
        for index in 0..count {
            if index > 0 {
                self.skip(',')?;
            }
            let key = self.value(keys, depth + 1)?;
            self.skip(':')?;
            entries.push((key, self.value(values, depth + 1)?));
        }
        self.skip('}')?;
        self.skip(']')?;
        Some(Value::Map(keys, values, entries))
    }
}
