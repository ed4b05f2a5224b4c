//! What a source user's code may do on the target.
