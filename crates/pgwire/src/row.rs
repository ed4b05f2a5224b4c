//! One row of a result, as text.

use std::str::FromStr;

use txferry_core::{Error, Result};

use crate::message::Fields;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row(Vec<Option<String>>);

impl Row {
    pub(crate) fn decode(body: &[u8]) -> Result<Row> {
        let mut fields = Fields(body);
        let columns = u16::from_be_bytes(fields.array()?);
        let values = (0..columns).map(|_| {
            let Ok(length) = usize::try_from(fields.i32()?) else {
                return Ok(None);
            };
            fields.take(length).map(|bytes| Some(crate::decode(bytes)))
        });
        values.collect::<Result<_>>().map(Row)
    }

    /// `None` for a null, or past the last column.
    pub fn opt(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        self.opt(column).ok_or_else(|| {
            Error::failed(format!(
                "the server's answer has no value in column {column}"
            ))
        })
    }

    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        let text = self.text(column)?;
        text.parse().map_err(|_| unexpected(text, column))
    }

    pub fn bool(&self, column: usize) -> Result<bool> {
        match self.text(column)? {
            "t" | "true" | "on" => Ok(true),
            "f" | "false" | "off" => Ok(false),
            text => Err(unexpected(text, column)),
        }
    }
}

fn unexpected(text: &str, column: usize) -> Error {
    Error::failed(format!(
        "the server's answer has the unexpected value {text:?} in column {column}"
    ))
}
