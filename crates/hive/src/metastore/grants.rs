//! Calls on privileges and roles.

use txferry_core::Result;

use super::Metastore;
use crate::model::Grant;
use crate::thrift::{Value, fields};

#[derive(Clone, Copy)]
pub enum GrantChange {
    Grant = 1,
    Revoke = 2,
}

impl Metastore {
    /// Every grant of the warehouse, which Hive gives to one who names no object.
    pub fn grants(&mut self) -> Result<Vec<Grant>> {
        let mut reply = self.call("list_privileges", fields!(3 => fields!()))?;
        Ok(reply.take_children(0).into_iter().map(Grant).collect())
    }

    /// Makes all of the changes, or none.
    pub fn change_grants(&mut self, change: GrantChange, grants: &[&Grant]) -> Result<()> {
        let bag = fields!(1 => Value::structs(grants.iter().map(|grant| grant.0.clone())));
        self.request(
            "grant_revoke_privileges",
            fields!(1 => change as i32, 2 => bag, 3 => false),
        )?;
        Ok(())
    }

    pub fn role_names(&mut self) -> Result<Vec<String>> {
        self.names("get_role_names", fields!())
    }
}
