//! Text on the wire. It is UTF-8, except that a SQL_ASCII database holds any bytes, in names and
//! definitions too.
//!
//! In a `String`, each byte that is not UTF-8 is a character of its own, from the end of the
//! private use area. It becomes that byte again when it is sent, so text passes from one server to
//! another unchanged.

use std::borrow::Cow;
use std::ops::RangeInclusive;

/// The characters that stand for the bytes 0x80 to 0xFF, which are their lowest eight bits.
const STAND_INS: RangeInclusive<char> = '\u{10FF80}'..='\u{10FFFF}';
/// In UTF-8, every stand-in starts with this byte.
const LEADING_BYTE: u8 = 0xF4;

/// Text from the server's bytes. [`encode`] gives the same bytes back.
pub fn decode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        push_valid(&mut text, chunk.valid());
        push_stand_ins(&mut text, chunk.invalid());
    }
    text
}

fn push_valid(text: &mut String, valid: &str) {
    if !valid.as_bytes().contains(&LEADING_BYTE) {
        text.push_str(valid);
        return;
    }
    for c in valid.chars() {
        if STAND_INS.contains(&c) {
            // Text that really holds a stand-in is kept as the stand-ins of its four bytes.
            push_stand_ins(text, c.encode_utf8(&mut [0; 4]).as_bytes());
        } else {
            text.push(c);
        }
    }
}

fn push_stand_ins(text: &mut String, bytes: &[u8]) {
    let stand_in = |byte: &u8| char::from_u32(0x10FF00 | u32::from(*byte));
    text.extend(bytes.iter().filter_map(stand_in));
}

/// The bytes to send for a text.
pub fn encode(text: &str) -> Cow<'_, [u8]> {
    if !text.as_bytes().contains(&LEADING_BYTE) {
        return Cow::Borrowed(text.as_bytes());
    }
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        if STAND_INS.contains(&c) {
            bytes.push(c as u8)
        } else {
            bytes.extend(c.encode_utf8(&mut [0; 4]).bytes())
        }
    }
    Cow::Owned(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_unchanged() {
        for bytes in [
            &b"caf\xe9"[..],
            b"\xf4\x8f",
            b"\xff\x80'",
            "\u{10FFE9} é \u{10FF7F}".as_bytes(),
            b"",
        ] {
            assert_eq!(encode(&decode(bytes)), bytes);
        }
        assert_eq!(decode("café 港".as_bytes()), "café 港");
    }
}
