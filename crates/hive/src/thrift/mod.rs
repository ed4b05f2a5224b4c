//! Thrift values as a tree, and the three encodings that Hive uses.
//!
//! Structs are keyed by field id, so a field that txferry has never heard of travels from source to
//! target untouched. No decoder trusts its input: each has a bound on depth, and on the memory that
//! one value may take.

pub mod json;
#[cfg(test)]
mod tests;
pub mod wire;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Hive's own structs are under 10 deep.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Bool,
    Byte,
    I16,
    I32,
    I64,
    Double,
    Bytes,
    Struct,
    List,
    Set,
    Map,
}

/// Any Thrift value. A list, a set and a map also name the types of what they hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Bool(bool),
    Byte(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    /// The bits of an `f64`, which can be compared for equality.
    Double(u64),
    Bytes(Vec<u8>),
    Struct(Struct),
    List(Type, Vec<Value>),
    Set(Type, Vec<Value>),
    Map(Type, Type, Vec<(Value, Value)>),
}

impl Value {
    pub fn kind(&self) -> Type {
        match self {
            Value::Bool(_) => Type::Bool,
            Value::Byte(_) => Type::Byte,
            Value::I16(_) => Type::I16,
            Value::I32(_) => Type::I32,
            Value::I64(_) => Type::I64,
            Value::Double(_) => Type::Double,
            Value::Bytes(_) => Type::Bytes,
            Value::Struct(_) => Type::Struct,
            Value::List(..) => Type::List,
            Value::Set(..) => Type::Set,
            Value::Map(..) => Type::Map,
        }
    }

    pub fn texts<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> Self {
        Value::List(
            Type::Bytes,
            items.into_iter().map(|item| item.as_ref().into()).collect(),
        )
    }

    pub fn structs(items: impl IntoIterator<Item = Struct>) -> Self {
        Value::List(Type::Struct, items.into_iter().map(Value::Struct).collect())
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Bytes(bytes) = self {
            std::str::from_utf8(bytes).ok()
        } else {
            None
        }
    }

    /// Returns `None` for a negative number too, since Hive's ids and counts never are.
    pub fn as_number(&self) -> Option<u64> {
        match *self {
            Value::I16(number) => number.try_into().ok(),
            Value::I32(number) => number.try_into().ok(),
            Value::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }

    pub fn as_struct(&self) -> Option<&Struct> {
        if let Value::Struct(fields) = self {
            Some(fields)
        } else {
            None
        }
    }
}

macro_rules! value_from {
    ($($from:ty => $make:expr),* $(,)?) => {
        $(impl From<$from> for Value {
            fn from(value: $from) -> Self {
                $make(value)
            }
        })*
    };
}

value_from! {
    bool => Value::Bool,
    i16 => Value::I16,
    i32 => Value::I32,
    u64 => |id: u64| Value::I64(id.cast_signed()),
    &str => |text: &str| Value::Bytes(text.into()),
    &String => |text: &String| text.as_str().into(),
    String => |text: String| Value::Bytes(text.into()),
    Struct => Value::Struct,
}

impl From<Properties> for Value {
    fn from(properties: Properties) -> Self {
        let entries = properties
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()));
        Value::Map(Type::Bytes, Type::Bytes, entries.collect())
    }
}

pub type Properties = BTreeMap<String, String>;

/// Fields by rising id. Reading a field that is absent, or of another type, gives nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Struct(Vec<(i16, Value)>);

/// Builds a struct: `fields!(1 => "db", 2 => true)`.
macro_rules! fields {
    ($($id:expr => $value:expr),* $(,)?) => {
        $crate::thrift::Struct::default()$(.with($id, $value))*
    };
}
pub(crate) use fields;

impl Struct {
    pub fn fields(&self) -> &[(i16, Value)] {
        &self.0
    }

    #[must_use]
    pub fn with(mut self, id: i16, value: impl Into<Value>) -> Self {
        self.set(id, value);
        self
    }

    pub fn set(&mut self, id: i16, value: impl Into<Value>) {
        match self.find(id) {
            Ok(at) => self.0[at].1 = value.into(),
            Err(at) => self.0.insert(at, (id, value.into())),
        }
    }

    pub fn take(&mut self, id: i16) -> Option<Value> {
        let at = self.find(id).ok()?;
        Some(self.0.remove(at).1)
    }

