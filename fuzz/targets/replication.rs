//! The client survives any bytes from a server. The server is a thread of this process, behind a
//! socket in a temporary folder.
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

/// Talks to a server that sends the first `stage` messages of [`GREETING`], and then anything.
fn converse(info: &ConnInfo, stage: usize) -> Result<()> {
    let mut conn = Conn::connect(info, &Options::default())?;
    if stage < GREETING.len() {
        conn.simple("select")?;
        conn.query("select", &[])?;
        conn.copy_out("copy", |_| Ok(()))?;
        return Ok(());
    }
    conn.start_copy_both("start")?;
    loop {
        conn.receive(Duration::from_secs(1), |_| Ok(()))?;
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let stage = usize::from(input.0) % (GREETING.len() + 1);
    let folder = tempfile::tempdir().unwrap();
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
        let _ = converse(&ConnInfo::parse(&address).unwrap(), stage);
    });
});
