//! Every command connects as libpq would, and none shows or stores a password. `txferry-pgwire`
//! tests each way in.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use txferry_test_support::{Cluster, Trial, Version, free_port, run};

const SECRET: &str = "Zq7vLk";
const PASSWORD: &str = "Zq7vLk p@:/é";
const ENCODED: &str = "Zq7vLk%20p%40%3A%2F%C3%A9";

#[test]
fn tls_and_a_password_serve_every_command_at_both_ends() {
    let clusters = [(); 2].map(|()| Cluster::private(Version::of_this_test(), &[]));
    let folder = tempfile::tempdir().unwrap();
    let request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=127.0.0.1 -keyout server.key -out server.crt";
    run(
        Command::new("openssl")
            .args(request.split(' '))
            .current_dir(&folder),
        "",
    )
    .succeeded();
    for cluster in &clusters {
        for name in ["server.key", "server.crt"] {
            cluster
                .write_file(name, &std::fs::read(folder.path().join(name)).unwrap())
                .unwrap();
        }
        cluster
            .write_file(
                "pg_hba.conf",
                b"host all postgres all trust\nhostssl all keeper all scram-sha-256\n",
            )
            .unwrap();
        cluster.configure(&[("ssl", "on")]).unwrap();
        cluster.restart().unwrap();
        cluster.admin().sql(&format!(
            "create role keeper superuser login password '{PASSWORD}'"
        ));
    }
    let [source_port, target_port] = clusters.each_ref().map(|cluster| cluster.port());
    let [source, target] = clusters;
    let trial = Trial::between(
        source,
        target,
        "create table t (id serial primary key); insert into t default values",
    );
    let root = folder.path().join("server.crt").display().to_string();
    let mut ferry = trial.ferry.with(|ferry| {
        ferry.from =
            format!("postgres://keeper:{ENCODED}@127.0.0.1:{source_port}/trial?sslmode=verify-full&sslrootcert={root}");
        ferry.to = format!("host=127.0.0.1 port={target_port} dbname=trial user=keeper sslmode=require");
    });
    let mut said = trial.refuses(&ferry, "run", "password").text();
    let pgpass = ferry.folder().join(".pgpass");
    std::fs::write(
        &pgpass,
        format!(
            "\u{feff}*:{target_port}:*:keeper:{}\r\n",
            PASSWORD.replace(':', "\\:")
        ),
    )
    .unwrap();
    std::fs::set_permissions(&pgpass, std::fs::Permissions::from_mode(0o600)).unwrap();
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

    said += &(ferry.succeeds("doctor", &[]).text() + &ferry.catch_up().text());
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
    assert_eq!(
        run(
            Command::new("grep").args(["-rl", SECRET]).arg(&ferry.state),
            ""
        )
        .code,
        Some(1)
    );
    ferry.succeeds("drop", &["--yes"]);
}
