//! The simulated target: a server with transactions and locks, and txferry's traits over it.

mod ddl;
pub mod rows;
pub mod server;
pub mod session;
pub mod target;
pub mod workers;
