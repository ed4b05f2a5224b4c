//! A real S3 server on loopback: SeaweedFS, with keys of our own making.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::LazyLock;

use serde_json::json;
use tempfile::TempDir;
use txferry_pgserver::free_port;

use crate::process::isolated;
use crate::wait_for;

/// Runs the server until a pipe from the test process closes, however that process ends. `$1` is
/// its folder.
const KEEPER: &str = r#"
    folder=$1
    shift
    "$@" </dev/null >"$folder/log" 2>&1 &
    read -r _
    kill -9 $!
    wait
    rm -rf "$folder""#;

/// The arguments of `weed`, but for its ports.
const ARGUMENTS: &[&str] = &[
    "server",
    "-dir=.",
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=200",
    "-s3",
    "-s3.config=s3.json",
    "-s3.port.iceberg=0",
    "-s3.localSocket=s3",
    "-filer.localSocket=filer",
];

/// The services of SeaweedFS. Each listens on two ports: one for HTTP and one for gRPC.
const SERVICES: [&str; 4] = ["s3", "filer", "master", "volume"];

/// A running server, which lasts as long as the test process.
#[derive(Debug)]
pub struct S3Server {
    port: u16,
    filer_port: u16,
    _keeper: Child,
}

impl S3Server {
    pub const KEY_ID: &str = "txferry-test";
    pub const SECRET: &str = "not-a-real-secret";

    /// The one server of this test process, which takes some seconds to start.
    pub fn shared() -> &'static Self {
        static SERVER: LazyLock<S3Server> = LazyLock::new(S3Server::start);
        &SERVER
    }

    fn start() -> Self {
        let weed = crate::tool("seaweedfs/bin/weed");
        assert!(
            weed.exists(),
            "{} is missing: run scripts/test",
            weed.display()
        );
        let folder = TempDir::with_prefix("txferry-s3-").unwrap().keep();
        Self::write_credentials(&folder.join("s3.json"));

        let ports = distinct_free_ports(2 * SERVICES.len());
        let mut command = isolated("/bin/sh");
        command
            .process_group(0)
            .current_dir(&folder)
            .env("TMPDIR", &folder)
            .args(["-c", KEEPER, "keeper"])
            .args([&folder, &weed])
            .args(ARGUMENTS);
        for (service, ports) in SERVICES.iter().zip(ports.chunks(2)) {
            command.arg(format!("-{service}.port={}", ports[0]));
            command.arg(format!("-{service}.port.grpc={}", ports[1]));
        }
        let keeper = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        wait_for("SeaweedFS listens", || {
            TcpStream::connect(("127.0.0.1", ports[0])).is_ok()
        });
        Self {
            port: ports[0],
            filer_port: ports[2],
            _keeper: keeper,
        }
    }

    fn write_credentials(path: &Path) {
        let identity = json!({
            "name": "test",
            "credentials": [{"accessKey": Self::KEY_ID, "secretKey": Self::SECRET}],
            "actions": ["Admin"],
        });
        std::fs::write(path, json!({"identities": [identity]}).to_string()).unwrap();
    }

    /// The URL of the S3 API.
    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The variables that lead txferry here.
    pub fn environment(&self) -> Vec<(String, String)> {
        vec![
            ("AWS_ACCESS_KEY_ID".into(), Self::KEY_ID.into()),
            ("AWS_SECRET_ACCESS_KEY".into(), Self::SECRET.into()),
            ("AWS_ENDPOINT_URL".into(), self.endpoint()),
        ]
    }

    /// Makes a bucket, and gives its `s3://` URL.
    pub fn bucket(&self, name: &str) -> String {
        let mut filer = TcpStream::connect(("127.0.0.1", self.filer_port)).unwrap();
        write!(
            filer,
            "POST /buckets/{name}/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
        )
        .unwrap();
        let mut answer = String::new();
        filer.read_to_string(&mut answer).unwrap();
        assert!(
            answer.starts_with("HTTP/1.0 201"),
            "cannot make the bucket {name}: {answer}"
        );
        format!("s3://{name}")
    }
}

fn distinct_free_ports(count: usize) -> Vec<u16> {
    let mut ports = BTreeSet::new();
    while ports.len() < count {
        ports.insert(free_port().unwrap());
    }
    ports.into_iter().collect()
}
