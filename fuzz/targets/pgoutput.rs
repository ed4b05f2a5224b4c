//! The messages of PostgreSQL's logical decoding.
#![no_main]

use txferry_stream::pgoutput;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for in_stream in [false, true] {
        let _ = pgoutput::parse(bytes, in_stream);
    }
});
