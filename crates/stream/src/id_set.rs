//! The events of a transaction, as runs of ids. Its memory grows with interleaving, not with size.

use std::ops::Range;

use txferry_core::EventId;

/// Rising runs that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdSet(Vec<Range<u64>>);

impl IdSet {
    /// Adds an id above all the others.
    #[inline]
    pub fn push(&mut self, id: EventId) {
        self.push_run(id.0..id.0 + 1);
    }

    #[inline]
    pub fn push_run(&mut self, ids: Range<u64>) {
        match self.0.last_mut() {
            Some(last) if last.end == ids.start => last.end = ids.end,
            _ => self.0.push(ids),
        }
    }

    pub fn runs(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    /// One past the highest id.
    pub fn end(&self) -> EventId {
        EventId(self.0.last().map_or(0, |run| run.end))
    }

    /// Removes and returns the ids from `from` on.
    pub fn split_off(&mut self, from: EventId) -> IdSet {
        let mut tail = self
            .0
            .split_off(self.0.partition_point(|run| run.end <= from.0));
        if let Some(first) = tail.first_mut().filter(|run| run.start < from.0) {
            self.0.push(first.start..from.0);
            first.start = from.0;
        }
        IdSet(tail)
    }

    /// The lowest id here that `other` lacks.
    pub fn first_missing_from(&self, other: &IdSet) -> Option<EventId> {
        self.0.iter().find_map(|run| {
            let nearest = other.0.partition_point(|theirs| theirs.end <= run.start);
            match other
                .0
                .get(nearest)
                .filter(|theirs| theirs.start <= run.start)
            {
                Some(theirs) => (theirs.end < run.end).then_some(EventId(theirs.end)),
                None => Some(EventId(run.start)),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    fn set<'a>(ids: impl IntoIterator<Item = &'a u64>) -> IdSet {
        let mut set = IdSet::default();
        for id in ids {
            set.push(EventId(*id));
        }
        set
    }

    proptest! {
        #[test]
        fn it_acts_as_a_set(
            a in btree_set(1..16u64, 0..12),
            b in btree_set(1..16u64, 0..14),
            from in 0..17u64,
        ) {
            let first_missing = a.difference(&b).next().copied().map(EventId);
            prop_assert_eq!(set(&a).first_missing_from(&set(&b)), first_missing);
            let mut head = set(&a);
            let tail = head.split_off(EventId(from));
            prop_assert_eq!((head, tail), (set(a.range(..from)), set(a.range(from..))));
        }
    }
}
