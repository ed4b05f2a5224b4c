//! Connection strings are only parsed here, never used. Whatever follows a password, it is not shown.
#![no_main]

use txferry_pgwire::ConnInfo;

const SECRET: &str = "Zq7vLk";

libfuzzer_sys::fuzz_target!(|text: &str| {
    drop(ConnInfo::parse(text));
    for start in [
        format!("postgres://me:{SECRET}@"),
        format!("password={SECRET} "),
    ] {
        let shown = match ConnInfo::parse(&format!("{start}{text}")) {
            Ok(info) => format!("{info} {info:?}"),
            Err(error) => format!("{error:?}"),
        };
        assert!(
            !shown.contains(SECRET) || text.contains(SECRET) || text.contains('%'),
            "{shown}"
        );
    }
});
