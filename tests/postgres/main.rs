//! The real binary between real PostgreSQL servers. One module for each topic, in one program,
//! which links once.

mod backlog;
mod cases;
mod command_line;
mod connections;
mod crash;
mod cutover;
mod demo;
mod doctor;
mod dumps;
mod extensions;
mod guides;
mod harmless;
mod histories;
mod limits;
mod mistakes;
mod monitoring;
mod network;
mod nullify;
mod overlap;
mod policies;
mod repair;
mod rights;
mod samples;
mod schema;
mod security;
mod sql_lint;
mod stress;
mod transactions;
mod unequal;
mod verify;
