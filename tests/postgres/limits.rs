//! The limits of a stock target, and tables without a key.
