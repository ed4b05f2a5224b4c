//! What a replication keeps on the two servers.

pub mod copiers;
pub mod fence;
pub mod made_roles;
pub mod pages;
pub mod scheduled_jobs;
pub mod seal;
pub mod slot;
pub mod store;
