//! What one of Thrift's three encodings decodes, it can encode and decode again.
#![no_main]

// The module is private to its crate, so it is compiled in here.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../crates/hive/src/thrift/mod.rs"]
mod thrift;

use thrift::json;
use thrift::wire::Protocol;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for protocol in [Protocol::Binary, Protocol::Compact] {
        let _ = protocol.read_reply(&mut &*bytes);
        if let Ok(value) = protocol.decode(bytes) {
            let encoded = protocol.encode(&value);
            assert_eq!(
                protocol.encode(&protocol.decode(&encoded).unwrap()),
                encoded
            );
        }
    }
    if let Ok(Ok(value)) = str::from_utf8(bytes).map(json::decode) {
        json::decode(&json::encode(&value)).unwrap();
    }
});
