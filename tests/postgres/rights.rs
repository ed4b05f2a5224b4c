//! Roles that are no superusers, as on hosted servers.
