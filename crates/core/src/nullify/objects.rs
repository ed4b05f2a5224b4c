//! The nullifier for whole objects, which form a tree and are known by identity.
//!
//! One pass forwards follows the tree, to learn what dies in the batch and what moves. Then the
//! batch is walked from its end, remembering what later makes each object's data or definition
//! pointless; a survivor that uses an object is a barrier to that. Create-drop pairs start out all
//! removed. One that a survivor turns out to use is put back, and the walk is repeated. Where the
//! tasks do not say enough about the tree, they are kept.

use foldhash::{HashMap, HashSet};

use super::Rule;
use crate::ObjectId;

/// In [`Task::reads`]: the task may read any object.
pub const ANYTHING: ObjectId = ObjectId(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Create,
    /// A whole new definition, perhaps under a new name or in a new parent. It `merges` if the
    /// target can go to it from any earlier one, and from that one to any later one, and end
    /// the same.
    Alter {
        merges: bool,
    },
    /// A whole new definition that keeps the name and the parent, and differs only in what no
    /// change of data depends on, such as properties and statistics.
    Describe,
    /// Takes the object's children with it.
    Drop,
    /// Empties the object and its children.
    Truncate,
    /// Replaces the data of the object and its children.
    Overwrite,
    /// Changes part of the object's data.
    Write,
    /// Copies the object's data whole.
    Append,
}

/// One event, or a run of writes to one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub op: Op,
    pub object: ObjectId,
    /// What the object lies in once the task has run, nearest first.
    pub ancestors: Vec<ObjectId>,
    /// Other objects that must exist, as they are defined now, for this task to run.
    pub needs: Vec<ObjectId>,
    /// Objects whose data this task reads, with that of their children. It may be the task's own,
    /// or [`ANYTHING`].
    pub reads: Vec<ObjectId>,
}

impl Task {
    pub fn new(op: Op, object: ObjectId) -> Self {
        Self {
            op,
            object,
            ancestors: Vec::new(),
            needs: Vec::new(),
            reads: Vec::new(),
        }
    }

    fn lineage(&self) -> impl Iterator<Item = ObjectId> + Clone {
        std::iter::once(self.object).chain(self.ancestors.iter().copied())
    }

    /// Each object of the lineage with its parent.
    fn links(&self) -> impl Iterator<Item = (ObjectId, ObjectId)> {
        self.lineage().zip(self.ancestors.iter().copied())
    }

    fn others(&self) -> impl Iterator<Item = ObjectId> {
        self.needs.iter().chain(&self.reads).copied()
    }

