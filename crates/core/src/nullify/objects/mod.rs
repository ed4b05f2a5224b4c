//! The nullifier for whole objects, which form a tree and are known by identity.
//!
//! It makes two kinds of pass over a batch:
//!
//! 1. `survey` goes forwards and follows the tree. It learns which objects are short-lived (both
//!    created and dropped in the batch), and which tasks move or read a part of another object.
//! 2. `walk` goes backwards. It remembers what the later tasks do, and so sees which tasks they
//!    make pointless. A surviving task that uses an object protects the earlier tasks on it.
//!
//! At first every task on a short-lived object is removed. If a survivor turns out to use such an
//! object, the object is put back and the walk is repeated. Where the tasks do not say enough about
//! the tree, they are kept.

mod survey;
mod walk;

use self::survey::Survey;
use self::walk::walk;
use super::Rule;
use crate::ObjectId;

/// In [`Task::reads`]: the task may read any object.
pub const ANYTHING: ObjectId = ObjectId(0);

/// What a task does to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Create,
    /// Gives the object a whole new definition, perhaps under a new name or in a new parent.
    ///
    /// It `merges` if the target ends the same whichever definition it had before, so that of two
    /// such tasks in a row only the later one is needed.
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

    /// The object and its ancestors, nearest first.
    fn lineage(&self) -> impl Iterator<Item = ObjectId> + Clone {
        std::iter::once(self.object).chain(self.ancestors.iter().copied())
    }

    /// Each object of the lineage with its parent.
    fn links(&self) -> impl Iterator<Item = (ObjectId, ObjectId)> {
        self.lineage().zip(self.ancestors.iter().copied())
    }

    /// As [`Task::links`], with the topmost object too, whose parent is `None`.
    fn links_to_root(&self) -> impl Iterator<Item = (ObjectId, Option<ObjectId>)> {
        let parents = self.ancestors.iter().copied().map(Some).chain([None]);
        self.lineage().zip(parents)
    }

    /// Every object that the task changes, lies in, needs or reads.
    fn used_objects(&self) -> impl Iterator<Item = ObjectId> {
        let others = self.needs.iter().chain(&self.reads).copied();
        self.lineage().chain(others)
    }

    fn reaches_children(&self) -> bool {
        matches!(self.op, Op::Truncate | Op::Overwrite)
    }
}

/// Why a task can go.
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
    /// Each walk puts back at least one short-lived object. If that has not settled after so many
    /// walks, all of them are put back.
    const MAX_WALKS: usize = 16;
    let mut survey = Survey::of(tasks);
    for _ in 0..MAX_WALKS {
        let walked = walk(tasks, &survey);
        if walked.still_used.is_empty() {
            return walked.removals;
        }
        for object in &walked.still_used {
            survey.short_lived.remove(object);
        }
    }
    survey.short_lived.clear();
    walk(tasks, &survey).removals
}
