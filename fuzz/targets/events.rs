//! Events, and the rows and schema notes in them.
#![no_main]

use txferry_core::event::{Block, events};
use txferry_stream::row::RowChange;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for event in events(bytes).flatten() {
        let mut block = Block::default();
        block.push(event);
        assert_eq!(events(block.bytes()).next().unwrap().unwrap(), event);
        if let Ok(change) = RowChange::decode(event.kind, event.payload) {
            change
                .old
                .iter()
                .chain(&change.new)
                .for_each(|row| assert_eq!(row.cells().count(), change.width));
        }
    }
    drop(str::from_utf8(bytes).map(txferry_pgschema::Note::parse));
});