    fn reaches_children(&self) -> bool {
        matches!(self.op, Op::Truncate | Op::Overwrite)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Removal {
    pub rule: Rule,
    /// The index of the task that made this one pointless.
    pub by: usize,
}

/// For each task, why it can go, or `None` if it survives.
///
/// Where a `Create` goes by [`Rule::CreateAlter`], the surviving `Alter` or `Describe` creates the
/// object.
pub fn nullify(tasks: &[Task]) -> Vec<Option<Removal>> {
    /// Each walk puts back at least one pair. A chain of pairs longer than this is kept whole.
    const MAX_WALKS: usize = 16;
    let Survey { mut pairs, reach } = Survey::of(tasks);
    for _ in 0..MAX_WALKS {
        let (removals, used) = walk(tasks, &reach, &pairs);
        let before = pairs.len();
        pairs.retain(|object, _| !used.contains(object));
        if pairs.len() == before {
            return removals;
        }
    }
    walk(tasks, &reach, &HashMap::default()).0
}

#[derive(Clone, Copy)]
struct Lifetime {
    created: usize,
    dropped: usize,
}

/// Which objects a task reads a part of, or takes a part out of.
#[derive(Default)]
struct Reach {
    inside: Vec<ObjectId>,
    /// What it reads or moves without the batch having shown where that lies.
    unplaced: Vec<ObjectId>,
}

struct Survey {
    /// The objects that are created in the batch and dropped in it, by themselves or with an
    /// ancestor.
    pairs: HashMap<ObjectId, Lifetime>,
    /// By the index of the task.
    reach: HashMap<usize, Reach>,
}

impl Survey {
    fn of(tasks: &[Task]) -> Self {
        let mut survey = Self {
            pairs: HashMap::default(),
            reach: HashMap::default(),
        };
        let (mut tree, mut created) = (Tree::default(), HashMap::default());
        for (index, task) in tasks.iter().enumerate() {
            let moved = matches!(task.op, Op::Alter { .. }).then_some(task.object);
            for object in task.reads.iter().copied().chain(moved) {
                let reach = survey.reach.entry(index).or_default();
                let stays = |above: &ObjectId| {
                    !task.reads.contains(&object) && task.ancestors.contains(above)
                };
                match tree.parents.contains_key(&object) {
                    true => reach
                        .inside
                        .extend(tree.ancestors(object).filter(|above| !stays(above))),
                    false => reach.unplaced.push(object),
                }
            }
            // An identity that is used again after its end is no pair. A child's drop may follow
            // its parent's.
            let has_ended = task.op == Op::Drop && survey.pairs.contains_key(&task.object);
            for object in task.lineage().filter(|_| !has_ended) {
                survey.pairs.remove(&object);
            }
            if task.op == Op::Create && !tree.parents.contains_key(&task.object) {
                created.insert(task.object, index);
            }
            tree.place(task);
            if task.op == Op::Drop {
                let ended = tree
                    .cut(task.object)
                    .into_iter()
                    .filter_map(|object| created.remove_entry(&object));
                survey.pairs.extend(ended.map(|(object, created)| {
                    (
                        object,
                        Lifetime {
                            created,
                            dropped: index,
                        },
                    )
                }));
            }
        }
        survey
    }
}

/// As much of the tree as the tasks so far have shown.
#[derive(Default)]
struct Tree {
    parents: HashMap<ObjectId, Option<ObjectId>>,
    children: HashMap<ObjectId, HashSet<ObjectId>>,
}

impl Tree {
    fn place(&mut self, task: &Task) {
        let parents = task.ancestors.iter().copied().map(Some).chain([None]);
        for (object, parent) in task.lineage().zip(parents) {
            let before = self.parents.insert(object, parent).flatten();
            if before != parent {
                before
                    .and_then(|before| self.children.get_mut(&before))
                    .map(|siblings| siblings.remove(&object));
                parent.map(|parent| self.children.entry(parent).or_default().insert(object));
            }
        }
    }

    fn ancestors(&self, object: ObjectId) -> impl Iterator<Item = ObjectId> {
        let parent = |object: &ObjectId| self.parents.get(object).copied().flatten();
        std::iter::successors(parent(&object), parent).take(self.parents.len())
    }

    /// Gives the object and all that lies in it.
    fn cut(&mut self, object: ObjectId) -> Vec<ObjectId> {
        let (mut found, mut next) = (vec![object], 0);
        while let Some(children) = found.get(next).map(|object| self.children.remove(object)) {
            found.extend(children.into_iter().flatten());
            next += 1;
        }
        found
    }
}

/// The removals, and the objects that must not be taken for pairs.
fn walk(
    tasks: &[Task],
    reach: &HashMap<usize, Reach>,
    pairs: &HashMap<ObjectId, Lifetime>,
) -> (Vec<Option<Removal>>, HashSet<ObjectId>) {
    let (mut removals, mut used) = (vec![None; tasks.len()], HashSet::default());
    let mut later = Later {
        tasks,
        ..Later::default()
    };
    for (index, task) in tasks.iter().enumerate().rev() {
        removals[index] = match pairs.get(&task.object) {
            Some(life) => {
                if later.is_read_before(task, life.dropped) {
                    used.insert(task.object);
                }
                let by = if index == life.dropped {
                    life.created
                } else {
                    life.dropped
                };
                Some(Removal {
                    rule: Rule::CreateDrop,
                    by,
                })
            }
            None => later.makes_pointless(task),
        };
        if removals[index].is_none() {
            used.extend(
                task.lineage()
                    .chain(task.others())
                    .filter(|object| pairs.contains_key(object)),
            );
            later.survives(index, task, reach.get(&index));
        }
        later.passes(index, task, removals[index]);
    }
    (removals, used)
}

/// The nearest later `Alter` of an object.
struct Placement {
    index: usize,
    parent: Option<ObjectId>,
    /// The first one after it that has another parent.
    then_moves: Option<usize>,
}

/// What the tasks after the present one do. Each index is that of the nearest such task.
#[derive(Default)]
struct Later<'a> {
    tasks: &'a [Task],
    /// Discards the data of an object and its children.
    wipes: HashMap<ObjectId, Removal>,
    drops: HashMap<ObjectId, Removal>,
    /// Copies an object whole.
    appends: HashMap<ObjectId, usize>,
    /// Reads the data of an object and its children.
    reads: HashMap<ObjectId, usize>,
    any_read: Option<usize>,
    /// Reads something in an object, or moves it out.
    inside: HashMap<ObjectId, usize>,
    /// Reads or moves an object that could lie in any other. The nearest is last.
    unplaced: Vec<(usize, ObjectId)>,
    /// Depends on an object's definition.
    needs: HashMap<ObjectId, usize>,
    placements: HashMap<ObjectId, Placement>,
    /// Gives an object a whole definition, whatever it had.
    descriptions: HashMap<ObjectId, usize>,
    /// The same, while nothing stands in between that a change of name or parent could not be
    /// moved across. Any such change to another object does, because it may take a name that
    /// the earlier one freed.
    redefinitions: HashMap<ObjectId, usize>,
}

impl Later<'_> {
    fn makes_pointless(&self, task: &Task) -> Option<Removal> {
        let by = |rule, later: &HashMap<ObjectId, usize>| {
            later.get(&task.object).map(|by| Removal { rule, by: *by })
        };
        match task.op {
            Op::Create => by(Rule::CreateAlter, &self.redefinitions),
            Op::Alter { merges: true } => by(Rule::AlterAlter, &self.redefinitions),
            Op::Alter { merges: false } | Op::Drop => None,
            Op::Describe => {
                let unneeded =
                    |removal: &Removal| !is_before(self.needs.get(&task.object), removal.by);
                let described = by(Rule::AlterAlter, &self.descriptions);
                self.nearest(task, &self.drops)
                    .filter(unneeded)
                    .or(described.filter(unneeded))
            }
            Op::Truncate | Op::Overwrite => self
                .wipe(task)
                .filter(|wipe| !self.is_entered_before(task, wipe.by)),
            Op::Write | Op::Append => self.wipe(task).or_else(|| {
                by(Rule::AppendAppend, &self.appends).filter(|it| !self.is_read_before(task, it.by))
            }),
        }
    }

