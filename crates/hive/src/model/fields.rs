//! The ids of the fields that txferry looks at, from Hive's `hive_metastore.thrift`.

pub mod database {
    pub const NAME: i16 = 1;
    pub const COMMENT: i16 = 2;
    pub const LOCATION: i16 = 3;
    pub const PROPERTIES: i16 = 4;
    pub const OWNER: i16 = 6;
    pub const OWNER_TYPE: i16 = 7;
    pub const CATALOG: i16 = 8;
    pub const MANAGED_LOCATION: i16 = 10;
}

pub mod table {
    pub const NAME: i16 = 1;
    pub const DB: i16 = 2;
    pub const OWNER: i16 = 3;
    pub const CREATED: i16 = 4;
    pub const STORAGE: i16 = 7;
    pub const KEYS: i16 = 8;
    pub const PROPERTIES: i16 = 9;
    pub const EXPANDED_QUERY: i16 = 11;
    pub const TYPE: i16 = 12;
    pub const GRANTS: i16 = 13;
    pub const REWRITE_ENABLED: i16 = 15;
    pub const BUILT_FROM: i16 = 16;
    pub const CATALOG: i16 = 17;
    /// The fields after this one are Hive 4's, and belong to one warehouse.
    pub const OWNER_TYPE: i16 = 18;
}

pub mod partition {
    pub const VALUES: i16 = 1;
    pub const DB: i16 = 2;
    pub const TABLE: i16 = 3;
    pub const STORAGE: i16 = 6;
    pub const PROPERTIES: i16 = 7;
    pub const CATALOG: i16 = 9;
}

pub mod storage {
    pub const COLUMNS: i16 = 1;
    pub const LOCATION: i16 = 2;
    pub const INPUT_FORMAT: i16 = 3;
    pub const OUTPUT_FORMAT: i16 = 4;
    pub const BUCKETS: i16 = 6;
    pub const SERDE: i16 = 7;
    pub const BUCKET_COLUMNS: i16 = 8;
    pub const SORT_COLUMNS: i16 = 9;
    pub const PROPERTIES: i16 = 10;
    pub const SKEW: i16 = 11;
    pub const IN_SUBFOLDERS: i16 = 12;
    pub const SERDE_CLASS: i16 = 2;
    pub const SERDE_PROPERTIES: i16 = 3;
    pub const SKEW_COLUMNS: i16 = 1;
    pub const SKEW_VALUES: i16 = 2;
    pub const SKEW_LOCATIONS: i16 = 3;
}

pub mod function {
    pub const NAME: i16 = 1;
    pub const DB: i16 = 2;
    pub const CLASS: i16 = 3;
    pub const RESOURCES: i16 = 8;
    pub const RESOURCE_TYPE: i16 = 1;
    pub const RESOURCE_URI: i16 = 2;
}

pub mod column {
    pub const NAME: i16 = 1;
    pub const TYPE: i16 = 2;
    pub const COMMENT: i16 = 3;
}

/// What a materialized view was built from: Hive's `CreationMetadata`.
pub mod built_from {
    pub const CATALOG: i16 = 1;
    pub const DB: i16 = 2;
    pub const VIEW: i16 = 3;
    pub const TABLES: i16 = 4;
}
