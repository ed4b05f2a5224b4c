//! A real S3 server on loopback: SeaweedFS, with keys of our own making.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::sync::LazyLock;

use txferry_pgserver::free_port;

use crate::process::isolated;
use crate::wait_for;

/// Runs the server until a pipe from the test process closes, however that process ends. `$1` is
/// its folder.
const KEEPER: &str = r#"folder=$1; shift; "$@" </dev/null >"$folder/log" 2>&1 & read -r _; kill -9 $!; wait; rm -rf "$folder""#;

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
        let folder = tempfile::Builder::new()
            .prefix("txferry-s3-")
            .tempdir()
            .unwrap()
            .keep();
        let credentials =
            serde_json::json!([{"accessKey": Self::KEY_ID, "secretKey": Self::SECRET}]);
        let identity =
            serde_json::json!({"name": "test", "credentials": credentials, "actions": ["Admin"]});
        std::fs::write(
            folder.join("s3.json"),
            serde_json::json!({"identities": [identity]}).to_string(),
        )
        .unwrap();

        let mut ports = std::collections::BTreeSet::new();
        while ports.len() < 8 {
            ports.insert(free_port().unwrap());
        }
        let ports: Vec<u16> = ports.into_iter().collect();
        let mut command = isolated("/bin/sh");
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command
            .args(["-c", KEEPER, "keeper"])
            .args([&folder, &weed])
            .current_dir(&folder)
            .env("TMPDIR", &folder);
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        command.args([
            "-master.peers=none",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=200",
        ]);
        command.args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3",
            "-filer.localSocket=filer",
        ]);
        for (part, ports) in ["s3", "filer", "master", "volume"]
            .iter()
            .zip(ports.chunks(2))
        {
            command.args([
                format!("-{part}.port={}", ports[0]),
                format!("-{part}.port.grpc={}", ports[1]),
            ]);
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

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The variables that lead txferry here.
    pub fn environment(&self) -> Vec<(String, String)> {
        let keys = [
            ("AWS_ACCESS_KEY_ID", Self::KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET),
        ];
        let keys = keys.map(|(name, value)| (name.to_owned(), value.to_owned()));
        keys.into_iter()
            .chain([("AWS_ENDPOINT_URL".to_owned(), self.endpoint())])
            .collect()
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
