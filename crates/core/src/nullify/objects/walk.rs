//! The pass backwards over a batch, which decides for each task whether it can go.

use foldhash::{HashMap, HashSet};

use super::survey::{Lifetime, Reach, Survey};
use super::{ANYTHING, Op, Removal, Task};
use crate::ObjectId;
use crate::nullify::Rule;

/// What one walk found.
pub(super) struct Walked {
    /// By the index of the task. They hold only if `still_used` is empty.
    pub removals: Vec<Option<Removal>>,
    /// The short-lived objects that a survivor uses, and whose tasks must therefore stay.
    pub still_used: HashSet<ObjectId>,
}

pub(super) fn walk(tasks: &[Task], survey: &Survey) -> Walked {
    let mut removals = vec![None; tasks.len()];
    let mut still_used = HashSet::default();
    let mut later = Later {
        tasks,
        ..Later::default()
    };
    for (index, task) in tasks.iter().enumerate().rev() {
        let removal = match survey.short_lived.get(&task.object) {
            Some(lifetime) => {
                if later.is_read_before(task, lifetime.dropped) {
                    still_used.insert(task.object);
                }
                Some(create_drop(index, lifetime))
            }
            None => later.removal_of(task),
        };
        if removal.is_none() {
            let is_short_lived = |object: &ObjectId| survey.short_lived.contains_key(object);
            still_used.extend(task.used_objects().filter(is_short_lived));
            later.record_survivor(index, task, survey.reach.get(&index));
        }
        later.record_any_task(index, task, removal);
        removals[index] = removal;
    }
    Walked {
        removals,
        still_used,
    }
}

/// The removal of a task on a short-lived object. The drop is put down to the create, and every
/// other task to the drop.
fn create_drop(index: usize, lifetime: &Lifetime) -> Removal {
    let by = if index == lifetime.dropped {
        lifetime.created
    } else {
        lifetime.dropped
    };
    Removal {
        rule: Rule::CreateDrop,
        by,
    }
}

/// Where the nearest later `Alter` of an object puts it.
struct Placement {
    index: usize,
    parent: Option<ObjectId>,
    /// The first `Alter` after that one which gives the object another parent.
    then_moves: Option<usize>,
}

/// What the tasks after the present one do. For each object, a map holds the index of the nearest
/// task that does what the field says.
#[derive(Default)]
struct Later<'a> {
    tasks: &'a [Task],
    /// Discards the data of the object and its children.
    wipes: HashMap<ObjectId, Removal>,
    drops: HashMap<ObjectId, Removal>,
    /// Copies the object whole.
    appends: HashMap<ObjectId, usize>,
    /// Reads the data of the object and its children.
    reads: HashMap<ObjectId, usize>,
    /// The nearest task that reads any data.
    any_read: Option<usize>,
    /// Reads something in the object, or moves something out of it.
    inside: HashMap<ObjectId, usize>,
    /// The tasks that read or move an object which could lie in any other. The nearest is last.
    unplaced: Vec<(usize, ObjectId)>,
    /// Depends on the object's definition.
    needs: HashMap<ObjectId, usize>,
    placements: HashMap<ObjectId, Placement>,
    /// Gives the object a whole definition, whatever it had.
    descriptions: HashMap<ObjectId, usize>,
    /// As `descriptions`, but only while an earlier change of the object's name or parent could be
    /// put off until that task. It cannot be put off past such a change to any other object,
    /// because that object may take the name which the earlier change freed.
    redefinitions: HashMap<ObjectId, usize>,
}

