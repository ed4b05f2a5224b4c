//! The law of the row nullifier, against a list of rows that refuses every impossible change.

use proptest::prelude::*;
use txferry_core::EventId;
use txferry_core::event::Kind;
use txferry_stream::netting::rows::NetRows;
use txferry_stream::row::{Row, RowChange};

/// The first column is the key, if the table has one. A value's bytes are that many copies of it; 0
/// is null.
type Values = [u8; 3];

#[derive(Clone, Debug)]
enum Step {
    Insert(Values),
    /// With each value that stays left unsent, where `unsent` says so.
    Update {
        pick: usize,
        new: Values,
        unsent: [bool; 3],
    },
    Delete {
        pick: usize,
    },
}

fn values() -> impl Strategy<Value = Values> {
    (1..5u8, 0..3u8, 0..3u8).prop_map(Values::from)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        values().prop_map(Step::Insert),
        (0..9usize, values(), any::<[bool; 3]>()).prop_map(|(pick, new, unsent)| Step::Update {
            pick,
            new,
            unsent
        }),
        (0..9usize).prop_map(|pick| Step::Delete { pick }),
    ]
}

fn encode(tag: u8, cells: [Option<u8>; 3]) -> Vec<u8> {
    let cell = |value| match value {
        None => vec![b'u'],
        Some(0) => vec![b'n'],
        Some(value) => [vec![b'b', 0, 0, 0, value], vec![value; value.into()]].concat(),
    };
    [vec![tag, 0, 3], cells.into_iter().flat_map(cell).collect()].concat()
}

fn decode(row: Row) -> Vec<Option<u8>> {
    row.cells()
        .map(|cell| (!cell.is_unchanged()).then(|| cell.value().map_or(0, |bytes| bytes[0])))
        .collect()
}

/// Takes the step on the source if it can be taken, and gives the event that the source would send.
fn take(table: &mut Vec<Values>, step: &Step, keyed: bool, full: bool) -> Option<(Kind, Vec<u8>)> {
    let old_row = |old: Values| {
        if full {
            encode(b'O', old.map(Some))
        } else {
            encode(b'K', [old[0], 0, 0].map(Some))
        }
    };
    let taken = |table: &[Values], new: Values| keyed && table.iter().any(|row| row[0] == new[0]);
    match *step {
        Step::Insert(new) if taken(table, new) => None,
        Step::Insert(new) => {
            table.push(new);
            Some((Kind::Insert, encode(b'N', new.map(Some))))
        }
        Step::Update { pick, new, unsent } => {
            let at = pick.checked_rem(table.len())?;
            let old = table[at];
            if new[0] != old[0] && taken(table, new) {
                return None;
            }
            table[at] = new;
            let sent = [0, 1, 2]
                .map(|i| (!unsent[i] || new[i] != old[i] || new[i] == 0).then_some(new[i]));
            let before = if full || sent[0] != Some(old[0]) {
                old_row(old)
            } else {
                Vec::new()
            };
            Some((Kind::Update, [before, encode(b'N', sent)].concat()))
        }
        Step::Delete { pick } => Some((
            Kind::Delete,
            old_row(table.remove(pick.checked_rem(table.len())?)),
        )),
    }
}

/// Every change names its row as it was before the batch.
fn apply(table: &mut Vec<Values>, net: &NetRows) {
    let mut written = Vec::new();
    for change in net.changes() {
        let old = change.key.map(decode).map(|key| {
            let at = table.iter().position(|row| {
                row.iter()
                    .zip(&key)
                    .all(|(value, key)| Some(*value) == *key)
            });
            table.remove(at.expect("the row is on the target"))
        });
        if let Some(cells) = change.row.map(decode) {
            let new = [0, 1, 2].map(|i| {
                cells[i]
                    .or(old.map(|old| old[i]))
                    .expect("a new row is whole")
            });
            assert!(change.key_changed || old.is_none_or(|old| old[0] == new[0]));
            written.push(new);
        }
    }
    table.extend(written);
}

proptest! {
    #[test]
    fn the_net_change_equals_replay(
        batches in proptest::collection::vec(proptest::collection::vec(step(), 0..14), 1..6),
        (keyed, full) in prop_oneof![Just((true, false)), Just((true, true)), Just((false, true))],
    ) {
        let (mut source, mut target) = (Vec::new(), Vec::new());
        for batch in batches {
            let mut net = NetRows::new(if keyed { vec![0] } else { Vec::new() });
            let mut surviving = Vec::new();
            let events = batch.iter().filter_map(|step| take(&mut source, step, keyed, full));
            for (id, (kind, payload)) in (1..).zip(events) {
                surviving.push(EventId(id));
                let removed = |_, event, _| {
                    let index = surviving.iter().position(|id| *id == event);
                    surviving.remove(index.expect("an event goes once"));
                };
                net.add(EventId(id), &RowChange::decode(kind, &payload).unwrap(), removed).unwrap();
            }
            prop_assert_eq!(net.changes().count(), surviving.len());
            apply(&mut target, &net);
            source.sort_unstable();
            target.sort_unstable();
            prop_assert_eq!(&target, &source);
        }
    }

    #[test]
    fn no_payload_panics(
        kind in prop_oneof![Just(Kind::Insert), Just(Kind::Update), Just(Kind::Delete)],
        payload in proptest::collection::vec(
            prop::sample::select(b"NKO\0\0\0\x01nub".to_vec()),
            0..16,
        ),
    ) {
        if let Ok(change) = RowChange::decode(kind, &payload) {
            for row in change.old.into_iter().chain(change.new) {
                prop_assert_eq!(row.cells().count(), change.width);
            }
        }
    }
}
