//! One file or folder for each command. `drop` is `remove`.

mod availability;
pub mod cutover;
pub mod doctor;
pub mod dump;
pub mod events;
pub mod load;
mod objects;
pub mod policy;
pub mod remove;
pub mod resync;
mod reversal;
pub mod run;
pub mod skip;
pub mod status;
mod trust;
pub mod verify;
pub mod whole_server;
