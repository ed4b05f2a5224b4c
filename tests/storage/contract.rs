//! What every store promises.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use txferry_core::ErrorKind;
use txferry_store::{NOT_FOUND, Store};
use txferry_test_support::S3Server;

use crate::bucket;

fn put(store: &Store, name: &str, content: &[u8]) {
    let mut file = store.create(name).unwrap();
    file.write_all(content).unwrap();
    file.finish().unwrap();
}

fn get(store: &Store, name: &str) -> Vec<u8> {
    let mut content = Vec::new();
    store.read(name).unwrap().read_to_end(&mut content).unwrap();
    content
}

/// Everything below the root: folders with a final `/`, files with their size.
fn tree(store: &Store) -> Vec<String> {
    let entries = store.walk("").unwrap().into_iter();
    entries
        .map(|entry| {
            if entry.is_folder {
                format!("{}/", entry.name)
            } else {
                format!("{} {}", entry.name, entry.size)
            }
        })
        .collect()
}

fn files_and_folders(store: &Store) {
    assert_eq!(store.list("nothing").unwrap(), []);
    assert_eq!(store.stat("nothing").unwrap(), None);
    assert_eq!(store.read("nothing").err().unwrap().code(), Some(NOT_FOUND));
    store.delete("nothing").unwrap();

    let odd = "t/day=a%2Fb é+&?#/0";
    put(store, odd, b"old");
    put(store, odd, b"rows");
    put(store, "t/empty", b"");
    store.make_folder("t/bare").unwrap();
    assert_eq!(
        tree(store),
        [
            "t/",
            "t/bare/",
            "t/day=a%2Fb é+&?#/",
            "t/day=a%2Fb é+&?#/0 4",
            "t/empty 0"
        ]
    );
    assert_eq!(get(store, odd), b"rows");
    assert_eq!(get(store, "t/empty"), b"");
    assert!(store.stat("t/bare").unwrap().unwrap().is_folder);
    assert!(!store.stat("t/empty").unwrap().unwrap().is_folder);

    store.rename(odd, "t/empty").unwrap();
    store.rename("t", "db/u").unwrap();
    assert_eq!(
        tree(store),
        [
            "db/",
            "db/u/",
            "db/u/bare/",
            "db/u/day=a%2Fb é+&?#/",
            "db/u/empty 4"
        ]
    );
    store.delete("db/u").unwrap();
    assert_eq!(tree(store), ["db/"]);

    let then = SystemTime::UNIX_EPOCH + Duration::from_millis(1_500_000_000_123);
    store.create("dated").unwrap().finish_dated(then).unwrap();
    assert_eq!(
        store.stat("dated").unwrap().unwrap().modified == then,
        store.keeps_times()
    );
}

/// The file is large enough for three parts in S3.
fn a_file_is_whole_or_absent(store: &Store) {
    let content = (0..=250).collect::<Vec<u8>>().repeat(70_000);
    let mut file = store.create("large").unwrap();
    file.write_all(&content).unwrap();
    assert_eq!(store.stat("large").unwrap(), None);
    drop(file);
    assert_eq!(tree(store), [""; 0]);
    put(store, "large", &content);
    assert!(get(store, "large") == content);
}

fn one_of_racing_writers_wins(store: &Store) {
    let winners: Vec<u8> = std::thread::scope(|scope| {
        let race =
            |racer| scope.spawn(move || store.put_new("prize", &[racer]).unwrap().then_some(racer));
        [0, 1, 2, 3]
            .map(race)
            .into_iter()
            .filter_map(|racer| racer.join().unwrap())
            .collect()
    });
    assert_eq!(winners, get(store, "prize"));
    assert_eq!(tree(store), ["prize 1"]);
}

fn no_name_leads_out(store: &Store) {
    put(store, "outside", b"precious");
    let inner = store.child("inner").unwrap();
    put(&inner, "file", b"mine");
    for name in [
        "..",
        "../outside",
        "a/../../outside",
        "/outside",
        "a//b",
        ".",
        "a/",
        "nul\0",
    ] {
        assert!(inner.read(name).is_err(), "{name}");
        assert!(inner.create(name).is_err(), "{name}");
        assert!(inner.child(name).is_err(), "{name}");
        assert!(inner.delete(name).is_err(), "{name}");
        assert!(inner.rename("file", name).is_err(), "{name}");
        assert!(inner.list(name).is_err(), "{name}");
    }
    assert!(inner.delete("").is_err());
    assert_eq!(tree(store), ["inner/", "inner/file 4", "outside 8"]);
}

/// Checks each promise in a folder of its own.
pub fn holds_for(store: &Store) {
    let promises = [
        files_and_folders,
        a_file_is_whole_or_absent,
        one_of_racing_writers_wins,
        no_name_leads_out,
    ];
    for (number, promise) in promises.into_iter().enumerate() {
        promise(&store.child(&format!("promise/{number}")).unwrap());
    }
}

#[test]
fn a_folder_keeps_it() {
    let folder = tempfile::tempdir().unwrap();
    holds_for(&Store::open(&format!("file://{}", folder.path().display())).unwrap());
}

#[test]
fn s3_keeps_it() {
    holds_for(&bucket("contract"));
}

#[test]
fn s3_lists_and_deletes_more_than_a_page() {
    let store = bucket("pages");
    let names: Vec<String> = (0..1100).map(|number| format!("{number:04}")).collect();
    for name in &names {
        put(&store, &format!("many/{name}"), b"");
    }
    let entries = store.list("many").unwrap();
    let listed: Vec<String> = entries.into_iter().map(|entry| entry.name).collect();
    assert_eq!(listed, names);
    store.delete("many").unwrap();
    assert_eq!(store.list("many").unwrap(), []);
}

#[test]
fn s3_failures_name_their_cause() {
    let server = S3Server::shared();
    let url = server.bucket("refusals");
    let here = server.endpoint();
    let error = |url: &str, endpoint: &str, secret: &str| {
        Store::open_s3(url, endpoint, S3Server::KEY_ID, secret)
            .and_then(|store| store.list(""))
            .unwrap_err()
    };
    let denied = error(&url, &here, "wrong-secret").to_string();
    assert!(denied.contains("denied"), "{denied}");
    assert!(!denied.contains("wrong-secret"), "{denied}");
    assert!(
        error("s3://absent", &here, S3Server::SECRET)
            .to_string()
            .contains("bucket does not exist")
    );
    assert_eq!(
        error(&url, "not a url", S3Server::SECRET).kind(),
        ErrorKind::Usage
    );

    let closed = format!(
        "http://127.0.0.1:{}",
        txferry_test_support::free_port().unwrap()
    );
    assert_eq!(
        error(&url, &closed, S3Server::SECRET).kind(),
        ErrorKind::Transient
    );
    for place in ["s3://key:hush@bucket/x", "ftp://key:hush@127.0.0.1/x"] {
        assert!(!Store::open(place).unwrap_err().to_string().contains("hush"));
    }
}
