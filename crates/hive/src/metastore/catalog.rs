//! Calls on databases, tables, partitions and functions.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::Result;

use super::{BATCH, Metastore, exception, named};
use crate::model::{self, TableName, TableSelection};
use crate::thrift::{Properties, Struct, Type, Value, fields};

/// What the metastore does with the files of a managed table that it drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFiles {
    Keep,
    Delete,
}

/// Hive 4 hides from a client what it does not declare that it understands.
fn capabilities() -> Value {
    Value::texts([
        "EXTREAD",
        "EXTWRITE",
        "HIVEBUCKET2",
        "HIVEFULLACIDREAD",
        "HIVEFULLACIDWRITE",
        "HIVEMANAGEDINSERTREAD",
        "HIVEMANAGEDINSERTWRITE",
        "HIVEMANAGESTATS",
        "HIVECACHEINVALIDATE",
        "HIVESQL",
        "HIVEMQT",
        "HIVEONLYMQTWRITE",
    ])
}

/// The statistics come from the source, so the target need not list files for them.
fn keep_statistics() -> Struct {
    fields!(1 => Properties::from([("DO_NOT_UPDATE_STATS".to_owned(), "true".to_owned())]))
}

impl Metastore {
    /// Makes a call that returns a list of names.
    pub(super) fn names(&mut self, call: &'static str, arguments: Struct) -> Result<Vec<String>> {
        let reply = self.call(call, arguments)?;
        Ok(reply.texts(0).map(str::to_owned).collect())
    }

