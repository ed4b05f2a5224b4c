//! Every command connects as libpq would, and none shows or stores a password. `txferry-pgwire`
//! tests each way in.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use txferry_test_support::{Cluster, Trial, Version, free_port, run};

const SECRET: &str = "Zq7vLk";
const PASSWORD: &str = "Zq7vLk p@:/é";
const ENCODED: &str = "Zq7vLk%20p%40%3A%2F%C3%A9";

/// Makes a self-signed certificate for 127.0.0.1, as `server.crt` and `server.key`.
fn make_certificate(folder: &Path) {
    let request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
                   -subj /CN=127.0.0.1 -keyout server.key -out server.crt";
    let mut openssl = Command::new("openssl");
    openssl.args(request.split(' ')).current_dir(folder);
    run(&mut openssl, "").succeeded();
}

/// A server that lets the role `keeper` in only over TLS, and with its password.
fn secured_server(certificates: &Path) -> Cluster {
    let cluster = Cluster::private(Version::of_this_test(), &[]);
    for name in ["server.key", "server.crt"] {
        let content = std::fs::read(certificates.join(name)).unwrap();
        cluster.write_file(name, &content).unwrap();
    }
    let rules = b"host all postgres all trust\nhostssl all keeper all scram-sha-256\n";
    cluster.write_file("pg_hba.conf", rules).unwrap();
    cluster.configure(&[("ssl", "on")]).unwrap();
    cluster.restart().unwrap();
    cluster.admin().sql(&format!(
        "create role keeper superuser login password '{PASSWORD}'"
    ));
    cluster
}

/// Writes a pgpass file as a Windows editor would, with a byte order mark and CRLF.
fn write_pgpass(home: &Path, port: u16) {
    let path = home.join(".pgpass");
    let password = PASSWORD.replace(':', "\\:");
    std::fs::write(&path, format!("\u{feff}*:{port}:*:keeper:{password}\r\n")).unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn tls_and_a_password_serve_every_command_at_both_ends() {
    let folder = tempfile::tempdir().unwrap();
    make_certificate(folder.path());
    let source = secured_server(folder.path());
    let target = secured_server(folder.path());
    let source_port = source.port();
    let target_port = target.port();
    let trial = Trial::between(
        source,
        target,
        "create table t (id serial primary key); insert into t default values",
    );
    let root = folder.path().join("server.crt").display().to_string();
    let mut ferry = trial.ferry.clone();
    ferry.from = format!(
        "postgres://keeper:{ENCODED}@127.0.0.1:{source_port}/trial\
         ?sslmode=verify-full&sslrootcert={root}"
    );
    ferry.to =
        format!("host=127.0.0.1 port={target_port} dbname=trial user=keeper sslmode=require");
    let mut said = trial.refuses(&ferry, "run", "password").text();
    write_pgpass(ferry.folder(), target_port);
    ferry
        .environment
        .push(("TXFERRY_LOG_LEVEL".into(), "debug".into()));

    let closed = free_port().unwrap().to_string();
    for (right, wrong, cause) in [
        (ENCODED, SECRET, "password authentication failed"),
        ("postgres:", "postgress:", "URL must start"),
        ("/trial", "x/trial", "port"),
        ("/trial", "/nosuch", "nosuch"),
        (&format!(":{source_port}"), &format!(":{closed}"), "refused"),
        ("verify-full", "disable", "pg_hba.conf"),
    ] {
        let outcome = ferry
            .with(|ferry| ferry.from = ferry.from.replace(right, wrong))
            .call("run", &[])
            .names(cause);
        assert_ne!(outcome.code, Some(0));
        said += &outcome.text();
    }

    said += &ferry.succeeds("doctor", &[]).text();
    said += &ferry.catch_up().text();
    let mut runner = ferry.follow();
    trial.source.sql("insert into t default values");
    trial.settle(&mut runner);
    for (verb, more) in [
        ("status", &[][..]),
        ("verify", &[]),
        ("cutover", &["--yes"]),
    ] {
        said += &ferry.succeeds(verb, more).text();
    }
    said += &runner.terminate().succeeded().text();
    assert!(!said.contains(SECRET), "{said}");
    // grep exits 1 if it finds nothing.
    let mut search = Command::new("grep");
    search.args(["-rl", SECRET]).arg(&ferry.state);
    run(&mut search, "").exits_with(1);
    ferry.succeeds("drop", &["--yes"]);
}
