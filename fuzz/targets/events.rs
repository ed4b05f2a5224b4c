//! Events, and the rows and control events in them.
#![no_main]

use txferry_core::event::{Block, events};
use txferry_stream::row::RowChange;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for event in events(bytes).flatten() {
        let mut block = Block::default();
        block.push(event);
        assert_eq!(events(block.bytes()).next().unwrap().unwrap(), event);
        if let Ok(change) = RowChange::decode(event.kind, event.payload) {
            for row in [&change.old, &change.new].into_iter().flatten() {
                assert_eq!(row.cells().count(), change.width);
            }
        }
    }
    if let Ok(text) = str::from_utf8(bytes) {
        let _ = txferry_pgschema::ControlEvent::parse(text);
    }
});
