use std::fs;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;

use super::*;

fn parse(text: &str, variables: &[(&str, &str)]) -> Result<ConnInfo> {
    ConnInfo::parse_with(text, &|name| {
        variables
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| value.to_string())
    })
}

#[test]
fn every_spelling_names_the_same_place() {
    for (text, shown, password) in [
        ("postgres://u:p%40%2F@h:1/d%20b", "u@h:1/d b", Some("p@/")),
        ("postgresql://u:p@s?s@h/d", "u@h:5432/d", Some("p@s?s")),
        (
            "postgres://h?user=a@b&password=x+y",
            "a@b@h:5432/a@b",
            Some("x+y"),
        ),
        (
            "postgres://u@[::1]:7,b,c:9/d",
            "u@[::1]:7,b:5432,c:9/d",
            None,
        ),
        ("postgres://u@%2Frun%2Fpg:6/d", "u@/run/pg:6/d", None),
        ("postgres://u@/d?host=/run/pg&port=6", "u@/run/pg:6/d", None),
        (
            r"host = a,b port=7 user=u dbname='d \' b' password=x\ y",
            "u@a:7,b:7/d ' b",
            Some("x y"),
        ),
        (
            "hostaddr=127.0.0.1 user=u password=''",
            "u@127.0.0.1:5432/u",
            None,
        ),
    ] {
        let info = parse(text, &[]).unwrap();
        assert_eq!(
            (info.to_string().as_str(), info.password.as_deref()),
            (shown, password),
            "{text}"
        );
    }
}

#[test]
fn the_string_beats_the_service_which_beats_the_variables() {
    let home = tempfile::tempdir().unwrap();
    let services = "\u{feff}[shop]\r\n# note\r\nhost=served\r\nport=2\r\ndbname=served\r\n\
                    [other]\r\nuser=other\r\n";
    fs::write(home.path().join(".pg_service.conf"), services).unwrap();
    let variables = [
        ("HOME", home.path().to_str().unwrap()),
        ("PGHOST", "set"),
        ("PGUSER", "set"),
        ("PGPORT", "3"),
    ];
    assert_eq!(
        parse("service=shop dbname=said", &variables)
            .unwrap()
            .to_string(),
        "set@served:2/said"
    );
    assert_eq!(
        parse("shop", &variables).unwrap().to_string(),
        "set@set:3/shop"
    );
    assert!(
        parse("service=none", &variables)
            .unwrap_err()
            .to_string()
            .contains("none")
    );
}

#[test]
fn pgpass_gives_the_first_match_however_it_was_saved() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".pgpass");
    let lines = "h:1:d:u:a\\:b\\\\ \n#*:*:*:*:comment\n\n\\*:*:*:*:star\n\
                 localhost:*:*:u:socket\n*:*:*:u:other";
    let password = |text| {
        let info = parse(text, &[("HOME", home.path().to_str().unwrap())]).unwrap();
        info.password_for(&info.hosts[0])
            .map(|bytes| String::from_utf8(bytes).unwrap())
    };
    for saved in [
        lines.to_owned(),
        format!("\u{feff}{}\r\n", lines.replace('\n', "\r\n")),
    ] {
        fs::write(&path, saved).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        assert_eq!(password("postgres://u@h:1/d").unwrap(), "a:b\\ ");
        assert_eq!(password("postgres://u@h:2/d").unwrap(), "other");
        assert_eq!(password("host=/tmp user=u").unwrap(), "socket");
        assert_eq!(password("postgres://v@h:1/d"), None);
    }
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    assert_eq!(password("postgres://u@h:1/d"), None);
}

#[test]
fn a_mistyped_string_is_refused_without_its_password() {
    for text in [
        "postgress://u:SECRET@h/d",
        "u:SECRET@h/d?sslmode=require",
        "postgres://u:SECRET@h:5432x/d",
        "postgres://u:SECRET/d",
        "postgres://u:12/SECRET@h/d",
        "postgres://u:SECRET%@h/d",
        "postgres://u:SECRET@[::1/d",
        "postgres://h/d&password=SECRET",
        "postgres://h/d?password=a&SECRET=b",
        "user= password=SECRET",
        "password=a SECRET",
        "password='SECRET",
        "dbname=postgres://u:SECRET@h/d",
        "sslmode=SECRET",
    ] {
        let error = parse(text, &[]).expect_err(text);
        assert!(!format!("{error:?}").contains("SECRET"), "{error:?}");
    }
    assert!(
        parse("sslmod=require", &[])
            .unwrap_err()
            .to_string()
            .contains("did you mean sslmode")
    );
}

proptest! {
    #[test]
    fn a_raw_password_is_never_shown(
        before in "[a1:@/%&=#,' é?\\[]{0,4}",
        after in "[a1:@/%&=#,' é?\\[]{0,4}",
    ) {
        let outcome = parse(&format!("postgres://u:{before}SECRET{after}@h:1/d"), &[]);
        let shown = format!("{outcome:?}");
        prop_assert!(!shown.contains("SECRET"), "{}", shown);
    }
}
