//! The sizes at which the loader changes what it does. The simulation makes them tiny.

/// None of these affects what the target ends up holding, only how it gets there.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// While a backlog is being read, a batch waits until it has this much.
    pub backlog_batch_bytes: u64,
    /// A backlog with an event on a whole object waits for this much, or for the backlog's end.
    /// The rest may well drop that object or copy it again, which saves more than starting early
    /// does.
    pub backlog_object_batch_bytes: u64,
    /// An open transaction of this size gets a streaming worker.
    pub streaming_bytes: u64,
    /// The same in a backlog. There the transaction has mostly committed already, and nullifying
    /// it is worth more, unless it is too large for that anyway.
    pub streaming_bytes_in_backlog: u64,
    /// The loader stops reading ahead when this many batches wait.
    pub max_waiting_batches: usize,
    /// The loader stops reading ahead when this much waits.
    pub max_read_ahead_bytes: u64,
    /// How much memory a batch's net changes may take before they are written out.
    pub batch_memory_bytes: usize,
    /// The same for each streaming worker.
    pub streaming_memory_bytes: usize,
    /// A batch of rows alone ends at the first commit past this many updates and deletes. Each
    /// commit frees room on the pages that it updated, so the next batch's updates can stay on
    /// their page and leave the indexes alone.
    pub batch_changed_rows: usize,
    /// A batch of rows alone ends at the first commit past this much.
    pub batch_written_bytes: usize,
    /// So many batches may be on their way to the target at once.
    pub max_batches_ahead: usize,
    /// A smaller batch of a backlog is waited for, since the next takes no time to make ready.
    pub min_backlog_events_ahead: u64,
    /// Over how many connections a backlog is loaded. With more than one, a reader of the target
    /// can see a part of a batch.
    pub lanes: u16,
    /// A smaller batch is not worth spreading over them.
    pub min_events_in_lanes: u64,
    /// Neighboring integer keys tend to share a page, so each run of 2 to this power has one lane.
    pub lane_run_bits: u8,
    /// How many streaming workers run at once.
    pub max_workers: usize,
    /// Each open savepoint takes a lock on the target, so a worker keeps no more than this.
    pub max_savepoints: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            backlog_batch_bytes: 24 << 20,
            backlog_object_batch_bytes: 512 << 20,
            streaming_bytes: 1 << 20,
            streaming_bytes_in_backlog: 16 << 20,
            max_waiting_batches: 64,
            max_read_ahead_bytes: 2 << 30,
            batch_memory_bytes: 64 << 20,
            streaming_memory_bytes: 8 << 20,
            batch_changed_rows: 50_000,
            batch_written_bytes: 256 << 20,
            max_batches_ahead: 32,
            min_backlog_events_ahead: 5000,
            lanes: 1,
            min_events_in_lanes: 2000,
            lane_run_bits: 8,
            max_workers: 8,
            max_savepoints: 32,
        }
    }
}
