//! A few threads that work through one list, each with a state of its own, such as its connections.

use std::sync::atomic::{AtomicUsize, Ordering};

use txferry_core::{Error, ErrorKind, Result, Stop};

/// How many threads copy or compare tables at once.
pub const DEFAULT_THREADS: usize = 4;

/// Runs `work` on every item, on the default number of threads. See [`map`].
pub fn for_each<T: Sync, W>(
    stop: &Stop,
    items: &[T],
    open: impl Fn(&Stop) -> Result<W> + Sync,
    work: impl Fn(&mut W, &T) -> Result<()> + Sync,
) -> Result<()> {
    map(stop, DEFAULT_THREADS, items, open, work)?;
    Ok(())
}

/// Runs `work` on every item, on at most `threads` threads, and returns the results in the order
/// of the items.
///
/// Each thread gets its state from `open`. The first failure stops the other threads, through the
/// stop that `open` is given.
pub fn map<T: Sync, W, R: Send>(
    stop: &Stop,
    threads: usize,
    items: &[T],
    open: impl Fn(&Stop) -> Result<W> + Sync,
    work: impl Fn(&mut W, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if items.is_empty() {
        return Ok(Vec::new());
    }
    let stop = stop.child();
    let next = AtomicUsize::new(0);
    let results = parking_lot::Mutex::new(Vec::with_capacity(items.len()));
    let take_items = || {
        let mut state = open(&stop)?;
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else {
                return Ok(());
            };
            stop.check()?;
            let result = work(&mut state, item)?;
            results.lock().push((index, result));
        }
    };
    let worker = || stop_on_error(&stop, take_items());
    std::thread::scope(|scope| {
        // The calling thread is one of the workers, so a list of one item starts no thread.
        let others: Vec<_> = (1..threads.min(items.len()))
            .map(|_| scope.spawn(in_this_span(worker)))
            .collect();
        let mut outcomes = vec![worker()];
        outcomes.extend(others.into_iter().map(|thread| joined(thread.join())));
        first_cause(outcomes)
    })?;
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Work for another thread, whose log lines are to name the same database as this thread's.
pub fn in_this_span<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let span = tracing::Span::current();
    move || span.in_scope(work)
}

/// Passes an outcome on. If it is a failure, the threads that share `stop` are told to stop.
pub fn stop_on_error<T>(stop: &Stop, outcome: Result<T>) -> Result<T> {
    if outcome.is_err() {
        stop.request();
    }
    outcome
}

/// The error that made a group of threads stop. An error that only says "stopped" is returned if
/// there is no other.
pub fn first_cause(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = results.into_iter().filter_map(Result::err);
    match errors.min_by_key(|error| error.kind() == ErrorKind::Stopped) {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// The outcome of a thread, with a panic turned into an error.
pub fn joined<T>(result: std::thread::Result<Result<T>>) -> Result<T> {
    result.unwrap_or_else(|_| {
        Err(Error::failed("a thread of txferry crashed, which is a bug")
            .with_note("nothing is lost"))
    })
}
