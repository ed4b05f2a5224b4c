//! The target.

pub mod apply;
pub mod early;
pub mod link;
pub mod loader;
pub mod model;
pub mod pairs;
pub mod rows;
pub mod statements;
pub mod watchdog;
