//! The library's iterator over batches of tasks.

use txferry_core::{EventId, Result};
use txferry_hive::tasks::{self, TaskBatch, TaskQuery};

/// The batches of tasks that replicate a Hive warehouse, up to the present end of its log.
///
/// A batch is listed when it is asked for, and the one before it counts as done by then. So run each
/// batch's tasks and store its checkpoint before you take the next. After an error, the next call
/// asks for the same batch again.
///
/// ```no_run
/// use txferry::Tasks;
///
/// let tasks = Tasks::new("thrift://old:9083", "hdfs://old/staging", "hdfs://new/staging");
/// for batch in tasks.policy("sales.*")?.after(100).at_most(1000) {
///     let batch = batch?;
///     for task in &batch.tasks {
///         println!("{:?} {:?} {:?}", task.source, task.copy, task.target);
///     }
///     println!("go on after {}", batch.checkpoint);
/// }
/// # Ok::<(), txferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tasks {
    from: String,
    query: TaskQuery,
    has_ended: bool,
}

impl Tasks {
    /// `from` is the source's metastore. The other two are folders, one at each end.
    pub fn new(from: &str, staging: &str, target_staging: &str) -> Self {
        Self {
            from: from.to_owned(),
            query: TaskQuery {
                staging: staging.to_owned(),
                target_staging: target_staging.to_owned(),
                ..TaskQuery::default()
            },
            has_ended: false,
        }
    }

    /// Carries `db.*` or `db.table`. There must be at least one such policy.
    pub fn policy(mut self, policy: &str) -> Result<Self> {
        self.query.scope.include.push(policy.parse()?);
        Ok(self)
    }

    /// Leaves out `db.*` or `db.table`.
    pub fn exclude(mut self, policy: &str) -> Result<Self> {
        self.query.scope.exclude.push(policy.parse()?);
        Ok(self)
    }

    /// Gives the database another name on the target.
    pub fn target_db(mut self, name: &str) -> Self {
        self.query.target_db = Some(name.to_owned());
        self
    }

    /// Goes on from a checkpoint.
    pub fn after(mut self, checkpoint: u64) -> Self {
        self.query.after = EventId(checkpoint);
        self
    }

    /// Puts at most so many events into each batch.
    pub fn at_most(mut self, events: u64) -> Self {
        self.query.max = Some(events);
        self
    }

    /// Makes the first batch a copy of every object.
    pub fn bootstrap(mut self) -> Self {
        self.query.bootstrap = true;
        self
    }

    /// Says that some tasks of the first batch may have been run already.
    pub fn again(mut self) -> Self {
        self.query.again = true;
        self
    }

    /// Copies every external table in the first batch, since other programs log nothing.
    pub fn with_external(mut self) -> Self {
        self.query.with_external = true;
        self
    }
}

impl Iterator for Tasks {
    type Item = Result<TaskBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        Some(tasks::list(&self.from, &self.query).inspect(|batch| {
            self.has_ended = !batch.has_more && !self.query.bootstrap;
            self.query.after = batch.checkpoint;
            self.query.bootstrap = false;
            self.query.again = false;
            self.query.with_external = false;
        }))
    }
}
