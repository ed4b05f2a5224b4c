//! DDL on the source beside other sessions.
