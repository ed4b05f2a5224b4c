//! Each way in has a role that can come in by no other, so that success proves the way.

use std::path::Path;
use std::process::Command;

use txferry_core::{ErrorKind, Result};
use txferry_pgserver::Server;
use txferry_pgwire::{Conn, ConnInfo, Options};

use crate::{echo_in_bulk, value};

const HBA: &str = "host all postgres 127.0.0.1/32 trust
host all clear 127.0.0.1/32 password
host all hashed 127.0.0.1/32 md5
hostnossl all exposed 127.0.0.1/32 scram-sha-256
hostssl all sealed 127.0.0.1/32 scram-sha-256
hostssl all client 127.0.0.1/32 cert
local all nearby trust
";
const ROLES: &str =
    "create role clear login password 'pé'; create role exposed login password 'pé';
    create role sealed login password 'pé'; create role client login; create role nearby login;
    set password_encryption = md5; create role hashed login password 'pé'";

/// Certificates as PostgreSQL's manual makes them, and one as a public authority would.
const CERTIFICATES: &str = "
    key='-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
    openssl req -x509 $key -sha384 -subj /CN=ca -keyout ca.key -out ca.crt
    openssl req -x509 $key -subj /CN=ca -keyout stranger.key -out stranger.crt
    openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=localhost -keyout own.key -out own.crt
    sign() {
        name=$1; openssl req -new $key -subj /CN=$2 -keyout $name.key -out $name.csr; shift 2
        openssl x509 -req -in $name.csr -CA ca.crt -CAkey ca.key -CAcreateserial \
            -out $name.crt \"$@\"
    }
    echo subjectAltName=DNS:localhost > names
    sign modern elsewhere.invalid -extfile names -sha384
    sign old localhost
    sign client client";

fn connect(server: &Server, pairs: &str) -> Result<Conn> {
    let text = format!(
        "host=localhost hostaddr=127.0.0.1 port={} dbname=postgres password=pé {pairs}",
        server.port()
    );
    Conn::connect(&ConnInfo::parse(&text)?, &Options::default())
}

fn assert_refused(server: &Server, pairs: &str, cause: &str) {
    let error = connect(server, pairs).expect_err(pairs);
    assert!(
        error.kind() == ErrorKind::Failed && error.to_string().contains(cause),
        "{pairs}: {error:?}"
    );
}

fn serve(server: &Server, folder: &Path, name: &str, protocol: &str) {
    for (from, to) in [
        (format!("{name}.crt"), "server.crt"),
        (format!("{name}.key"), "server.key"),
        ("ca.crt".into(), "ca.crt"),
    ] {
        server
            .write_file(to, &std::fs::read(folder.join(from)).unwrap())
            .unwrap();
    }
    server
        .configure(&[
            ("ssl", "on"),
            ("ssl_ca_file", "ca.crt"),
            ("ssl_max_protocol_version", protocol),
        ])
        .unwrap();
    server.restart().unwrap();
}