    fn wipe(&self, task: &Task) -> Option<Removal> {
        self.nearest(task, &self.wipes)
            .filter(|wipe| !self.is_read_before(task, wipe.by))
    }

    /// The first of `removers` that finds the task's object still under it.
    fn nearest(&self, task: &Task, removers: &HashMap<ObjectId, Removal>) -> Option<Removal> {
        let (mut nearest, mut leaves) = (removers.get(&task.object).copied(), usize::MAX);
        for (object, parent) in task.links() {
            leaves = leaves.min(self.move_of(object, Some(parent)).unwrap_or(usize::MAX));
            let before = nearest.map_or(leaves, |nearest| nearest.by.min(leaves));
            nearest = removers
                .get(&parent)
                .copied()
                .filter(|remover| remover.by < before)
                .or(nearest);
        }
        nearest
    }

    fn move_of(&self, object: ObjectId, parent: Option<ObjectId>) -> Option<usize> {
        let next = self.placements.get(&object)?;
        if next.parent == parent {
            next.then_moves
        } else {
            Some(next.index)
        }
    }

    /// Whether a survivor, up to and including the one at `end`, may read the data of the task's
    /// object.
    fn is_read_before(&self, task: &Task, end: usize) -> bool {
        let parents = task.ancestors.iter().copied().map(Some).chain([None]);
        let mut moves = task
            .lineage()
            .zip(parents)
            .filter_map(|(object, parent)| self.move_of(object, parent));
        task.lineage()
            .chain([ANYTHING])
            .any(|object| is_before(self.reads.get(&object), end))
            || (is_before(self.any_read.as_ref(), end) && moves.any(|moved| moved <= end))
    }

