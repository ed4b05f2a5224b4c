//! The nullifier's law over trees of objects, against a model that refuses every impossible change.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use txferry_core::ObjectId;
use txferry_core::nullify::Rule;
use txferry_core::nullify::objects::{ANYTHING, Op, Removal, Task, nullify};

/// Databases, tables and partitions.
const LEVELS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Definition {
    parent: Option<ObjectId>,
    /// No two siblings share one.
    name: u8,
    properties: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Object {
    definition: Definition,
    data: Vec<u64>,
}

#[derive(Clone, Debug)]
struct Change {
    task: Task,
    definition: Definition,
    /// What is written. An `Append` carries all that the source held.
    data: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct World(BTreeMap<ObjectId, Object>);

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl World {
    fn lineage(&self, from: Option<ObjectId>) -> Vec<ObjectId> {
        std::iter::successors(from, |id| self.0[id].definition.parent).collect()
    }

    fn subtree(&self, root: ObjectId) -> Vec<ObjectId> {
        self.0
            .keys()
            .copied()
            .filter(|id| root == ANYTHING || self.lineage(Some(*id)).contains(&root))
            .collect()
    }

    /// All that a task may look at. `None` if some of it is missing.
    fn seen_by(&self, task: &Task) -> Option<u64> {
        let needed: Vec<Definition> = task
            .needs
            .iter()
            .map(|id| Some(self.0.get(id)?.definition))
            .collect::<Option<_>>()?;
        let is_missing = |id: &ObjectId| *id != ANYTHING && !self.0.contains_key(id);
        if task.reads.iter().any(is_missing) {
            return None;
        }
        let read: Vec<_> = task
            .reads
            .iter()
            .flat_map(|id| self.subtree(*id))
            .map(|id| &self.0[&id].data)
            .collect();
        Some(digest((needed, read)))
    }

    fn define(&mut self, id: ObjectId, definition: Definition) -> Option<()> {
        let place = |it: &Definition| (it.parent, it.name);
        let is_taken = self
            .0
            .iter()
            .any(|(other, it)| *other != id && place(&it.definition) == place(&definition));
        let lacks_parent = definition
            .parent
            .is_some_and(|parent| !self.0.contains_key(&parent));
        if is_taken || lacks_parent {
            return None;
        }
        self.0
            .entry(id)
            .or_insert(Object {
                definition,
                data: Vec::new(),
            })
            .definition = definition;
        Some(())
    }

    /// `None` if the change is impossible.
    fn apply(&mut self, change: &Change, creates: bool) -> Option<()> {
        let id = change.task.object;
        let seen = self.seen_by(&change.task)?;
        if self.0.contains_key(&id) == creates {
            return None;
        }
        match change.task.op {
            Op::Create | Op::Alter { merges: true } | Op::Describe => {
                self.define(id, change.definition)?
            }
            Op::Alter { merges: false } => {
                let before = self.0[&id].definition;
                self.define(
                    id,
                    Definition {
                        properties: digest((before, seen)),
                        ..change.definition
                    },
                )?;
            }
            Op::Drop => {
                for id in self.subtree(id) {
                    self.0.remove(&id);
                }
            }
            Op::Truncate | Op::Overwrite => {
                for id in self.subtree(id) {
                    self.0.get_mut(&id)?.data.clear();
                }
                if change.task.op == Op::Overwrite {
                    let written = change.data.iter().map(|value| value ^ seen);
                    self.0.get_mut(&id)?.data.extend(written);
                }
            }
            Op::Write => self
                .0
                .get_mut(&id)?
                .data
                .extend(change.data.iter().map(|value| value ^ seen)),
            Op::Append => self.0.get_mut(&id)?.data = change.data.clone(),
        }
        Some(())
    }

    /// A change made of random numbers. An `Alter` renames, moves to another parent (an exchange),
    /// or does neither.
    fn propose(&self, serial: u64, [kind, which, other, name, barrier]: [u8; 5]) -> Option<Change> {
        let ids: Vec<ObjectId> = self.0.keys().copied().collect();
        let pick = |among: &[ObjectId], number: u8| {
            among.get(usize::from(number) % among.len().max(1)).copied()
        };
        let at_level = |level: usize| -> Vec<ObjectId> {
            ids.iter()
                .copied()
                .filter(|id| self.lineage(Some(*id)).len() == level)
                .collect()
        };
        let op = match kind % 16 {
            0..=3 => Op::Create,
            4..=6 => Op::Alter { merges: true },
            7 => Op::Alter { merges: false },
            8 => Op::Describe,
            9 | 10 => Op::Drop,
            11 => Op::Truncate,
            12 => Op::Overwrite,
            13 | 14 => Op::Write,
            _ => Op::Append,
        };
        let object = if op == Op::Create {
            ObjectId(serial)
        } else {
            pick(&ids, which)?
        };
        let fresh = |level| Definition {
            parent: pick(&at_level(level), other),
            name: name % 3,
            properties: serial,
        };
        let definition = match (op, self.0.get(&object)) {
            (_, None) => fresh(usize::from(which) % LEVELS),
            (Op::Alter { .. }, _) if name % 4 > 0 => fresh(self.lineage(Some(object)).len() - 1),
            (_, Some(now)) => Definition {
                properties: serial,
                ..now.definition
            },
        };
        let mut task = Task {
            ancestors: self.lineage(definition.parent),
            ..Task::new(op, object)
        };
        if matches!(op, Op::Write | Op::Overwrite | Op::Alter { merges: false }) {
            match barrier % 12 {
                0 | 1 => task.needs.push(pick(&ids, other)?),
                2..=4 => task.reads.push(pick(&ids, other)?),
                5 => task.reads.push(ANYTHING),
                _ => {}
            }
        }
        let held = self
            .0
            .get(&object)
            .filter(|_| op == Op::Append)
            .map_or(&[][..], |now| &now.data);
        Some(Change {
            task,
            definition,
            data: [held, &[serial]].concat(),
        })
    }

    fn load(&mut self, batch: &[Change]) -> Option<()> {
        let tasks: Vec<Task> = batch.iter().map(|change| change.task.clone()).collect();
        let removals = nullify(&tasks);
        for (index, change) in batch
            .iter()
            .enumerate()
            .filter(|(index, _)| removals[*index].is_none())
        {
            let stands_for_create = removals.contains(&Some(Removal {
                rule: Rule::CreateAlter,
                by: index,
            }));
            self.apply(change, change.task.op == Op::Create || stands_for_create)?;
        }
        Some(())
    }
}

/// The possible changes among those proposed, and the state before each and after the last.
fn history(numbers: &[[u8; 5]]) -> (Vec<Change>, Vec<World>) {
    let mut changes = Vec::new();
    let mut worlds = vec![World::default()];
    for (serial, numbers) in (1..).zip(numbers) {
        let mut world = worlds[changes.len()].clone();
        if let Some(change) = world.propose(serial, *numbers)
            && world.apply(&change, change.task.op == Op::Create).is_some()
        {
            changes.push(change);
            worlds.push(world);
        }
    }
    (changes, worlds)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Every part of the history is tried as a batch, which covers every way to cut it.
    #[test]
    fn survivors_lead_where_the_whole_batch_does(
        numbers in prop::collection::vec(any::<[u8; 5]>(), 0..48),
    ) {
        let (changes, worlds) = history(&numbers);
        for start in 0..changes.len() {
            for end in start + 1..=changes.len() {
                let mut target = worlds[start].clone();
                let batch = &changes[start..end];
                let loaded = target.load(batch).map(|()| &target);
                let expected = Some(&worlds[end]);
                prop_assert_eq!(loaded, expected, "from {:?} by {:#?}", worlds[start], batch);
            }
        }
    }
}

/// The rule that removes each task. A task is its operation and its lineage.
fn rules(tasks: &[(Op, &[u64])]) -> Vec<Option<Rule>> {
    let task = |(op, lineage): &(Op, &[u64])| Task {
        ancestors: lineage[1..].iter().copied().map(ObjectId).collect(),
        ..Task::new(*op, ObjectId(lineage[0]))
    };
    nullify(&tasks.iter().map(task).collect::<Vec<_>>())
        .iter()
        .map(|removal| removal.map(|it| it.rule))
        .collect()
}

const RENAME: Op = Op::Alter { merges: true };

#[test]
fn an_object_created_and_dropped_takes_its_children_and_their_events() {
    let tasks: [(Op, &[u64]); 5] = [
        (Op::Create, &[2, 1]),
        (Op::Create, &[3, 2, 1]),
        (Op::Append, &[3, 2, 1]),
        (RENAME, &[2, 1]),
        (Op::Drop, &[2, 1]),
    ];
    assert_eq!(rules(&tasks), [Some(Rule::CreateDrop); 5]);
}

#[test]
fn a_child_that_is_exchanged_away_outlives_its_parent() {
    let tasks: [(Op, &[u64]); 5] = [
        (Op::Create, &[2]),
        (Op::Create, &[3, 2]),
        (Op::Write, &[3, 2]),
        (RENAME, &[3, 4]),
        (Op::Drop, &[2]),
    ];
    assert_eq!(rules(&tasks), [None; 5]);
}

#[test]
fn an_alter_that_stays_in_place_does_not_stop_a_wipe_of_the_parent() {
    let tasks: [(Op, &[u64]); 4] = [
        (Op::Write, &[2, 1]),
        (Op::Truncate, &[2, 1]),
        (RENAME, &[2, 1]),
        (Op::Drop, &[1]),
    ];
    assert_eq!(
        rules(&tasks),
        [Some(Rule::Drop), Some(Rule::Drop), None, None]
    );
}

#[test]
fn the_last_definition_and_the_last_copy_stand() {
    let chain: [(Op, &[u64]); 3] = [(Op::Create, &[1]), (RENAME, &[1]), (RENAME, &[1])];
    assert_eq!(
        rules(&chain),
        [Some(Rule::CreateAlter), Some(Rule::AlterAlter), None]
    );
    let round: [(Op, &[u64]); 4] = [
        (Op::Describe, &[1]),
        (Op::Append, &[1]),
        (Op::Describe, &[2]),
        (Op::Overwrite, &[2]),
    ];
    let first = [
        Some(Rule::AlterAlter),
        Some(Rule::AppendAppend),
        Some(Rule::AlterAlter),
        Some(Rule::Overwrite),
    ];
    assert_eq!(rules(&[round, round].concat()), [first, [None; 4]].concat());
}
