//! The server's error codes (SQLSTATEs), to compare with [`txferry_core::Error::code`].
//!
//! The names are those of the appendix "PostgreSQL Error Codes" in PostgreSQL's manual.

/// The first two characters of every code of the class "connection exception".
pub const CLASS_CONNECTION_EXCEPTION: &str = "08";
/// The first two characters of every code of the class "data exception".
pub const CLASS_DATA_EXCEPTION: &str = "22";
/// The first two characters of every code of the class "integrity constraint violation".
pub const CLASS_INTEGRITY_VIOLATION: &str = "23";
/// The first two characters of every code of the class "insufficient resources".
pub const CLASS_INSUFFICIENT_RESOURCES: &str = "53";

/// txferry's own code, for a notice in which its SQL names something that the target could not be
/// made to match.
pub const WARNING_FOR_USER: &str = "01TXF";

pub const PROTOCOL_VIOLATION: &str = "08P01";
pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
pub const CHARACTER_NOT_IN_REPERTOIRE: &str = "22021";
pub const UNTRANSLATABLE_CHARACTER: &str = "22P05";
pub const NOT_NULL_VIOLATION: &str = "23502";
pub const UNIQUE_VIOLATION: &str = "23505";
pub const READ_ONLY_SQL_TRANSACTION: &str = "25006";
pub const IDLE_IN_TRANSACTION_SESSION_TIMEOUT: &str = "25P03";
pub const INVALID_AUTHORIZATION_SPECIFICATION: &str = "28000";
pub const INVALID_PASSWORD: &str = "28P01";
pub const DEPENDENT_OBJECTS_STILL_EXIST: &str = "2BP01";
/// No database has the name.
pub const INVALID_CATALOG_NAME: &str = "3D000";
/// No schema has the name.
pub const INVALID_SCHEMA_NAME: &str = "3F000";
pub const TRANSACTION_ROLLBACK: &str = "40000";
pub const SERIALIZATION_FAILURE: &str = "40001";
pub const DEADLOCK_DETECTED: &str = "40P01";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const SYNTAX_ERROR: &str = "42601";
pub const DUPLICATE_COLUMN: &str = "42701";
pub const UNDEFINED_COLUMN: &str = "42703";
pub const UNDEFINED_OBJECT: &str = "42704";
pub const DUPLICATE_OBJECT: &str = "42710";
pub const DUPLICATE_FUNCTION: &str = "42723";
pub const DATATYPE_MISMATCH: &str = "42804";
pub const INVALID_FOREIGN_KEY: &str = "42830";
/// Also raised for a type that has no binary output function.
pub const UNDEFINED_FUNCTION: &str = "42883";
pub const UNDEFINED_TABLE: &str = "42P01";
pub const DUPLICATE_SCHEMA: &str = "42P06";
pub const DUPLICATE_TABLE: &str = "42P07";
/// Also raised when the server has no room for another lock.
pub const INVALID_TABLE_DEFINITION: &str = "42P16";
pub const OUT_OF_MEMORY: &str = "53200";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
/// Raised, among other cases, when all replication slots are in use.
pub const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";
pub const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
pub const OBJECT_IN_USE: &str = "55006";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
pub const UNSAFE_NEW_ENUM_VALUE_USAGE: &str = "55P04";
pub const ADMIN_SHUTDOWN: &str = "57P01";
pub const CRASH_SHUTDOWN: &str = "57P02";
pub const CANNOT_CONNECT_NOW: &str = "57P03";
pub const IDLE_SESSION_TIMEOUT: &str = "57P05";
pub const UNDEFINED_FILE: &str = "58P01";
/// What RAISE EXCEPTION gives by default.
pub const RAISE_EXCEPTION: &str = "P0001";
/// Also raised as "cache lookup failed", when an object is dropped while a query describes it.
pub const INTERNAL_ERROR: &str = "XX000";
