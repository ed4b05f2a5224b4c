//! Gives the target something to load while the source decodes a long slice.
//!
//! A transaction cannot be read in parts: each call sends it from its start. But two calls that
//! start from the same place send the same messages. So a second session reads the slice's first
//! part, the preview, while the first decodes the whole, and the whole's first messages are then
//! skipped.
//!
//! Invariant: what is accepted is the answer of one call. The skipped messages must equal the
//! preview's, byte for byte, and they do not if, say, a transaction aborts between the two calls.
//! The slice is then read again.

use std::hash::{BuildHasher, RandomState};

use txferry_stream::pgoutput;
use xxhash_rust::xxh3::Xxh3;

/// What is remembered of a run of messages.
struct Seen {
    digest: Xxh3,
    messages: u64,
}

/// Takes a preview off the front of a slice.
pub struct Skipper {
    preview: Seen,
    skipped: Seen,
    agrees: Option<bool>,
}

impl Seen {
    #[inline]
    fn add(&mut self, message: &[u8]) {
        // Each session describes a table again whenever its own cache is invalidated, as by an
        // ANALYZE.
        if !pgoutput::is_description(message) {
            self.digest.update(&message.len().to_le_bytes());
            self.digest.update(message);
            self.messages += 1;
        }
    }
}

impl Skipper {
    pub fn new() -> Self {
        let seed = RandomState::new().hash_one(());
        let seen = || Seen {
            digest: Xxh3::with_seed(seed),
            messages: 0,
        };
        Self {
            preview: seen(),
            skipped: seen(),
            agrees: None,
        }
    }

    #[inline]
    pub fn preview(&mut self, message: &[u8]) {
        self.preview.add(message);
    }

    /// Takes the whole slice's next message, and says whether it follows the preview. None does if
    /// the two differ.
    #[inline]
    pub fn is_new(&mut self, message: &[u8]) -> bool {
        if self.skipped.messages < self.preview.messages {
            self.skipped.add(message);
            return false;
        }
        self.agrees()
    }

    pub fn agrees(&mut self) -> bool {
        let Self {
            preview,
            skipped,
            agrees,
        } = self;
        *agrees.get_or_insert_with(|| {
            (preview.messages, preview.digest.digest128())
                == (skipped.messages, skipped.digest.digest128())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The messages of `whole` that are accepted, and whether the two agree.
    fn skip(preview: &str, whole: &str) -> (String, bool) {
        let mut skipper = Skipper::new();
        for message in preview.split_whitespace() {
            skipper.preview(message.as_bytes());
        }
        let new: Vec<_> = whole
            .split_whitespace()
            .filter(|message| skipper.is_new(message.as_bytes()))
            .collect();
        (new.join(" "), skipper.agrees())
    }

    #[test]
    fn only_what_follows_the_preview_is_new() {
        assert_eq!(skip("S I1 E", "S I1 E S I2 E c"), ("S I2 E c".into(), true));
        assert_eq!(skip("S I1 E", "S I1 E"), (String::new(), true));
        assert_eq!(skip("", "R B I1 C"), ("R B I1 C".into(), true));
    }

    #[test]
    fn the_sessions_may_describe_tables_at_different_places() {
        assert_eq!(
            skip("S R I1 Y R I2 E", "S R I1 I2 R E S R I3 E"),
            ("S R I3 E".into(), true)
        );
    }

    #[test]
    fn nothing_is_new_after_any_other_difference() {
        for whole in [
            "S I1 I3 E c",
            "S I2 I1 E c",
            "S I1 E S I2 E c",
            "S I1I 2 E c",
            "S I1 I2",
            "",
        ] {
            assert_eq!(skip("S I1 I2 E", whole), (String::new(), false), "{whole}");
        }
    }
}
