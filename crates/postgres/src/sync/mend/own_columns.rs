//! Columns that only the target has. A row that is replaced keeps its values in those, if it has a
//! key to be known by.

use txferry_core::Result;
use txferry_pgschema::{Generated, Table};
use txferry_pgwire::{Conn, ident};

use crate::apply::sandbox::Access;
use crate::server::columns;

/// Each list is of quoted names.
pub struct OwnColumns {
    /// The source's rows wait in this table until all deletes are done.
    pub incoming: String,
    /// The table of the deleted rows' keys and own values.
    outgoing: String,
    key: Vec<String>,
    sent: Vec<String>,
    own: Vec<String>,
}

impl OwnColumns {
    /// Makes the two tables. Returns `None` if there are no values to keep.
    pub fn prepare(
        target: &mut Conn,
        access: &Access,
        table: &Table,
        name: &str,
    ) -> Result<Option<Self>> {
        let is_sent = |name: &str| {
            let mut stored = table.stored_columns();
            stored.any(|column| column.name == name)
        };
        let on_target = columns::read(target, name)?.unwrap_or_default();
        let own = on_target
            .iter()
            .filter(|column| !column.is_generated && !is_sent(&column.name));
        let key = Vec::from_iter(
            table
                .columns
                .iter()
                .filter(|column| table.key.contains(&column.attnum)),
        );
        let mut columns = Self {
            incoming: String::new(),
            outgoing: String::new(),
            key: key.iter().map(|column| ident(&column.name)).collect(),
            sent: table
                .stored_columns()
                .map(|column| ident(&column.name))
                .collect(),
            own: own.map(|column| ident(&column.name)).collect(),
        };
        let has_key = !key.is_empty() && key.iter().all(|column| column.generated == Generated::No);
        if columns.own.is_empty() || !has_key {
            return Ok(None);
        }
        let sent = columns.sent.join(", ");
        columns.incoming = access.scratch_table(target, "txferry_incoming", &sent)?;
        columns.outgoing = access.scratch_table(target, "txferry_outgoing", &columns.kept())?;
        Ok(Some(columns))
    }

    fn kept(&self) -> String {
        [&self.key[..], &self.own].concat().join(", ")
    }

    /// A DELETE of the table's rows that remembers their own values.
    pub fn remembering(&self, delete: &str) -> String {
        let kept = self.kept();
        format!(
            "with gone as ({delete} returning {kept}) insert into {} table gone",
            self.outgoing
        )
    }

    /// Moves the source's rows into the table. One with a new key gets the defaults.
    pub fn insert_incoming(&self, target: &mut Conn, access: &Access) -> Result<()> {
        let of = |alias: &str, names: &[String]| {
            let names: Vec<String> = names.iter().map(|name| format!("{alias}.{name}")).collect();
            names.join(", ")
        };
        // As text, any key can be compared.
        let key = |alias| format!("row({})::pg_catalog.text", of(alias, &self.key));
        let (new_key, old_key) = (key("i"), key("o"));
        let (table, incoming, outgoing) = (&access.loaded, &self.incoming, &self.outgoing);
        let (sent, own) = (self.sent.join(", "), self.own.join(", "));
        let old_values = of("o", &self.own);
        // ANALYZE would call a range type's own function with the rights of txferry's role.
        if !access.is_confined() {
            target.execute(&format!("analyze {incoming}, {outgoing}"))?;
        }
        let replacing = format!(
            "insert into {table} ({sent}, {own}) overriding system value
             select i.*, {old_values} from {incoming} i
               join (select distinct on ({old_key}) * from {outgoing} o) o on {new_key} = {old_key}"
        );
        let new = format!(
            "insert into {table} ({sent}) overriding system value
             select i.* from {incoming} i
             where not exists (select from {outgoing} o where {new_key} = {old_key})"
        );
        access.write(target, &replacing)?;
        access.write(target, &new)?;
        Ok(())
    }
}
