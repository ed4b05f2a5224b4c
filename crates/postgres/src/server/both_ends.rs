//! A value for the source and one for the target.

use std::ops::{Index, IndexMut};

use crate::server::session::End;

/// A value for each end. It can be indexed by [`End`].
#[derive(Clone, Copy, Default)]
pub struct BothEnds<T> {
    pub source: T,
    pub target: T,
}

impl<T> Index<End> for BothEnds<T> {
    type Output = T;

    fn index(&self, end: End) -> &T {
        match end {
            End::Source => &self.source,
            End::Target => &self.target,
        }
    }
}

impl<T> IndexMut<End> for BothEnds<T> {
    fn index_mut(&mut self, end: End) -> &mut T {
        match end {
            End::Source => &mut self.source,
            End::Target => &mut self.target,
        }
    }
}
