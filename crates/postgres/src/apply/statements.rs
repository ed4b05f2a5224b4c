//! The SQL that updates and deletes one table's rows. Values are always parameters.
//!
//! A statement takes many rows as a `VALUES` list, which suits every type and both formats, and
//! needs no temporary table, which a prepared transaction may not have. Its parameters are the
//! key's cells, then the new values.

use std::sync::Arc;

use txferry_core::{Error, ObjectId, Result};
use txferry_pgschema::{Column, Generated, Schema};
use txferry_pgwire::sqlstate::UNDEFINED_COLUMN;
use txferry_pgwire::{Conn, Row, ident, literal};
use txferry_stream::payload::SequenceValue;
use txferry_stream::shape::Shape;

use super::sandbox::{Door, Stage};
use crate::state::store::Write;

/// For each column of a table: its type, and the equality of a B-tree index that has it.
const COLUMNS: &str = include_str!("columns.sql");

const BUILT_IN_EQUALS: &str = "operator(pg_catalog.=)";

/// What is known of one table on the target.
#[derive(Clone)]
pub struct Statements {
    /// Quoted and qualified.
    table: String,
    /// The name and the OID of the table whose columns were read, which may be a partition.
    described: String,
    oid: u32,
    /// A query for the values, where they wait in a stage and are no parameters.
    staged: Option<String>,
    /// Whether each column's values are one array, and no parameter each.
    takes_arrays: bool,
    /// Whether `table` is the partitioned table above the source's, any of whose partitions may
    /// hold a row.
    pub is_routed: bool,
    /// Whether some column has another type than on the source, so that its values must be cast.
    pub casts: bool,
    shape: Arc<Shape>,
    columns: Vec<TargetColumn>,
    /// Whether an index helps to find a keyless row.
    pub is_indexed: bool,
    /// Whether an index could refuse a new row while the one that it replaces is still there.
    pub refuses_twins: bool,
}

#[derive(Clone)]
struct TargetColumn {
    name: String,
    /// What a parameter is cast to: the column's type, after the source's if that is another.
    type_name: String,
    /// The column's type with its modifier, which can round or pad a value.
    stored_type: String,
    is_cast: bool,
    /// The OID of the type that the source's values have.
    sent_type: u32,
    /// The type of an array of its values, if `unnest` gives those back one by one.
    array_type: Option<String>,
    /// Whether an index on it alone is unique, and holds every row.
    is_unique: bool,
    /// Whether an index other than the key's could refuse a row because of its value and another row.
    is_guarded: bool,
    equals: Option<String>,
    /// What both sides are cast to before they are compared.
    cast: String,
}

/// Updates of one kind can share a statement.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct UpdateKind {
    pub key_changed: bool,
    /// The cells that the source did not send.
    pub unchanged: Vec<usize>,
}

/// What an update does with columns that are GENERATED ALWAYS AS IDENTITY.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identities {
    /// No UPDATE can write them, so it finds the row only if they have stayed the same.
    Compared,
    /// They get their new values, through [`Statements::reinsert`].
    Written,
}

/// The cells of the new row that an update writes.
pub struct SetList {
    pub cells: Vec<usize>,
    /// Identity columns, which no update can write. They are compared instead, and follow `cells`.
    pub compared: Vec<usize>,
}

impl TargetColumn {
    /// `row` is the column's in the answer to [`COLUMNS`].
    fn new(sent: &Column, row: &Row) -> Result<Self> {
        let type_name = row.text(1)?;
        let type_oid: u32 = row.parse(6)?;
        let other_type = sent
            .member_type
            .as_ref()
            .filter(|(oid, _)| *oid != type_oid);
        let built_in_equals = row.bool(5)?.then_some(BUILT_IN_EQUALS);
        Ok(Self {
            name: ident(&sent.name),
            type_name: match other_type {
                Some((_, sent_type)) => format!("{sent_type}::{type_name}"),
                None => type_name.to_owned(),
            },
            stored_type: row.text(7)?.to_owned(),
            is_cast: other_type.is_some(),
            sent_type: other_type.map_or(type_oid, |(oid, _)| *oid),
            array_type: row
                .opt(10)
                .filter(|_| other_type.is_none())
                .map(str::to_owned),
            is_unique: row.opt(11) == Some("t"),
            is_guarded: row.bool(12)?,
            equals: row.opt(2).or(built_in_equals).map(str::to_owned),
            cast: row.opt(3).map(|to| format!("::{to}")).unwrap_or_default(),
        })
    }
}

