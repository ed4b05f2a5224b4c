//! Warehouses on loopback. Each stops, and its folder goes, when the test process ends in any way.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use base64::Engine;
use txferry_test_support::{Background, PATIENCE, S3Server};

pub const HIVEKIT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hivekit/hivekit");

/// Hive 3, with its files in a folder.
pub static FIRST: LazyLock<Warehouse> = LazyLock::new(|| Warehouse::start(&with_s3(&[]), &[]));
/// Hive 3, with its files in HDFS.
pub static SECOND: LazyLock<Warehouse> =
    LazyLock::new(|| Warehouse::start(&with_s3(&["--hdfs"]), &[]));
/// Hive 4 over the framed transport, with a notification log.
pub static HIVE4: LazyLock<Warehouse> = LazyLock::new(|| {
    let settings = [
        "hive.metastore.thrift.framed.transport.enabled=true",
        "hive.metastore.transactional.event.listeners=KitListener",
    ];
    let mut warehouse = Warehouse::start(&[&["--hive4"], &settings[..]].concat(), &[]);
    warehouse.url += "?transport=framed";
    warehouse
});

/// Adds to a warehouse's flags the settings for the tests' S3 server.
fn with_s3(flags: &[&str]) -> Vec<String> {
    let settings = [
        "--s3".to_owned(),
        format!("fs.s3a.endpoint={}", S3Server::shared().endpoint()),
        format!("fs.s3a.access.key={}", S3Server::KEY_ID),
        format!("fs.s3a.secret.key={}", S3Server::SECRET),
        "fs.s3a.aws.credentials.provider=org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"
            .to_owned(),
        "fs.s3a.path.style.access=true".to_owned(),
    ];
    flags
        .iter()
        .map(|flag| flag.to_string())
        .chain(settings)
        .collect()
}

/// Starts a shell script, with `$1` and so on, in a process group of its own. Its input ends when
/// the test process does or the child is dropped, so it can clean up after a `read`.
pub fn at_exit(script: &str, arguments: &[&Path]) -> Child {
    let mut keeper = Command::new("/bin/sh");
    keeper
        .process_group(0)
        .args(["-c", script, "keeper"])
        .args(arguments);
    keeper
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

/// A metastore, with a server that runs HiveQL on it.
pub struct Warehouse {
    pub url: String,
    /// The URL that its files are under.
    pub files: String,
    pub folder: PathBuf,
    _keeper: Child,
}

impl Warehouse {
    pub fn start(flags: &[impl AsRef<str>], environment: &[(&str, String)]) -> Self {
        let folder = tempfile::Builder::new()
            .prefix("txferry-hive-")
            .tempdir()
            .unwrap()
            .keep()
            .canonicalize()
            .unwrap();
        let keeper = at_exit(
            r#"read -r _; "$1" stop "$2"; rm -rf "$2""#,
            &[Path::new(HIVEKIT), &folder],
        );
        let mut start = Command::new(HIVEKIT);
        start
            .arg("start")
            .arg(&folder)
            .args(flags.iter().map(AsRef::as_ref))
            .arg("hive.lock.numretries=10");
        let started = Background::start(start.envs(environment.iter().cloned()))
            .wait_at_most(Duration::from_secs(900));
        let files = std::fs::read_to_string(folder.join("hdfs.url"))
            .unwrap_or(format!("file://{}", folder.display()));
        Self {
            url: started.succeeded().stdout.trim().to_owned(),
            files,
            folder,
            _keeper: keeper,
        }
    }

    pub fn session(&self) -> Session {
        let port: u16 = std::fs::read_to_string(self.folder.join("sql.port"))
            .unwrap()
            .parse()
            .unwrap();
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Session(BufReader::new(socket))
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> Vec<String> {
        self.session().sql(script)
    }

    /// SQL on the metastore's own database.
    #[track_caller]
    pub fn metastore(&self, query: &str) -> Vec<String> {
        self.sql(&format!("!metastore {query}"))
    }

    /// All values that a query on the metastore's own database returns, row after row.
    #[track_caller]
    pub fn numbers(&self, query: &str) -> Vec<u64> {
        self.metastore(query)
            .iter()
            .flat_map(|row| row.split('\t'))
            .map(|it| it.parse().unwrap())
            .collect()
    }

    pub fn open_txns(&self) -> Vec<u64> {
        self.numbers("SELECT TXN_ID FROM TXNS WHERE TXN_STATE = 'o' ORDER BY 1")
    }

    pub fn has_aborted(&self, txn: u64) -> bool {
        !self
            .numbers(&format!(
                "SELECT TXN_ID FROM TXNS WHERE TXN_STATE = 'a' AND TXN_ID = {txn}"
            ))
            .is_empty()
    }

    /// A policy's rows in `REPL_TXN_MAP`, each as its source and its target transaction.
    pub fn txn_map(&self, policy: &str) -> Vec<(u64, u64)> {
        let query =
            "SELECT RTM_SRC_TXN_ID, RTM_TARGET_TXN_ID FROM REPL_TXN_MAP WHERE RTM_REPL_POLICY";
        self.numbers(&format!("{query} = '{policy}' ORDER BY 1"))
            .chunks(2)
            .map(|row| (row[0], row[1]))
            .collect()
    }

    pub fn latest_event(&self) -> u64 {
        self.numbers("SELECT NEXT_EVENT_ID - 1 FROM NOTIFICATION_SEQUENCE")[0]
    }
}

/// One connection. Dropping it aborts its transaction.
pub struct Session(BufReader<TcpStream>);

impl Session {
    /// Statements end with `;` and a space or a line break. Lines that start with `--` are
    /// comments.
    pub fn try_sql(&mut self, script: &str) -> Result<Vec<String>, String> {
        let lines: Vec<&str> = script
            .lines()
            .filter(|line| !line.starts_with("--"))
            .collect();
        let script = lines.join(" ") + " ";
        let mut rows = Vec::new();
        for statement in script.split("; ").map(str::trim) {
            if !statement.is_empty() {
                rows.extend(self.execute(statement)?);
            }
        }
        Ok(rows)
    }

    /// The server answers with a line `R ROW` for each row, and then with `K` or an error.
    fn execute(&mut self, statement: &str) -> Result<Vec<String>, String> {
        let request = base64::engine::general_purpose::STANDARD.encode(statement) + "\n";
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let mut rows = Vec::new();
        for line in (&mut self.0).lines().map(Result::unwrap) {
            match line.strip_prefix("R ") {
                Some(row) => rows.push(row.to_owned()),
                None if line == "K" => return Ok(rows),
                None => return Err(format!("{line}\n  in: {statement}")),
            }
        }
        Err(format!("the connection was lost\n  in: {statement}"))
    }

    #[track_caller]
    pub fn sql(&mut self, script: &str) -> Vec<String> {
        self.try_sql(script)
            .unwrap_or_else(|error| panic!("{error}"))
    }
}

impl Drop for Session {
    /// Hive closes its end once it has released the session's locks.
    fn drop(&mut self) {
        let _ = self.0.get_ref().shutdown(Shutdown::Write);
        let _ = std::io::copy(&mut self.0, &mut std::io::sink());
    }
}
