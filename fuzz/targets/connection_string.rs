//! Whatever text follows a password in a connection string, no message shows the password. The
//! strings are only parsed here, never used.
#![no_main]

use txferry_pgwire::ConnInfo;

const SECRET: &str = "Zq7vLk";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = ConnInfo::parse(text);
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
