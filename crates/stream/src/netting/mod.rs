//! Netting.

pub mod rows;