impl Statements {
    /// Needs a `search_path` of `pg_catalog` alone.
    pub fn read(
        conn: &mut Conn,
        table: &str,
        routing_root: Option<String>,
        shape: Arc<Shape>,
    ) -> Result<Self> {
        let rows = conn.query(COLUMNS, &[table])?;
        let column = |sent: &Column| {
            let name = sent.name.as_str();
            let Some(row) = rows.iter().find(|row| row.opt(0) == Some(name)) else {
                let message = format!("the target lacks {table} or its column {name:?}");
                return Err(Error::failed(message).with_code(UNDEFINED_COLUMN));
            };
            TargetColumn::new(sent, row)
        };
        let columns: Vec<_> = shape.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(Self {
            is_routed: routing_root.is_some(),
            table: routing_root.unwrap_or_else(|| table.to_owned()),
            oid: rows.first().map_or(Ok(0), |row| row.parse(8))?,
            described: table.to_owned(),
            staged: None,
            takes_arrays: false,
            refuses_twins: rows.iter().any(|row| row.opt(9) == Some("t")),
            casts: columns.iter().any(|column| column.is_cast),
            is_indexed: rows.iter().any(|row| row.opt(4) == Some("t")),
            shape,
            columns,
        })
    }

    /// The OID of the table that was described.
    pub fn oid(&self) -> u32 {
        self.oid
    }

    /// The OIDs of the types that these cells arrive in.
    pub fn types(&self, cells: &[usize]) -> Vec<u32> {
        let types = cells.iter().map(|cell| self.columns[*cell].sent_type);
        types.collect()
    }

    /// The cells by which one row can be in another's way, although their keys differ.
    pub fn guarded_cells(&self) -> Vec<usize> {
        Vec::from_iter((0..self.columns.len()).filter(|cell| self.columns[*cell].is_guarded))
    }

    /// The same statements for the sandbox, where they take all rows of the stage.
    pub fn confined(&self, door: &Door, stage: &Stage) -> Self {
        Self {
            table: door.view.clone(),
            staged: Some(stage.query.clone()),
            ..self.clone()
        }
    }

    /// The same statements as set operations on arrays, if the key and these cells allow that.
    pub fn on_arrays(&self, cells: &[usize]) -> Option<Self> {
        let [key] = self.shape.key[..] else {
            return None;
        };
        let has_array = |cell: &usize| self.columns[*cell].array_type.is_some();
        let is_fit = !self.is_routed
            && self.columns[key].is_unique
            && self.columns[key].cast.is_empty()
            && has_array(&key)
            && cells.iter().all(has_array);
        is_fit.then(|| Self {
            takes_arrays: true,
            ..self.clone()
        })
    }

    /// The parameter with this number, as an array of a cell's values.
    fn array(&self, number: usize, cell: usize) -> String {
        let array_type = self.columns[cell].array_type.as_deref();
        format!("${number}::{}", array_type.unwrap_or_default())
    }

    /// The table as a statement names it to find rows.
    fn scanned(&self) -> String {
        if self.is_routed {
            self.table.clone()
        } else {
            format!("only {}", self.table)
        }
    }

    /// An insert of the cells of [`Statements::content`], where COPY cannot be used.
    pub fn insert(&self, rows: usize) -> String {
        let content = self.content();
        let names = content.iter().map(|cell| self.columns[*cell].name.clone());
        let values = format!("select * from {}", self.values(&content, rows));
        insert_from(&self.table, names, &values)
    }

