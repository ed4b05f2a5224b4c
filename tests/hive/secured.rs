//! A metastore behind Kerberos, TLS and the compact protocol, with MIT's own KDC.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use txferry_test_support::{free_port, run, wait_for};

use crate::kit::{FIRST, Warehouse, at_exit};
use crate::trial::{LEDGER, Trial, take_turn};

/// Makes a realm and a certificate for 127.0.0.1 in the present folder. `$1` is the KDC's port.
const SET_UP: &str = r#"set -e
cat > krb5.conf <<END
[libdefaults]
default_realm = KIT.TEST
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
udp_preference_limit = 1
[kdcdefaults]
kdc_listen = 127.0.0.1:$1
kdc_tcp_listen = 127.0.0.1:$1
[realms]
KIT.TEST = {
  kdc = 127.0.0.1:$1
  database_name = $PWD/principals
  key_stash_file = $PWD/stash
}
END
kdb5_util create -s -P made-up
for name in hive/127.0.0.1 ferry; do
  kadmin.local addprinc -randkey +requires_preauth $name
  kadmin.local ktadd -k "${name%/*}.keytab" $name
done
openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=kit -keyout key.pem -out cert.pem \
  -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
openssl pkcs12 -export -in cert.pem -inkey key.pem -out store.p12 -passout pass:made-up \
  -keypbe PBE-SHA1-3DES -certpbe PBE-SHA1-3DES -macalg sha1"#;

fn shell(folder: &Path, script: &str, argument: &str) {
    let settings = folder.join("krb5.conf");
    let mut command = Command::new("/bin/sh");
    command
        .current_dir(folder)
        .env("KRB5_CONFIG", &settings)
        .env("KRB5_KDC_PROFILE", &settings);
    run(
        command.args([
            "-c",
            &format!("PATH=$PATH:/usr/sbin\n{script}"),
            "sh",
            argument,
        ]),
        "",
    )
    .succeeded();
}

#[test]
#[ignore = "long"]
fn a_metastore_is_reached_through_kerberos_and_tls_with_a_keytab_or_a_ticket() {
    let _turn = take_turn();
    let realm = tempfile::tempdir().unwrap();
    let port = free_port().unwrap();
    let path = |name: &str| realm.path().join(name).display().to_string();
    shell(realm.path(), SET_UP, &port.to_string());
    let serve = "KRB5_CONFIG=$1 KRB5_KDC_PROFILE=$1 PATH=$PATH:/usr/sbin krb5kdc -n </dev/null & \
        read -r _; kill $!";
    let mut kdc = at_exit(serve, &[Path::new(&path("krb5.conf"))]);
    wait_for("the KDC listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let settings = format!(
        "--hive4 hadoop.security.authentication=kerberos hadoop.rpc.protection=privacy \
         hive.metastore.sasl.enabled=true \
         yarn.resourcemanager.principal=hive/127.0.0.1@KIT.TEST \
         hive.metastore.kerberos.principal=hive/127.0.0.1@KIT.TEST \
         hive.metastore.kerberos.keytab.file={} \
         hive.metastore.thrift.compact.protocol.enabled=true hive.metastore.use.SSL=true \
         hive.metastore.keystore.path={store} hive.metastore.keystore.password=made-up \
         hive.metastore.keystore.type=PKCS12 \
         hive.metastore.truststore.path={store} hive.metastore.truststore.password=made-up \
         hive.metastore.truststore.type=PKCS12",
        path("hive.keytab"),
        store = path("store.p12"),
    );
    let java = [(
        "JAVA_TOOL_OPTIONS",
        format!("-Djava.security.krb5.conf={}", path("krb5.conf")),
    )];
    let secured: &'static Warehouse = Box::leak(Box::new(Warehouse::start(
        &settings.split(' ').collect::<Vec<_>>(),
        &java,
    )));

    let mut trial = Trial::between(&FIRST, secured, LEDGER);
    trial.ferry.environment.extend([
        ("KRB5_CONFIG".into(), path("krb5.conf")),
        ("KRB5CCNAME".into(), path("tickets")),
    ]);
    trial.ferry.to += "?protocol=compact&principal=hive/_HOST@KIT.TEST&tls=true";
    assert_eq!(
        trial.ferry.call("run", &[]).names("TLS failed").code,
        Some(1)
    );
    trial.ferry.to += &format!("&ca_file={}", path("cert.pem"));
    assert_eq!(trial.ferry.call("run", &[]).names("kinit").code, Some(1));
    trial
        .ferry
        .with(|it| {
            it.environment
                .push(("KRB5_CLIENT_KTNAME".into(), path("ferry.keytab")))
        })
        .catch_up();
    trial.source.sql("INSERT INTO ledger VALUES (1)");
    shell(
        realm.path(),
        r#"kinit -k -t ferry.keytab -c "$1" ferry"#,
        &path("tickets"),
    );
    trial.ferry.catch_up();
    trial.assert_settled();
    kdc.wait().unwrap();
}