    pub fn retain(&mut self, wanted: impl Fn(i16) -> bool) {
        self.0.retain(|(id, _)| wanted(*id));
    }

    pub fn get(&self, id: i16) -> Option<&Value> {
        self.find(id).ok().map(|at| &self.0[at].1)
    }

    pub fn text(&self, id: i16) -> Option<&str> {
        self.get(id)?.as_text()
    }

    pub fn number(&self, id: i16) -> Option<u64> {
        self.get(id)?.as_number()
    }

    pub fn bytes(&self, id: i16) -> &[u8] {
        if let Some(Value::Bytes(bytes)) = self.get(id) {
            bytes
        } else {
            &[]
        }
    }

    pub fn child(&self, id: i16) -> Option<&Struct> {
        self.get(id)?.as_struct()
    }

    pub fn child_mut(&mut self, id: i16) -> Option<&mut Struct> {
        let at = self.find(id).ok()?;
        if let Value::Struct(fields) = &mut self.0[at].1 {
            Some(fields)
        } else {
            None
        }
    }

    pub fn take_child(&mut self, id: i16) -> Struct {
        if let Some(Value::Struct(fields)) = self.take(id) {
            fields
        } else {
            Struct::default()
        }
    }

    pub fn items(&self, id: i16) -> &[Value] {
        if let Some(Value::List(_, items) | Value::Set(_, items)) = self.get(id) {
            items
        } else {
            &[]
        }
    }

    pub fn texts(&self, id: i16) -> impl Iterator<Item = &str> {
        self.items(id).iter().filter_map(Value::as_text)
    }

    pub fn children(&self, id: i16) -> impl Iterator<Item = &Struct> {
        self.items(id).iter().filter_map(Value::as_struct)
    }

    pub fn take_children(&mut self, id: i16) -> Vec<Struct> {
        let mut children = Vec::new();
        if let Some(Value::List(_, items)) = self.take(id) {
            for item in items {
                if let Value::Struct(child) = item {
                    children.push(child);
                }
            }
        }
        children
    }

    pub fn entries(&self, id: i16) -> &[(Value, Value)] {
        if let Some(Value::Map(_, _, entries)) = self.get(id) {
            entries
        } else {
            &[]
        }
    }

    pub fn properties(&self, id: i16) -> Properties {
        let pair = |(key, value): &(Value, Value)| {
            Some((key.as_text()?.to_owned(), value.as_text()?.to_owned()))
        };
        self.entries(id).iter().filter_map(pair).collect()
    }

    /// Looks a key up in any letter case, as Hive does with some.
    pub fn property(&self, id: i16, key: &str) -> Option<&str> {
        let (_, value) = self.entries(id).iter().find(|(other, _)| {
            other
                .as_text()
                .is_some_and(|other| other.eq_ignore_ascii_case(key))
        })?;
        value.as_text()
    }

    fn find(&self, id: i16) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |(id, _)| *id)
    }
}

impl Serialize for Struct {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&json::encode(self))
    }
}

impl<'de> Deserialize<'de> for Struct {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        json::decode(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// A struct in a tenth of the memory, for those that are held by the thousand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Struct", into = "Struct")]
pub struct Packed(Box<[u8]>);

impl From<Struct> for Packed {
    fn from(fields: Struct) -> Self {
        Self(wire::Protocol::Compact.encode(&fields).into())
    }
}

impl From<Packed> for Struct {
    fn from(packed: Packed) -> Self {
        packed.unpack()
    }
}

/// As [`Packed`], for a struct whose bytes are not all text. In JSON it is the compact protocol,
/// in base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Binary(pub Packed);

impl From<Binary> for String {
    fn from(binary: Binary) -> Self {
        BASE64_STANDARD.encode(binary.0.0)
    }
}

impl TryFrom<String> for Binary {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bytes = BASE64_STANDARD.decode(text).map_err(|it| it.to_string())?;
        let fields = wire::Protocol::Compact.decode(&bytes);
        Ok(Self(fields.map_err(|it| it.to_string())?.into()))
    }
}

impl Packed {
    pub fn unpack(&self) -> Struct {
        wire::Protocol::Compact
            .decode(&self.0)
            .expect("only a struct that was decoded within bounds is packed")
    }
}