    /// `(values …) s(c0, c1, …)`, with a parameter for each of these cells in each row.
    fn values(&self, cells: &[usize], rows: usize) -> String {
        if let Some(staged) = &self.staged {
            let value = |(index, cell): (usize, &usize)| match &self.columns[*cell] {
                column if column.is_cast => format!("c{index}::{} as c{index}", column.type_name),
                _ => format!("c{index}"),
            };
            // The offset keeps a domain's checks from running for each row that is compared.
            let values = list(cells.iter().enumerate().map(value));
            return format!("(select {values} from ({staged}) s offset 0) s");
        }
        if self.takes_arrays {
            // In a select list the arrays are read side by side, and not stored first.
            let value = |(index, cell): (usize, &usize)| {
                format!(
                    "pg_catalog.unnest({}) as c{index}",
                    self.array(index + 1, *cell)
                )
            };
            return format!("(select {}) s", list(cells.iter().enumerate().map(value)));
        }
        if cells.is_empty() {
            return format!("pg_catalog.generate_series(1, {rows}) s");
        }
        let row = |row: usize| {
            let numbered = (row * cells.len() + 1..).zip(cells);
            let param = |(number, cell): (usize, &usize)| {
                format!("${number}::{}", self.columns[*cell].type_name)
            };
            format!("({})", list(numbered.map(param)))
        };
        let rows = list((0..rows).map(row));
        let names = list((0..cells.len()).map(|index| format!("c{index}")));
        format!("(values {rows}) s({names})")
    }

    /// The condition that a column of `alias` equals the column `value` of the `VALUES` list.
    fn equal(&self, alias: &str, cell: usize, value: usize) -> String {
        let TargetColumn {
            name, equals, cast, ..
        } = &self.columns[cell];
        format!(
            "{alias}.{name}{cast} {} s.c{value}{cast}",
            equals.as_deref().unwrap_or(BUILT_IN_EQUALS)
        )
    }

    /// The relations to join with `t`, and the condition that finds each key's row.
    ///
    /// For many rows the search is a subquery with `offset 0`, which the planner cannot merge. So
    /// whatever the statistics say, the plan is one index probe each. With arrays, one scan of the
    /// index finds all the rows, and a join gives each its values.
    fn by_key(&self, more_cells: &[usize], rows: usize) -> String {
        let values = self.values(&[&self.shape.key, more_cells].concat(), rows);
        let matches = |alias| {
            let each = self
                .shape
                .key
                .iter()
                .enumerate()
                .map(|(value, cell)| self.equal(alias, *cell, value));
            each.collect::<Vec<_>>().join(" and ")
        };
        if let (true, [key]) = (self.takes_arrays, &self.shape.key[..]) {
            let TargetColumn { name, equals, .. } = &self.columns[*key];
            let equals = equals.as_deref().unwrap_or(BUILT_IN_EQUALS);
            let keys = self.array(1, *key);
            return format!(
                "{values} where t.{name} {equals} any ({keys}) and {}",
                matches("t")
            );
        }
        if rows == 1 || self.is_routed {
            return format!("{values} where {}", matches("t"));
        }
        let search = format!(
            "select x.ctid as place from only {} x where {} offset 0",
            self.table,
            matches("x")
        );
        format!("{values}, lateral ({search}) found where t.ctid = found.place")
    }

    pub fn delete(&self, rows: usize) -> String {
        format!(
            "delete from {} t using {}",
            self.scanned(),
            self.by_key(&[], rows)
        )
    }

    /// A key that stays is not written.
    pub fn set_list(&self, kind: &UpdateKind, identities: Identities) -> SetList {
        let mut set = SetList {
            cells: Vec::new(),
            compared: Vec::new(),
        };
        for (cell, column) in self.shape.writable() {
            if kind.unchanged.contains(&cell)
                || (!kind.key_changed && self.shape.key.contains(&cell))
            {
                continue;
            }
            if column.identity_always && identities == Identities::Compared {
                set.compared.push(cell);
            } else {
                set.cells.push(cell);
            }
        }
        set
    }

    pub fn update(&self, SetList { cells, compared }: &SetList, rows: usize) -> String {
        let table = self.scanned();
        let first = self.shape.key.len();
        let mut found = self.by_key(&[&cells[..], compared].concat(), rows);
        for (value, cell) in (first + cells.len()..).zip(compared) {
            found += &format!(" and {}", self.equal("t", *cell, value));
        }
        // With nothing to write, it still has to find the row.
        if cells.is_empty() {
            return format!("select from {table} t, {found}");
        }
        let set = (first..)
            .zip(cells)
            .map(|(value, cell)| format!("{} = s.c{value}", self.columns[*cell].name));
        format!("update {table} t set {} from {found}", list(set))
    }

