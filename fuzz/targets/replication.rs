//! Any bytes from a server, which is a thread of this process behind a socket in a temporary folder.
#![no_main]

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use txferry_core::Result;
use txferry_pgwire::{Conn, ConnInfo, Options};

/// AuthenticationOk, ReadyForQuery and CopyBothResponse.
const GREETING: [&[u8]; 3] = [
    b"R\0\0\0\x08\0\0\0\0",
    b"Z\0\0\0\x05I",
    b"W\0\0\0\x07\0\0\0",
];

fn converse(info: &ConnInfo, stage: usize) -> Result<()> {
    let mut conn = Conn::connect(info, &Options::default())?;
    if stage < GREETING.len() {
        return conn
            .simple("select")
            .and_then(|_| conn.query("select", &[]))
            .and_then(|_| conn.copy_out("copy", |_| Ok(())))
            .map(drop);
    }
    conn.start_copy_both("start")?;
    loop {
        conn.receive(Duration::from_secs(1), |_| Ok(()))?;
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (stage, folder) = (
        usize::from(input.0) % (GREETING.len() + 1),
        tempfile::tempdir().unwrap(),
    );
    let listener = UnixListener::bind(folder.path().join(".s.PGSQL.5432")).unwrap();
    let address = format!(
        "host={} hostaddr='' port=5432 user=me password=mine",
        folder.path().display()
    );
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut client = listener.accept()?.0;
            drop(listener);
            client.write_all(&[&GREETING[..stage].concat(), input.1].concat())?;
            client.shutdown(Shutdown::Write)?;
            io::copy(&mut client, &mut io::sink())
        });
        drop(converse(&ConnInfo::parse(&address).unwrap(), stage));
    });
});
