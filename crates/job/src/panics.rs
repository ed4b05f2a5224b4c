//! Keeps a panic in another crate's parser from ending the process.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Returns `None` if `work` panics. It must share no state that a panic could leave half changed.
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let before = IS_CONTAINED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(before);
    outcome.ok()
}

/// Whether a panic on this thread would now be caught by [`contain`].
pub fn is_contained() -> bool {
    IS_CONTAINED.get()
}