    /// An update of one row as a delete and an insert, which can give an identity column a new
    /// value.
    pub fn reinsert(&self, SetList { cells, .. }: &SetList) -> String {
        let value = |(cell, _): (usize, _)| match cells.iter().position(|sent| *sent == cell) {
            Some(index) => format!("s.c{} as v{cell}", self.shape.key.len() + index),
            None => format!("t.{} as v{cell}", self.columns[cell].name),
        };
        let table = &self.table;
        let scanned = self.scanned();
        let found = self.by_key(cells, 1);
        let values = list(self.shape.writable().map(value));
        let names = list(
            self.shape
                .writable()
                .map(|(cell, _)| self.columns[cell].name.clone()),
        );
        format!(
            "with gone as (delete from {scanned} t using {found} returning {values})
             insert into {table} ({names}) overriding system value select * from gone"
        )
    }

    /// A query that prints a key for an error message.
    pub fn print_key(&self) -> String {
        let names = list(
            self.shape
                .key
                .iter()
                .map(|cell| self.shape.columns[*cell].name.clone()),
        );
        let values = list((0..self.shape.key.len()).map(|at| format!("s.c{at}")));
        let label = literal(&format!("the key ({names}) = "));
        format!(
            "select pg_catalog.concat({label}, row({values})) from {}",
            self.values(&self.shape.key, 1)
        )
    }

    /// The cells by which a keyless row is known.
    pub fn content(&self) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|cell| self.shape.columns[*cell].generated == Generated::No)
            .collect()
    }

    /// A row as text, which tells apart all values, also of types whose `=` is missing or loose.
    fn text(&self, cell: impl Fn((usize, usize)) -> String) -> String {
        format!(
            "row({})::pg_catalog.text",
            list(self.content().into_iter().enumerate().map(cell))
        )
    }

    fn stored_text(&self) -> String {
        self.text(|(_, cell)| format!("x.{}", self.columns[cell].name))
    }

    /// The row of the `VALUES` list, as the table would store it.
    fn given_text(&self) -> String {
        self.text(|(value, cell)| format!("s.c{value}::{}", self.columns[cell].stored_type))
    }

    /// Deletes one row like the given one. It prefers a twin that nobody has locked, since an open
    /// or prepared transaction of txferry's may have deleted the other. If there is none, it waits.
    pub fn delete_like(&self, is_null: impl Fn(usize) -> bool) -> String {
        let narrow = |(value, cell): (usize, usize)| match &self.columns[cell] {
            TargetColumn { equals: None, .. } => None,
            TargetColumn { name, .. } if is_null(value) => Some(format!("x.{name} is null and ")),
            _ => Some(format!("{} and ", self.equal("x", cell, value))),
        };
        let narrowed: String = self
            .content()
            .into_iter()
            .enumerate()
            .filter_map(narrow)
            .collect();
        let table = self.scanned();
        let values = self.values(&self.content(), 1);
        let stored = self.stored_text();
        let wanted = self.given_text();
        let twin = format!(
            "select x.tableoid, x.ctid from {table} x, {values}
             where {narrowed}{stored} = {wanted} limit 1"
        );
        format!(
            "delete from {table} t where (t.tableoid, t.ctid) = (
               select * from ({twin} for update of x skip locked) as free
               union all ({twin}) limit 1)"
        )
    }

    /// What the digests of this table's rows begin with, where they wait among other tables'.
    fn digest_prefix(&self) -> String {
        format!("'\\x{:08x}'::pg_catalog.bytea", self.oid)
    }

    /// Lists the digests of keyless rows, for [`Statements::delete_listed`].
    pub fn list_digests(&self, rows: usize) -> String {
        format!(
            "insert into txferry.target_scratch select {} || {} from {}",
            self.digest_prefix(),
            digest(&self.given_text()),
            self.values(&self.content(), rows)
        )
    }

    /// Deletes as many of each kind of row as were listed. It deletes none if the table's name has
    /// become another's since.
    pub fn delete_listed(&self) -> String {
        let name = literal(&self.described);
        let is_same_table = format!(
            "{name}::pg_catalog.regclass::pg_catalog.oid = '{}'",
            self.oid
        );
        self.delete_digests(&format!(
            "delete from txferry.target_scratch
             where pg_catalog.substr(digest, 1, 4) = {} and {is_same_table}
             returning pg_catalog.substr(digest, 5) as digest",
            self.digest_prefix()
        ))
    }

    /// Deletes one row like each of the given ones.
    pub fn delete_given(&self, rows: usize) -> String {
        self.delete_digests(&format!(
            "select {} as digest from {}",
            digest(&self.given_text()),
            self.values(&self.content(), rows)
        ))
    }

    /// Takes one pass over the table, and locks no row but those that it deletes. Of equal rows it
    /// prefers those that nobody has locked or deleted.
    fn delete_digests(&self, listed: &str) -> String {
        let table = self.scanned();
        let stored = digest(&self.stored_text());
        let in_partition = if self.is_routed {
            "and (t.tableoid, t.ctid) in (select rel, place from chosen)"
        } else {
            ""
        };
        format!(
            "with listed as ({listed}),
             wanted as (select digest, pg_catalog.count(*) as twins from listed group by digest),
             found as (
               select x.tableoid as rel, x.ctid as place, x.xmax = '0' as is_free,
                      {stored} as digest
               from {table} x offset 0),
             ranked as (
               select rel, place, twins,
                      pg_catalog.row_number() over (partition by digest order by is_free desc) as rank
               from found join wanted using (digest)),
             chosen as (select rel, place from ranked where rank <= twins)
             delete from {table} t
             where t.ctid = any(array(select place from chosen)) {in_partition}"
        )
    }
}

