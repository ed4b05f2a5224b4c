//! One row of a result, as text.

use std::str::FromStr;

use txferry_core::{Error, Result};

use crate::encoding::decode;
use crate::message::Fields;

/// The values of one row. Columns are counted from 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row(Vec<Option<String>>);

impl Row {
    /// Reads the body of a DataRow.
    pub(crate) fn decode(body: &[u8]) -> Result<Row> {
        let mut fields = Fields(body);
        let columns = u16::from_be_bytes(fields.array()?);
        let mut values = Vec::with_capacity(columns.into());
        for _ in 0..columns {
            // A negative length stands for a null.
            let value = match usize::try_from(fields.i32()?) {
                Ok(length) => Some(decode(fields.take(length)?)),
                Err(_) => None,
            };
            values.push(value);
        }
        Ok(Row(values))
    }

    /// `None` for a null, or past the last column.
    pub fn opt(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// As [`Row::opt`], where a null is an error.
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