impl Later<'_> {
    /// Why the later tasks make this one pointless, if they do.
    fn removal_of(&self, task: &Task) -> Option<Removal> {
        let removal_by = |later: &HashMap<ObjectId, usize>, rule| {
            let by = *later.get(&task.object)?;
            Some(Removal { rule, by })
        };
        match task.op {
            Op::Create => removal_by(&self.redefinitions, Rule::CreateAlter),
            Op::Alter { merges: true } => removal_by(&self.redefinitions, Rule::AlterAlter),
            Op::Alter { merges: false } | Op::Drop => None,
            Op::Describe => {
                let is_unneeded =
                    |removal: &Removal| !comes_by(self.needs.get(&task.object), removal.by);
                let dropped = self.nearest(task, &self.drops);
                let described = removal_by(&self.descriptions, Rule::AlterAlter);
                dropped
                    .filter(is_unneeded)
                    .or(described.filter(is_unneeded))
            }
            Op::Truncate | Op::Overwrite => self
                .wipe(task)
                .filter(|wipe| !self.is_entered_before(task, wipe.by)),
            Op::Write | Op::Append => self.wipe(task).or_else(|| {
                removal_by(&self.appends, Rule::AppendAppend)
                    .filter(|append| !self.is_read_before(task, append.by))
            }),
        }
    }

    /// The task that discards the data of this task's object before anything has read it.
    fn wipe(&self, task: &Task) -> Option<Removal> {
        self.nearest(task, &self.wipes)
            .filter(|wipe| !self.is_read_before(task, wipe.by))
    }

    /// The first of `removers` that acts on the task's object, or on an ancestor that the object
    /// still lies in by then.
    fn nearest(&self, task: &Task, removers: &HashMap<ObjectId, Removal>) -> Option<Removal> {
        let mut nearest = removers.get(&task.object).copied();
        // The index of the task that takes the object out of the ancestor in hand.
        let mut leaves_at = usize::MAX;
        for (object, parent) in task.links() {
            if let Some(moved_at) = self.next_move(object, Some(parent)) {
                leaves_at = leaves_at.min(moved_at);
            }
            if let Some(remover) = removers.get(&parent)
                && remover.by < leaves_at
                && nearest.is_none_or(|nearest| remover.by < nearest.by)
            {
                nearest = Some(*remover);
            }
        }
        nearest
    }

    /// The index of the first task that takes an object out of this parent.
    fn next_move(&self, object: ObjectId, parent: Option<ObjectId>) -> Option<usize> {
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
        let is_read = |object| comes_by(self.reads.get(&object), end);
        if task.lineage().any(is_read) || is_read(ANYTHING) {
            return true;
        }
        // An object that moves may come to lie in whatever is read.
        comes_by(self.any_read.as_ref(), end)
            && task
                .links_to_root()
                .filter_map(|(object, parent)| self.next_move(object, parent))
                .any(|moved_at| moved_at <= end)
    }

    /// Whether something that lies in the task's object may be read, or moved out, by `end`.
    fn is_entered_before(&self, task: &Task, end: usize) -> bool {
        /// With more unplaced objects than this in between, the task is kept.
        const MAX_LOOKS: usize = 64;
        if comes_by(self.inside.get(&task.object), end) {
            return true;
        }
        let nearest_first = self.unplaced.iter().rev();
        let between = nearest_first.take_while(|(index, _)| *index <= end);
        for (looks, &(index, object)) in between.enumerate() {
            let other = &self.tasks[index];
            let is_no_child = task.lineage().any(|ours| ours == object);
            let stays_inside_unread =
                !other.reads.contains(&object) && other.ancestors.contains(&task.object);
            if looks == MAX_LOOKS || !(is_no_child || stays_inside_unread) {
                return true;
            }
        }
        false
    }

    fn record_survivor(&mut self, index: usize, task: &Task, reach: Option<&Reach>) {
        self.record_discarded_data(index, task);
        self.record_uses(index, task, reach);
        self.record_definition(index, task);
    }

    /// Records which earlier data a survivor discards or replaces.
    fn record_discarded_data(&mut self, index: usize, task: &Task) {
        let removal = |rule| Removal { rule, by: index };
        match task.op {
            Op::Drop => {
                self.wipes.insert(task.object, removal(Rule::Drop));
                self.drops.insert(task.object, removal(Rule::Drop));
            }
            Op::Truncate => {
                self.wipes.insert(task.object, removal(Rule::Truncate));
            }
            Op::Overwrite => {
                self.wipes.insert(task.object, removal(Rule::Overwrite));
            }
            Op::Append => {
                self.appends.insert(task.object, index);
            }
            Op::Create | Op::Alter { .. } | Op::Describe | Op::Write => {}
        }
    }

    /// Records which data and which definitions a survivor depends on.
    fn record_uses(&mut self, index: usize, task: &Task, reach: Option<&Reach>) {
        for object in &task.reads {
            self.reads.insert(*object, index);
            self.any_read = Some(index);
        }
        for object in &task.needs {
            self.needs.insert(*object, index);
        }
        if task.op == (Op::Alter { merges: false }) {
            self.needs.insert(task.object, index);
        }
        if let Some(reach) = reach {
            for object in &reach.inside {
                self.inside.insert(*object, index);
            }
            for object in &reach.unplaced {
                self.unplaced.push((index, *object));
            }
        }
    }

    /// Records which earlier definitions a survivor replaces, and which cannot be put off past it.
    fn record_definition(&mut self, index: usize, task: &Task) {
        let may_change_names = matches!(task.op, Op::Create | Op::Alter { .. } | Op::Drop);
        if may_change_names || !task.reads.is_empty() {
            self.forget_redefinitions();
        }
        for object in task.used_objects() {
            self.redefinitions.remove(&object);
        }
        if matches!(task.op, Op::Alter { merges: true } | Op::Describe) {
            self.descriptions.insert(task.object, index);
            // What an `Alter` reads depends on where the object has been.
            if task.reads.is_empty() {
                self.redefinitions.insert(task.object, index);
            }
        }
    }

    /// Records what holds of a task whether it survives or not.
    fn record_any_task(&mut self, index: usize, task: &Task, removal: Option<Removal>) {
        if matches!(task.op, Op::Alter { .. }) {
            let parent = task.ancestors.first().copied();
            let placement = Placement {
                index,
                parent,
                then_moves: self.next_move(task.object, parent),
            };
            self.placements.insert(task.object, placement);
        }
        match (task.op, removal) {
            (Op::Create, Some(removal)) if removal.rule == Rule::CreateAlter => {
                self.forget_redefinitions();
            }
            (Op::Alter { .. }, Some(removal)) if removal.rule == Rule::AlterAlter => {
                self.forget_redefinitions();
                self.redefinitions.insert(task.object, removal.by);
            }
            _ if task.reaches_children() && !self.redefinitions.is_empty() => {
                self.forget_redefinitions();
            }
            _ => {}
        }
    }

    /// Starts a new map, because clearing a map takes as long as it has ever been large.
    fn forget_redefinitions(&mut self) {
        self.redefinitions = HashMap::default();
    }
}

/// Whether there is such a task, at `end` or before it.
fn comes_by(index: Option<&usize>, end: usize) -> bool {
    index.is_some_and(|index| *index <= end)
}
