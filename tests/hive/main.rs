//! The real binary between real Hive warehouses, from `tests/hivekit`. The tests share the
//! warehouses, and take turns.
//!
//! By default one case in 14 runs, in two modes. `TEST_HIVE=all` runs all, in every mode
//! against both targets.

mod cases;
mod compare;
mod dumps;
mod engines;
mod events;
mod kit;
mod mistakes;
mod permissions;
mod recovery;
mod scale;
mod secured;
mod set_aside;
mod spark;
mod storage;
mod tasks;
mod transactions;
mod trial;
mod verify;
