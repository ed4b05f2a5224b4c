//! Dumps in S3.

use std::io::{Read, Write};

use txferry_core::Position;
use txferry_dump::Dump;

#[test]
fn of_two_racing_dumps_one_is_published_whole() {
    let store = crate::bucket("race").child("shop").unwrap();
    let writers = ["first", "second"].map(|content| {
        let writer = Dump::open_in(store.clone())
            .unwrap()
            .begin("test", "shop")
            .unwrap();
        let mut blob = writer.blob("rows").unwrap();
        blob.write_all(content.as_bytes()).unwrap();
        blob.finish().unwrap();
        (writer, content)
    });
    let outcomes = std::thread::scope(|scope| {
        let racers = writers.map(|(writer, content)| {
            scope.spawn(move || writer.commit(Position(1), content.into()))
        });
        racers.map(|racer| racer.join().unwrap())
    });
    let winners: Vec<_> = outcomes.iter().flatten().cloned().collect();
    let loser = outcomes
        .iter()
        .find_map(|outcome| outcome.as_ref().err())
        .unwrap();
    assert!(loser.to_string().contains("another txferry"), "{loser}");

    let dump = Dump::open_in(store.clone()).unwrap();
    let mut content = String::new();
    assert_eq!(dump.back_to(|_| false).unwrap(), Vec::from_iter(&winners));
    dump.blob(&winners[0], "rows")
        .unwrap()
        .read_to_string(&mut content)
        .unwrap();
    assert_eq!(winners[0].meta, content);
    assert_eq!(
        store.list("").unwrap().len(),
        2,
        "the loser left files behind"
    );
}
