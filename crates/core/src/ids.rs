//! Numbers that must never be mistaken for one another.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(
    /// An event's place in one log, given on append. The first is 1.
    EventId
);
id!(
    /// A place in the source's own history: an LSN, or a notification id.
    Position
);
id!(
    /// A transaction or subtransaction on the source. 0 means none.
    SourceTxnId
);
id!(
    /// A transaction on the target.
    TargetTxnId
);
id!(
    /// An object's identity, which outlasts a rename. The back end chooses it. 0 means none.
    ObjectId
);
