//! The pass forwards over a batch, which follows the tree of objects.

use foldhash::{HashMap, HashSet};

use super::{Op, Task};
use crate::ObjectId;

/// The indexes of the tasks that create and drop an object.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    pub created: usize,
    pub dropped: usize,
}

/// How a task reaches into other objects, by reading or moving something that lies in them.
#[derive(Default)]
pub(super) struct Reach {
    /// The objects that it reads a part of, or takes a part out of.
    pub inside: Vec<ObjectId>,
    /// What it reads or moves without the batch having shown where that lies.
    pub unplaced: Vec<ObjectId>,
}

/// What the pass forwards learns.
#[derive(Default)]
pub(super) struct Survey {
    /// The objects that are created in the batch and dropped in it, by themselves or with an
    /// ancestor.
    pub short_lived: HashMap<ObjectId, Lifetime>,
    /// By the index of the task.
    pub reach: HashMap<usize, Reach>,
}

impl Survey {
    pub fn of(tasks: &[Task]) -> Self {
        let mut survey = Self::default();
        let mut tree = Tree::default();
        let mut created_at = HashMap::default();
        for (index, task) in tasks.iter().enumerate() {
            survey.record_reach(index, task, &tree);
            survey.forget_reused_identities(task);
            if task.op == Op::Create && !tree.knows(task.object) {
                created_at.insert(task.object, index);
            }
            tree.place(task);
            if task.op == Op::Drop {
                let dropped = index;
                for object in tree.cut(task.object) {
                    if let Some(created) = created_at.remove(&object) {
                        let lifetime = Lifetime { created, dropped };
                        survey.short_lived.insert(object, lifetime);
                    }
                }
            }
        }
        survey
    }

    /// Records where the objects lay that a task reads or may move. `tree` is as it was before the
    /// task.
    fn record_reach(&mut self, index: usize, task: &Task, tree: &Tree) {
        let moved = matches!(task.op, Op::Alter { .. }).then_some(task.object);
        for object in task.reads.iter().copied().chain(moved) {
            let reach = self.reach.entry(index).or_default();
            if !tree.knows(object) {
                reach.unplaced.push(object);
                continue;
            }
            let is_read = task.reads.contains(&object);
            for ancestor in tree.ancestors(object) {
                let is_left = !task.ancestors.contains(&ancestor);
                if is_read || is_left {
                    reach.inside.push(ancestor);
                }
            }
        }
    }

    /// An object whose identity is used again after its drop does not count as short-lived. A
    /// second drop is no such use, because a child's drop may follow its parent's.
    fn forget_reused_identities(&mut self, task: &Task) {
        if task.op == Op::Drop && self.short_lived.contains_key(&task.object) {
            return;
        }
        for object in task.lineage() {
            self.short_lived.remove(&object);
        }
    }
}

/// As much of the tree as the tasks so far have shown.
#[derive(Default)]
struct Tree {
    parents: HashMap<ObjectId, Option<ObjectId>>,
    children: HashMap<ObjectId, HashSet<ObjectId>>,
}

impl Tree {
    fn knows(&self, object: ObjectId) -> bool {
        self.parents.contains_key(&object)
    }

    /// Puts the task's object and its ancestors where the task says that they lie.
    fn place(&mut self, task: &Task) {
        for (object, parent) in task.links_to_root() {
            let old_parent = self.parents.insert(object, parent).flatten();
            if old_parent == parent {
                continue;
            }
            if let Some(old_parent) = old_parent
                && let Some(siblings) = self.children.get_mut(&old_parent)
            {
                siblings.remove(&object);
            }
            if let Some(parent) = parent {
                self.children.entry(parent).or_default().insert(object);
            }
        }
    }

    /// Nearest first. The list ends even if the tasks have described a loop.
    fn ancestors(&self, object: ObjectId) -> impl Iterator<Item = ObjectId> {
        let parent = |object: &ObjectId| self.parents.get(object).copied().flatten();
        std::iter::successors(parent(&object), parent).take(self.parents.len())
    }

    /// Empties an object, and returns it with all that lay in it.
    fn cut(&mut self, object: ObjectId) -> Vec<ObjectId> {
        let mut found = vec![object];
        let mut next = 0;
        while next < found.len() {
            if let Some(children) = self.children.remove(&found[next]) {
                found.extend(children);
            }
            next += 1;
        }
        found
    }
}