#[test]
fn every_way_in_works_and_every_check_refuses() {
    let folder = tempfile::tempdir().unwrap();
    let made = Command::new("sh")
        .args(["-ec", CERTIFICATES])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    let file = |name: &str| folder.path().join(name).display().to_string();
    let server = Server::start(&[]).unwrap();
    connect(&server, "user=postgres")
        .unwrap()
        .execute(ROLES)
        .unwrap();
    server.write_file("pg_hba.conf", HBA.as_bytes()).unwrap();
    let sockets = server.data().display().to_string();
    server
        .configure(&[("unix_socket_directories", &sockets)])
        .unwrap();

    for (name, root, protocol) in [
        ("own", "own", "TLSv1.3"),
        ("old", "ca", "TLSv1.2"),
        ("old", "ca", "TLSv1.3"),
        ("modern", "ca", "TLSv1.3"),
    ] {
        serve(&server, folder.path(), name, protocol);
        let trusting = format!(
            "user=sealed channel_binding=require sslrootcert={}",
            file(&format!("{root}.crt"))
        );
        connect(&server, "user=sealed sslmode=require").expect(name);
        connect(&server, &format!("{trusting} sslmode=verify-full")).expect(name);
        connect(
            &server,
            &format!("{trusting} sslmode=verify-ca host=elsewhere.invalid"),
        )
        .expect(name);
        assert_refused(
            &server,
            &format!("{trusting} sslmode=verify-full host=elsewhere.invalid"),
            "host name",
        );
        for mode in ["require", "verify-ca", "verify-full"] {
            assert_refused(
                &server,
                &format!(
                    "user=sealed sslmode={mode} sslrootcert={}",
                    file("stranger.crt")
                ),
                "certificate",
            );
        }
    }

    let certified = |name: &str| format!("user=client sslcert={0}.crt sslkey={0}.key", file(name));
    let nearby = format!("user=nearby hostaddr='' host={sockets} sslmode=require");
    for pairs in [
        "user=clear",
        "user=hashed",
        "user=exposed",
        "user=sealed",
        "user=sealed sslmode=allow",
        &certified("client"),
        &nearby,
    ] {
        let user = value(
            &mut connect(&server, pairs).expect(pairs),
            "select 'user=' || current_user",
        );
        assert!(pairs.starts_with(&user));
    }
    for user in ["clear", "hashed", "sealed"] {
        assert_refused(
            &server,
            &format!("user={user} password=wrong"),
            "password authentication failed",
        );
    }
    assert_refused(
        &server,
        "user=sealed password='' passfile=/dev/null",
        "none was given",
    );
    assert_refused(&server, "user=sealed sslmode=disable", "pg_hba.conf");
    assert_refused(&server, "user=exposed sslmode=require", "pg_hba.conf");
    assert_refused(
        &server,
        "user=clear channel_binding=require",
        "channel_binding",
    );
    assert_refused(
        &server,
        "user=clear require_auth=scram-sha-256",
        "require_auth",
    );
    assert_refused(&server, "user=client sslmode=require", "certificate");
    echo_in_bulk(&mut connect(&server, "user=sealed").unwrap());
}

/// The verifier is that of the password `pé`, as a server with `scram_iterations` makes it.
#[test]
fn a_password_that_is_hashed_600_000_times_logs_in() {
    const VERIFIER: &str = "SCRAM-SHA-256$600000:MDEyMzQ1Njc4OWFiY2RlZg==\
        $WJZ21Qr6Noy8N95qfCas14E7fUNQosFROLmG0ui19LA=:\
        hTrOFjqDWHhN5Fp6MnOQoE7o0pZDJe06FQk5oUKz9xk=";
    let server = Server::start(&[]).unwrap();
    let create = format!("create role exposed login password '{VERIFIER}'");
    let mut admin = connect(&server, "user=postgres").unwrap();
    admin.execute(&create).unwrap();
    let rules = b"host all exposed 127.0.0.1/32 scram-sha-256\n";
    server.write_file("pg_hba.conf", rules).unwrap();
    server.restart().unwrap();
    connect(&server, "user=exposed require_auth=scram-sha-256").unwrap();
}

#[test]
fn target_session_attrs_passes_over_the_wrong_kind_of_server() {
    let frozen = Server::start(&[("default_transaction_read_only", "on")]).unwrap();
    let other = Server::start(&[]).unwrap();
    let ports = [frozen.port(), other.port()];
    let chosen = |attrs: &str, replication: bool| {
        let text = format!(
            "host=127.0.0.1,127.0.0.1 port={},{} user=postgres target_session_attrs={attrs}",
            ports[0], ports[1]
        );
        let options = Options {
            replication,
            ..Options::default()
        };
        match Conn::connect(&ConnInfo::parse(&text).unwrap(), &options) {
            Ok(mut conn) => Some(conn.simple("show port").unwrap()[0].parse(0).unwrap()),
            Err(error) if error.is_transient() => None,
            Err(error) => panic!("{attrs}: {error:?}"),
        }
    };
    let [first, second] = ports.map(Some);
    for (attrs, expected) in [
        ("any", first),
        ("read-write", second),
        ("read-only", first),
        ("primary", first),
        ("standby", None),
        ("prefer-standby", first),
    ] {
        assert_eq!(chosen(attrs, false), expected, "{attrs}");
        assert_eq!(chosen(attrs, true), expected, "{attrs}");
    }

    other.write_file("standby.signal", b"").unwrap();
    other.restart().unwrap();
    for (attrs, expected) in [
        ("read-write", None),
        ("standby", second),
        ("prefer-standby", second),
    ] {
        assert_eq!(chosen(attrs, false), expected, "{attrs}");
    }
}
