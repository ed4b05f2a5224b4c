//! One module for each command.

pub mod doctor;
pub mod events;
pub mod load;
pub mod lock;
pub mod run;
pub mod status;
pub mod verify;