/// The statement, made to fail unless it finds so many rows. `None` if it has a WITH of its own.
///
/// The text of the failed cast is what the target's log will show.
pub fn failing_unless(sql: &str, rows: u64) -> Option<String> {
    let returning = match sql.split_whitespace().next()? {
        "insert" | "update" | "delete" => "returning 1",
        "select" => "",
        _ => return None,
    };
    Some(format!(
        "with found as ({sql} {returning})
         select pg_catalog.concat('txferry needs {rows} rows, and finds ', pg_catalog.count(*))::pg_catalog.int4
         from found having pg_catalog.int8ne(pg_catalog.count(*), {rows})"
    ))
}

fn digest(text: &str) -> String {
    format!("pg_catalog.sha256(pg_catalog.textsend({text}))")
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// The statement that inserts a query's rows into the columns with these quoted names.
pub fn insert_from(table: &str, names: impl Iterator<Item = String>, query: &str) -> String {
    match list(names).as_str() {
        "" => format!("insert into {table} {query}"),
        names => format!("insert into {table} ({names}) overriding system value {query}"),
    }
}

/// The statement that copies these columns into a table.
pub fn copy_in<'a>(table: &str, columns: impl Iterator<Item = &'a Column>, format: &str) -> String {
    match list(columns.map(|column| ident(&column.name))).as_str() {
        "" => format!("copy {table} from stdin (format {format})"),
        names => format!("copy {table} ({names}) from stdin (format {format})"),
    }
}

/// A value that was read just before its sequence was given new bounds is left for the next reading
/// to replace. A target with its own schema need not have the sequence.
pub fn set_sequence(schema: &Schema, id: ObjectId, value: SequenceValue) -> Write {
    let sql = "
        select pg_catalog.setval(seqrelid::pg_catalog.regclass, $2, $3)
        from pg_catalog.pg_sequence
        where seqrelid = case when $4 then pg_catalog.to_regclass($1)
                              else $1::pg_catalog.regclass end::pg_catalog.oid
          and $2::pg_catalog.int8 between seqmin and seqmax";
    let params = vec![
        schema.sql_name(id).unwrap_or_default(),
        value.last_value.to_string(),
        value.is_called.to_string(),
        schema.settings().rows_only.to_string(),
    ];
    Write { sql, params }
}