    /// Makes a call that returns a struct, or the exception in the field `not_found`.
    fn find(
        &mut self,
        call: &'static str,
        arguments: Struct,
        not_found: i16,
    ) -> Result<Option<Struct>> {
        match self.call(call, arguments) {
            Ok(mut reply) => Ok(Some(reply.take_child(0))),
            Err(error) if exception::is_not_found(&error, not_found) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn database(&mut self, name: &str) -> Result<Option<Struct>> {
        const NO_SUCH_OBJECT: i16 = 1;
        self.find("get_database", fields!(1 => name), NO_SUCH_OBJECT)
    }

    pub fn database_names(&mut self) -> Result<Vec<String>> {
        self.names("get_all_databases", fields!())
    }

    /// The sorted names of the databases that the policies name, and of those here that they match.
    /// All are names on the source, since patterns cannot be used with `--target-db`.
    pub fn selected_databases(&mut self, selection: &TableSelection) -> Result<Vec<String>> {
        let named = selection.named_databases().into_iter();
        let mut names: BTreeSet<String> = named.map(str::to_owned).collect();
        if selection.has_unnamed_databases() {
            let all = self.database_names()?.into_iter();
            names.extend(all.filter(|db| selection.has_database(db)));
        }
        Ok(Vec::from_iter(names))
    }

    pub fn create_database(&mut self, db: Struct) -> Result<()> {
        self.request("create_database", db)?;
        Ok(())
    }

    pub fn alter_database(&mut self, name: &str, db: Struct) -> Result<()> {
        self.call("alter_database", fields!(1 => name, 2 => db))?;
        Ok(())
    }

    /// Drops a database, which must be empty. Its folder stays.
    pub fn drop_database(&mut self, name: &str) -> Result<()> {
        self.call("drop_database", fields!(1 => name, 2 => false, 3 => false))?;
        Ok(())
    }

    /// The list is empty if there is no such database.
    pub fn table_names(&mut self, db: &str) -> Result<Vec<TableName>> {
        let names = self.names("get_all_tables", fields!(1 => db))?;
        Ok(names.iter().map(|name| TableName::new(db, name)).collect())
    }

    pub fn external_table_names(&mut self, db: &str) -> Result<Vec<TableName>> {
        self.names_of_type(db, model::EXTERNAL)
    }

    pub fn materialized_view_names(&mut self, db: &str) -> Result<Vec<TableName>> {
        self.names_of_type(db, model::MATERIALIZED_VIEW)
    }

    fn names_of_type(&mut self, db: &str, kind: &str) -> Result<Vec<TableName>> {
        let arguments = fields!(1 => db, 2 => ".*", 3 => kind);
        let names = self.names("get_tables_by_type", arguments)?;
        Ok(names.iter().map(|name| TableName::new(db, name)).collect())
    }

    /// The definitions of those of the tables that exist.
    pub fn tables<'a>(
        &mut self,
        names: impl IntoIterator<Item = &'a TableName>,
    ) -> Result<BTreeMap<TableName, Struct>> {
        let mut by_db: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for name in names {
            by_db.entry(&name.db).or_default().push(&name.table);
        }
        let mut found = BTreeMap::new();
        for (db, names) in by_db {
            for names in names.chunks(BATCH) {
                for table in self.tables_of(db, names)? {
                    found.insert(model::name_of(&table), table);
                }
            }
        }
        Ok(found)
    }

    fn tables_of(&mut self, db: &str, names: &[&str]) -> Result<Vec<Struct>> {
        const INSERT_ONLY_TABLES: i32 = 2;
        const UNKNOWN_DB: i16 = 3;
        let understood = Value::List(Type::I32, vec![INSERT_ONLY_TABLES.into()]);
        let request = fields!(
            1 => db,
            2 => Value::texts(names),
            3 => fields!(1 => understood),
            5 => capabilities(),
            6 => "txferry",
        );
        let arguments = fields!(1 => request);
        let reply = self.find("get_table_objects_by_name_req", arguments, UNKNOWN_DB)?;
        Ok(reply.unwrap_or_default().take_children(1))
    }

    pub fn create_table(&mut self, table: Struct) -> Result<()> {
        if self.is_hive4()? {
            let request = fields!(1 => table, 9 => capabilities(), 10 => "txferry");
            self.request("create_table_req", request)?;
        } else {
            self.request("create_table", table)?;
        }
        Ok(())
    }

    pub fn alter_table(&mut self, name: &TableName, table: Struct) -> Result<()> {
        let arguments = named(name).with(3, table).with(4, keep_statistics());
        self.call("alter_table_with_environment_context", arguments)?;
        Ok(())
    }

    /// Lets this connection give a column any type. The source has already allowed the change.
    pub fn allow_any_change_of_type(&mut self) -> Result<()> {
        let key = "hive.metastore.disallow.incompatible.col.type.changes";
        self.call("setMetaConf", fields!(1 => key, 2 => "false"))?;
        Ok(())
    }

    pub fn drop_table(&mut self, name: &TableName, files: TableFiles) -> Result<()> {
        let arguments = named(name).with(3, files == TableFiles::Delete);
        self.call("drop_table", arguments)?;
        Ok(())
    }

    pub fn partition_names(&mut self, table: &TableName) -> Result<Vec<String>> {
        const NO_LIMIT: i16 = -1;
        self.names("get_partition_names", named(table).with(3, NO_LIMIT))
    }

    /// The definitions of those of the partitions that exist. It takes at most [`BATCH`] names.
    pub fn partitions(
        &mut self,
        table: &TableName,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Struct>> {
        let arguments = named(table).with(3, Value::texts(names));
        let mut reply = self.call("get_partitions_by_names", arguments)?;
        Ok(reply.take_children(0))
    }

    /// Adds those of the partitions that do not exist yet.
    pub fn add_partitions(&mut self, table: &TableName, partitions: Vec<Struct>) -> Result<()> {
        const IF_NOT_EXISTS: i16 = 4;
        const NEED_RESULT: i16 = 5;
        let request = named(table)
            .with(3, Value::structs(partitions))
            .with(IF_NOT_EXISTS, true)
            .with(NEED_RESULT, false);
        self.request("add_partitions_req", request)?;
        Ok(())
    }

    pub fn alter_partitions(&mut self, table: &TableName, partitions: Vec<Struct>) -> Result<()> {
        let arguments = named(table)
            .with(3, Value::structs(partitions))
            .with(4, keep_statistics());
        self.call("alter_partitions_with_environment_context", arguments)?;
        Ok(())
    }

    /// Drops those of the partitions that exist. Their files stay.
    pub fn drop_partitions(&mut self, table: &TableName, names: &[String]) -> Result<()> {
        const DELETE_DATA: i16 = 4;
        const IF_EXISTS: i16 = 5;
        const NEED_RESULT: i16 = 8;
        for names in names.chunks(BATCH) {
            let request = named(table)
                .with(3, fields!(1 => Value::texts(names)))
                .with(DELETE_DATA, false)
                .with(IF_EXISTS, true)
                .with(NEED_RESULT, false);
            self.request("drop_partitions_req", request)?;
        }
        Ok(())
    }

    pub fn functions(&mut self, db: &str) -> Result<Vec<Struct>> {
        const NO_SUCH_OBJECT: i16 = 2;
        let mut functions = Vec::new();
        for name in self.names("get_functions", fields!(1 => db, 2 => "*"))? {
            let arguments = fields!(1 => db, 2 => name);
            if let Some(function) = self.find("get_function", arguments, NO_SUCH_OBJECT)? {
                functions.push(function);
            }
        }
        Ok(functions)
    }

    pub fn create_function(&mut self, function: Struct) -> Result<()> {
        self.request("create_function", function)?;
        Ok(())
    }

    pub fn drop_function(&mut self, db: &str, name: &str) -> Result<()> {
        self.call("drop_function", fields!(1 => db, 2 => name))?;
        Ok(())
    }
}