    /// Whether something that lies in the task's object may be read, or get away, by `end`.
    fn is_entered_before(&self, task: &Task, end: usize) -> bool {
        /// With more unplaced objects than this in between, the task is kept.
        const MAX_LOOKS: usize = 64;
        let is_harmless = |&(index, object): &(usize, ObjectId)| {
            let other = &self.tasks[index];
            task.lineage().any(|ours| ours == object)
                || (!other.reads.contains(&object) && other.ancestors.contains(&task.object))
        };
        let mut between = self
            .unplaced
            .iter()
            .rev()
            .take_while(|(index, _)| *index <= end)
            .enumerate();
        is_before(self.inside.get(&task.object), end)
            || between.any(|(n, it)| n == MAX_LOOKS || !is_harmless(it))
    }

    fn survives(&mut self, index: usize, task: &Task, reach: Option<&Reach>) {
        let removal = |rule| Removal { rule, by: index };
        let wipe = match task.op {
            Op::Drop => Some(Rule::Drop),
            Op::Truncate => Some(Rule::Truncate),
            Op::Overwrite => Some(Rule::Overwrite),
            _ => None,
        };
        self.wipes
            .extend(wipe.map(|rule| (task.object, removal(rule))));
        self.drops
            .extend((task.op == Op::Drop).then(|| (task.object, removal(Rule::Drop))));
        self.appends
            .extend((task.op == Op::Append).then_some((task.object, index)));
        self.reads
            .extend(task.reads.iter().map(|object| (*object, index)));
        self.any_read = if task.reads.is_empty() {
            self.any_read
        } else {
            Some(index)
        };
        self.needs
            .extend(task.needs.iter().map(|object| (*object, index)));
        self.needs
            .extend((task.op == Op::Alter { merges: false }).then_some((task.object, index)));
        if let Some(reach) = reach {
            self.inside
                .extend(reach.inside.iter().map(|object| (*object, index)));
            self.unplaced
                .extend(reach.unplaced.iter().map(|object| (index, *object)));
        }
        if matches!(task.op, Op::Create | Op::Alter { .. } | Op::Drop) || !task.reads.is_empty() {
            self.redefinitions = HashMap::default();
        }
        for object in task.lineage().chain(task.others()) {
            self.redefinitions.remove(&object);
        }
        if matches!(task.op, Op::Alter { merges: true } | Op::Describe) {
            self.descriptions.insert(task.object, index);
            // What an `Alter` reads depends on where the object has been.
            self.redefinitions
                .extend(task.reads.is_empty().then_some((task.object, index)));
        }
    }

    /// What holds of a task whether it survives or not.
    fn passes(&mut self, index: usize, task: &Task, removal: Option<Removal>) {
        if matches!(task.op, Op::Alter { .. }) {
            let parent = task.ancestors.first().copied();
            let then_moves = self.move_of(task.object, parent);
            self.placements.insert(
                task.object,
                Placement {
                    index,
                    parent,
                    then_moves,
                },
            );
        }
        match (task.op, removal) {
            (
                Op::Create,
                Some(Removal {
                    rule: Rule::CreateAlter,
                    ..
                }),
            ) => self.redefinitions = HashMap::default(),
            (
                Op::Alter { .. },
                Some(Removal {
                    rule: Rule::AlterAlter,
                    by,
                }),
            ) => {
                self.redefinitions = HashMap::from_iter([(task.object, by)]);
            }
            _ if task.reaches_children() && !self.redefinitions.is_empty() => {
                self.redefinitions = HashMap::default()
            }
            _ => {}
        }
    }
}

fn is_before(index: Option<&usize>, end: usize) -> bool {
    index.is_some_and(|index| *index <= end)
}
