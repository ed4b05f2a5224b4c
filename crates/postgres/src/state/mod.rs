//! What a replication keeps on the two servers.

pub mod fence;
pub mod scheduled_jobs;
pub mod slot;
pub mod store;
