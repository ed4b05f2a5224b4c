//! The server's error codes that several callers look for.

pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
/// txferry's own code, for a notice in which its SQL names something that the target could not be
/// made to match.
pub const WARNING_FOR_USER: &str = "01TXF";
