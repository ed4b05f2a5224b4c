//! Modes, owners, ACLs, grants and the statistics of columns, and what `doctor` says stays behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use txferry_test_support::run;

use crate::kit::{FIRST, HIVE4, HIVEKIT, SECOND, Warehouse};
use crate::trial::{Database, Trial, take_turn};

/// Rows of the metastore's own tables about a database's tables, which the query calls `t`.
fn about_tables(db: &Database, query: &str) -> Vec<String> {
    let mut rows = db.warehouse.metastore(&format!(
        "{query} JOIN DBS d ON d.DB_ID = t.DB_ID WHERE d.NAME = '{}'",
        db.name
    ));
    rows.sort();
    rows
}

fn grants(db: &Database) -> Vec<String> {
    let query = "SELECT TBL_NAME, PRINCIPAL_NAME, TBL_PRIV FROM TBL_PRIVS p JOIN TBLS t ON t.TBL_ID = p.TBL_ID";
    about_tables(db, query)
}

fn statistics(db: &Database) -> [Vec<String>; 2] {
    let columns = "SELECT COLUMN_NAME, LONG_LOW_VALUE, LONG_HIGH_VALUE, NUM_NULLS FROM";
    [
        "TAB_COL_STATS s JOIN TBLS t ON t.TBL_ID = s.TBL_ID",
        "PART_COL_STATS s JOIN PARTITIONS p ON p.PART_ID = s.PART_ID JOIN TBLS t ON t.TBL_ID = p.TBL_ID",
    ]
    .map(|tables| about_tables(db, &format!("{columns} {tables}")))
}

#[test]
fn modes_and_acls_cross_between_hdfs_and_the_local_disk() {
    let _turn = take_turn();
    let trial = Trial::to_disk("CREATE TABLE t (id INT)");
    let Trial {
        source,
        target,
        ferry,
        ..
    } = &trial;
    let folder = source.location("t");
    source.sql(&format!(
        "dfs -touchz {folder}/secret {folder}/shared; dfs -chmod 600 {folder}/secret {folder}/shared;
         dfs -chmod 750 {folder}; dfs -setfacl -m user:nobody:r-- {folder}/shared;
         dfs -setfacl -m default:user:nobody:r-x {folder}"
    ));
    ferry.catch_up();
    let copy = target.folder_of("t");
    let mode = |name| copy.join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["", "secret", "shared"].map(mode), [0o750, 0o600, 0o640]);

    fs::set_permissions(copy.join("secret"), Permissions::from_mode(0o400)).unwrap();
    let mut onward = Trial::of(target, &SECOND, "*");
    onward.target.name += "_back";
    onward
        .ferry
        .succeeds("run", &["--target-db", &onward.target.name]);
    let acls = |db: &Database| {
        let mut lines = db.sql(&format!("dfs -getfacl -R {}", db.location("t")));
        lines.retain(|line| !line.starts_with('#'));
        lines
    };
    source.sql(&format!("dfs -chmod 400 {folder}/secret"));
    assert_eq!(acls(&onward.target), acls(source));
}

#[test]
#[ignore = "long"]
fn doctor_names_an_erasure_coded_folder_and_an_encryption_zone() {
    let _turn = take_turn();
    let keys = tempfile::tempdir().unwrap();
    let provider = format!("jceks://file{}/keys.jceks", keys.path().display());
    let tool = |words: &[&str]| run(Command::new(HIVEKIT).args(words), "").succeeded();
    tool(&["key", "create", "lake", "-provider", &provider]);
    let flags = [
        "--hdfs".to_owned(),
        format!("hadoop.security.key.provider.path={provider}"),
    ];
    // Java does not let Hadoop 3.1 read its own keys unless it is told to.
    let java = [("JAVA_TOOL_OPTIONS", "-Djceks.key.serialFilter=*".to_owned())];
    let warehouse = Box::leak(Box::new(Warehouse::start(&flags, &java)));
    let path = |db: &Database| format!("/warehouse/{}.db", db.name);
    let [coded, secret] = [(); 2].map(|()| Database::create(warehouse, ""));
    tool(&[
        "ec",
        "-fs",
        &warehouse.files,
        "-setPolicy",
        "-path",
        &path(&coded),
    ]);
    tool(&[
        "crypto",
        "-fs",
        &warehouse.files,
        "-createZone",
        "-keyName",
        "lake",
        "-path",
        &path(&secret),
    ]);
    secret.sql("CREATE TABLE t (id INT)");
    secret.sql(&format!("dfs -touchz {}/0", secret.location("t")));

    let trial = Trial::of(&secret, warehouse, "*");
    let doctor = trial.ferry.call(
        "doctor",
        &["--policy", &trial.policy, "--target-db", &coded.name],
    );
    let doctor = doctor
        .exits_with(1)
        .names(".t would be set aside")
        .names("it is in an encryption zone");
    doctor.names(&format!(
        "cannot write in {}{}",
        warehouse.files,
        path(&coded)
    ));
}

#[test]
#[ignore = "long"]
fn grants_and_statistics_are_carried_and_the_targets_own_grants_stay() {
    let _turn = take_turn();
    let source = Database::create(&FIRST, "");
    // Only an admin may create a role by HiveQL, and the kit has none.
    let role = "!metastore INSERT INTO ROLES (ROLE_ID, CREATE_TIME, ROLE_NAME) VALUES (9000, 0, 'readers')";
    FIRST.sql(role);
    source.sql(
        "CREATE TABLE t (id INT, born DATE) STORED AS ORC; INSERT INTO t VALUES (1, NULL), (7, NULL);
         CREATE TABLE p (id INT) PARTITIONED BY (k INT) ${acid}; INSERT INTO p PARTITION (k = 1) VALUES (3);
         GRANT SELECT ON TABLE t TO ROLE readers; GRANT SELECT ON TABLE p TO USER ann",
    );
    let trials = [&*SECOND, &*HIVE4].map(|to| Trial::of(&source, to, "*"));
    let doctor = trials[1]
        .ferry
        .succeeds("doctor", &["--policy", &trials[1].policy]);
    doctor.names("before 1582").names("readers has grants");
    SECOND.sql(role);
    HIVE4.sql(role);
    let carry = || {
        trials[0].dump_and_load();
        trials[1].ferry.catch_up();
    };
    carry();
    source.sql(
        "ANALYZE TABLE t COMPUTE STATISTICS FOR COLUMNS id; ANALYZE TABLE p COMPUTE STATISTICS FOR COLUMNS;
         REVOKE SELECT ON TABLE p FROM USER ann",
    );
    trials[0]
        .target
        .sql("GRANT SELECT ON TABLE t TO USER auditor");
    carry();
    assert_eq!(statistics(&source).map(|rows| rows.len()), [1, 1]);
    for trial in &trials {
        assert_eq!(statistics(&trial.target), statistics(&source));
        let flags = "SELECT PARAM_KEY FROM TABLE_PARAMS p JOIN TBLS t ON t.TBL_ID = p.TBL_ID";
        assert!(
            !about_tables(&trial.target, flags)
                .concat()
                .contains("COLUMN_STATS")
        );
        trial.assert_settled();
    }
    assert_eq!(grants(&trials[1].target), grants(&source));
    let mut wanted = [grants(&source), vec!["t\tauditor\tSELECT".to_owned()]].concat();
    wanted.sort();
    assert_eq!(grants(&trials[0].target), wanted);
}
