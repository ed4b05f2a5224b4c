//! Calls on databases, tables, partitions, functions and constraints. Those that take a list are
//! batched.

use std::collections::BTreeMap;

use txferry_core::Result;

use super::Metastore;
use crate::model::names::TableName;
use crate::model::{self, CATALOG, CONSTRAINT_KINDS, Constraint};
use crate::thrift::{Properties, Struct, Type, Value, fields, json};

/// Objects in one call. Hive's own clients use as many.
pub const BATCH: usize = 300;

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

fn named(table: &TableName) -> Struct {
    fields!(1 => &table.db, 2 => &table.table)
}

impl Metastore {
    fn names(&mut self, call: &'static str, arguments: Struct) -> Result<Vec<String>> {
        Ok(self
            .call(call, arguments)?
            .texts(0)
            .map(str::to_owned)
            .collect())
    }

    /// `None` where the call throws its exception number `missing`.
    fn find(
        &mut self,
        call: &'static str,
        arguments: Struct,
        missing: &str,
    ) -> Result<Option<Struct>> {
        match self.call(call, arguments) {
            // Hive 3 says the same of a failure to read its own database, and adds that failure.
            Err(error)
                if error.code() == Some(missing) && !error.to_string().contains("Exception") =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub fn database(&mut self, name: &str) -> Result<Option<Struct>> {
        Ok(self
            .find("get_database", fields!(1 => name), "1")?
            .map(|mut reply| reply.take_child(0)))
    }

    pub fn create_database(&mut self, db: Struct) -> Result<()> {
        self.request("create_database", db).map(drop)
    }

    pub fn alter_database(&mut self, name: &str, db: Struct) -> Result<()> {
        self.call("alter_database", fields!(1 => name, 2 => db))
            .map(drop)
    }

    /// It must be empty. Its folder stays.
    pub fn drop_database(&mut self, name: &str) -> Result<()> {
        self.call("drop_database", fields!(1 => name, 2 => false, 3 => false))
            .map(drop)
    }

    /// None if there is no such database.
    pub fn table_names(&mut self, db: &str) -> Result<Vec<TableName>> {
        Ok(self
            .names("get_all_tables", fields!(1 => db))?
            .iter()
            .map(|table| TableName::new(db, table))
            .collect())
    }

    pub fn external_table_names(&mut self, db: &str) -> Result<Vec<TableName>> {
        let names = self.names(
            "get_tables_by_type",
            fields!(1 => db, 2 => ".*", 3 => model::EXTERNAL),
        )?;
        Ok(names
            .iter()
            .map(|table| TableName::new(db, table))
            .collect())
    }

    /// Those that exist.
    pub fn tables<'a>(
        &mut self,
        names: impl IntoIterator<Item = &'a TableName>,
    ) -> Result<BTreeMap<TableName, Struct>> {
        const INSERT_ONLY_TABLES: i32 = 2;
        let (mut by_db, mut found) = (BTreeMap::<&str, Vec<&str>>::new(), BTreeMap::new());
        names
            .into_iter()
            .for_each(|name| by_db.entry(&name.db).or_default().push(&name.table));
        for (db, names) in by_db
            .iter()
            .flat_map(|(db, names)| names.chunks(BATCH).map(move |names| (*db, names)))
        {
            let understood = fields!(1 => Value::List(Type::I32, vec![INSERT_ONLY_TABLES.into()]));
            let request = fields!(1 => db, 2 => Value::texts(names), 3 => understood, 5 => capabilities(), 6 => "txferry");
            let reply = self.find("get_table_objects_by_name_req", fields!(1 => request), "3")?;
            let tables = reply.unwrap_or_default().take_child(0).take_children(1);
            found.extend(
                tables
                    .into_iter()
                    .map(|table| (model::name_of(&table), table)),
            );
        }
        Ok(found)
    }

    pub fn create_table(&mut self, table: Struct) -> Result<()> {
        match self.is_hive4()? {
            true => self.request(
                "create_table_req",
                fields!(1 => table, 9 => capabilities(), 10 => "txferry"),
            ),
            false => self.request("create_table", table),
        }
        .map(drop)
    }

    pub fn alter_table(&mut self, name: &TableName, table: Struct) -> Result<()> {
        let arguments = named(name).with(3, table).with(4, keep_statistics());
        self.call("alter_table_with_environment_context", arguments)
            .map(drop)
    }

    /// For this connection: the source has already allowed the change.
    pub fn allow_any_change_of_type(&mut self) -> Result<()> {
        let key = "hive.metastore.disallow.incompatible.col.type.changes";
        self.call("setMetaConf", fields!(1 => key, 2 => "false"))
            .map(drop)
    }

    pub fn drop_table(&mut self, name: &TableName, with_files: bool) -> Result<()> {
        self.call("drop_table", named(name).with(3, with_files))
            .map(drop)
    }

    pub fn partition_names(&mut self, table: &TableName) -> Result<Vec<String>> {
        self.names("get_partition_names", named(table).with(3, -1i16))
    }

    /// Those that exist, of at most [`BATCH`] names.
    pub fn partitions(&mut self, table: &TableName, names: &[&str]) -> Result<Vec<Struct>> {
        Ok(self
            .call(
                "get_partitions_by_names",
                named(table).with(3, Value::texts(names)),
            )?
            .take_children(0))
    }

    pub fn add_partitions(&mut self, table: &TableName, partitions: Vec<Struct>) -> Result<()> {
        let request = named(table)
            .with(3, Value::structs(partitions))
            .with(4, true)
            .with(5, false);
        self.request("add_partitions_req", request).map(drop)
    }

    pub fn alter_partitions(&mut self, table: &TableName, partitions: Vec<Struct>) -> Result<()> {
        let arguments = named(table)
            .with(3, Value::structs(partitions))
            .with(4, keep_statistics());
        self.call("alter_partitions_with_environment_context", arguments)
            .map(drop)
    }

    /// Their files stay.
    pub fn drop_partitions(&mut self, table: &TableName, names: &[String]) -> Result<()> {
        names.chunks(BATCH).try_for_each(|names| {
            let request = named(table)
                .with(3, fields!(1 => Value::texts(names)))
                .with(4, false)
                .with(5, true);
            self.request("drop_partitions_req", request.with(8, false))
                .map(drop)
        })
    }

    pub fn functions(&mut self, db: &str) -> Result<Vec<Struct>> {
        let mut functions = Vec::new();
        for name in self.names("get_functions", fields!(1 => db, 2 => "*"))? {
            let reply = self.find("get_function", fields!(1 => db, 2 => name), "2")?;
            functions.extend(reply.map(|mut reply| reply.take_child(0)));
        }
        Ok(functions)
    }

    pub fn create_function(&mut self, function: Struct) -> Result<()> {
        self.request("create_function", function).map(drop)
    }

    pub fn drop_function(&mut self, db: &str, name: &str) -> Result<()> {
        self.call("drop_function", fields!(1 => db, 2 => name))
            .map(drop)
    }

    /// A table's own, and the foreign keys that refer to it. Rows are sorted, and name no catalog.
    pub fn constraints(&mut self, table: &TableName) -> Result<Vec<Constraint>> {
        let mut found: BTreeMap<(usize, String, TableName), Constraint> = BTreeMap::new();
        for (index, kind) in CONSTRAINT_KINDS.iter().enumerate() {
            let requests = match kind.parent_db {
                Some(_) => vec![named(table), fields!(3 => &table.db, 4 => &table.table)],
                None if kind.db == 1 => vec![named(table)],
                None => vec![fields!(1 => CATALOG, 2 => &table.db, 3 => &table.table)],
            };
            for request in requests {
                for mut row in self.request(kind.getter, request)?.take_children(1) {
                    row.take(kind.catalog);
                    let text = |id| row.text(id).unwrap_or_default();
                    let table_at = |db| TableName::new(text(db), text(db + 1));
                    let (name, table, parent) = (
                        text(kind.name).to_owned(),
                        table_at(kind.db),
                        kind.parent_db.map(table_at),
                    );
                    let key = (index, name.clone(), table.clone());
                    let rows = &mut found
                        .entry(key)
                        .or_insert(Constraint {
                            kind: index,
                            name,
                            table,
                            parent,
                            rows: vec![],
                        })
                        .rows;
                    if !rows.contains(&row) {
                        rows.push(row);
                        rows.sort_by_cached_key(json::encode);
                    }
                }
            }
        }
        Ok(found.into_values().collect())
    }

    pub fn add_constraint(&mut self, constraint: &Constraint) -> Result<()> {
        let Some(kind) = CONSTRAINT_KINDS.get(constraint.kind) else {
            return Ok(());
        };
        let mut rows: Vec<_> = constraint
            .rows
            .iter()
            .map(|row| row.clone().with(kind.catalog, CATALOG))
            .collect();
        // The columns of a key have numbers, which come after their names.
        rows.sort_by_key(|row| row.number(kind.db + 3));
        self.request(kind.adder, fields!(1 => Value::structs(rows)))
            .map(drop)
    }

    pub fn drop_constraint(&mut self, constraint: &Constraint) -> Result<()> {
        self.request(
            "drop_constraint",
            named(&constraint.table).with(3, &constraint.name),
        )
        .map(drop)
    }
}
