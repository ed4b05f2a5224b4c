//! The SQL that updates and deletes one table's rows. Values are always parameters.
//!
//! A statement takes many rows as a `VALUES` list, which suits every type and both formats, and
//! needs no temporary table, which a prepared transaction may not have. Its parameters are the
//! key's cells, then the new values.

use std::sync::Arc;

use txferry_core::{Error, Result};
use txferry_pgschema::{Column, Generated};
use txferry_pgwire::{Conn, ident, literal};
use txferry_stream::shape::Shape;

/// Each column's type, and the equality of a B-tree index that has it.
const COLUMNS: &str = "
    select a.attname, format_type(a.atttypid, -1), e.operator, e.input = 'anyenum'::regtype, e.leads,
           a.atttypid = any('{int2,int4,int8,text,varchar,uuid,date,timestamp,timestamptz,bool,numeric}'::regtype[]),
           a.atttypid
    from pg_attribute a left join lateral (
      select format('operator(%s.%s)', o.oprnamespace::regnamespace, o.oprname) as operator, c.opcintype as input,
             k.place = 1 and i.indpred is null as leads
      from pg_index i, unnest(i.indkey::int2[], i.indclass::oid[]) with ordinality as k(attnum, class, place)
      join pg_opclass c on c.oid = k.class
      join pg_amop p on p.amopfamily = c.opcfamily and p.amoplefttype = c.opcintype and p.amoprighttype = c.opcintype
      join pg_operator o on o.oid = p.amopopr
      where i.indrelid = a.attrelid and k.attnum = a.attnum and p.amopstrategy = 3
        and c.opcmethod = (select oid from pg_am where amname = 'btree')
      order by i.indisreplident desc, i.indisprimary desc, c.opcdefault desc, k.place limit 1) e on true
    where a.attrelid = to_regclass($1) and a.attnum > 0 and not a.attisdropped";

const BUILT_IN_EQUALS: &str = "operator(pg_catalog.=)";

pub struct Statements {
    /// Quoted and qualified.
    table: String,
    /// Whether `table` is the partitioned table above the source's, any of whose partitions may
    /// hold a row.
    pub is_routed: bool,
    /// Whether some column has another type than on the source, so that its values must be cast.
    pub casts: bool,
    shape: Arc<Shape>,
    columns: Vec<TargetColumn>,
    /// Whether an index helps to find a keyless row.
    pub is_indexed: bool,
}

struct TargetColumn {
    name: String,
    /// What a parameter is cast to: the column's type, after the source's if that is another.
    type_name: String,
    is_cast: bool,
    equals: Option<String>,
    /// What both sides are cast to before they are compared: a domain over an enum has no
    /// operators.
    cast: &'static str,
}

/// The cells of the new row that an update writes.
pub struct Assignment {
    pub cells: Vec<usize>,
    /// Identity columns, which no update can write. They are compared instead, and follow `cells`.
    pub compared: Vec<usize>,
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
            let row = rows
                .iter()
                .find(|row| row.opt(0) == Some(name))
                .ok_or_else(|| {
                    Error::failed(format!(
                        "the target has drifted: {table} or its column {name:?} is missing"
                    ))
                    .with_help("undo that change on the target, and run again")
                })?;
            let (type_name, type_oid): (_, u32) = (row.text(1)?, row.parse(6)?);
            let other_type = sent
                .member_type
                .as_ref()
                .filter(|(oid, _)| *oid != type_oid);
            Ok(TargetColumn {
                name: ident(name),
                type_name: other_type.map_or(type_name.to_owned(), |(_, sent)| {
                    format!("{sent}::{type_name}")
                }),
                is_cast: other_type.is_some(),
                equals: row
                    .opt(2)
                    .or(row.bool(5)?.then_some(BUILT_IN_EQUALS))
                    .map(str::to_owned),
                cast: if row.opt(3) == Some("t") {
                    "::pg_catalog.anyenum"
                } else {
                    ""
                },
            })
        };
        let columns: Vec<_> = shape.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(Self {
            is_routed: routing_root.is_some(),
            table: routing_root.unwrap_or_else(|| table.to_owned()),
            casts: columns.iter().any(|column| column.is_cast),
            is_indexed: rows.iter().any(|row| row.opt(4) == Some("t")),
            shape,
            columns,
        })
    }

    /// The table as a statement names it to find rows.
    fn scanned(&self) -> String {
        if self.is_routed {
            self.table.clone()
        } else {
            format!("only {}", self.table)
        }
    }

    /// An insert of the cells of [`Statements::content`], for values that COPY could not read.
    pub fn insert(&self, rows: usize) -> String {
        let names = list(
            self.content()
                .into_iter()
                .map(|cell| self.columns[cell].name.clone()),
        );
        format!(
            "insert into {} ({names}) overriding system value select * from {}",
            self.table,
            self.values(&self.content(), rows)
        )
    }

    /// `(values …) s(c0, c1, …)`, with a parameter for each of these cells in each row.
    fn values(&self, cells: &[usize], rows: usize) -> String {
        let row = |row| {
            let param = |(at, cell): (usize, &usize)| {
                format!(
                    "${}::{}",
                    row * cells.len() + at + 1,
                    self.columns[*cell].type_name
                )
            };
            format!("({})", list(cells.iter().enumerate().map(param)))
        };
        match cells.len() {
            0 => format!("pg_catalog.generate_series(1, {rows}) s"),
            width => {
                format!(
                    "(values {}) s({})",
                    list((0..rows).map(row)),
                    list((0..width).map(|at| format!("c{at}")))
                )
            }
        }
    }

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
    /// For many rows the search is fenced off, so that whatever the statistics say, the plan is one
    /// index probe each.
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

    /// A key that stays is not written. `identities` lets identity columns be, for
    /// [`Statements::reinsert`].
    pub fn assignment(
        &self,
        unchanged: &[usize],
        key_changed: bool,
        identities: bool,
    ) -> Assignment {
        let is_news = |cell: &usize| {
            !unchanged.contains(cell) && (key_changed || !self.shape.key.contains(cell))
        };
        let news = self.shape.writable().map(|(cell, _)| cell).filter(is_news);
        let (cells, compared) =
            news.partition(|cell| identities || !self.shape.columns[*cell].identity_always);
        Assignment { cells, compared }
    }

    pub fn update(&self, Assignment { cells, compared }: &Assignment, rows: usize) -> String {
        let (table, first) = (self.scanned(), self.shape.key.len());
        let mut found = self.by_key(&[&cells[..], compared].concat(), rows);
        found.extend(
            (first + cells.len()..)
                .zip(compared)
                .map(|(value, cell)| format!(" and {}", self.equal("t", *cell, value))),
        );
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
    pub fn reinsert(&self, Assignment { cells, .. }: &Assignment) -> String {
        let value = |(cell, _): (usize, _)| match cells.iter().position(|sent| *sent == cell) {
            Some(at) => format!("s.c{} as v{cell}", self.shape.key.len() + at),
            None => format!("t.{} as v{cell}", self.columns[cell].name),
        };
        let (table, names) = (
            &self.table,
            list(
                self.shape
                    .writable()
                    .map(|(cell, _)| self.columns[cell].name.clone()),
            ),
        );
        let (found, values) = (
            self.by_key(cells, 1),
            list(self.shape.writable().map(value)),
        );
        let scanned = self.scanned();
        format!(
            "with gone as (delete from {scanned} t using {found} returning {values})
             insert into {table} ({names}) overriding system value select * from gone"
        )
    }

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

    /// Deletes one row like the given one, leaving alone a twin that a prepared transaction has
    /// deleted.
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
        let (table, values) = (self.scanned(), self.values(&self.content(), 1));
        let (stored, wanted) = (
            self.stored_text(),
            self.text(|(value, _)| format!("s.c{value}")),
        );
        format!(
            "delete from {table} t where (t.tableoid, t.ctid) = (select x.tableoid, x.ctid from {table} x, {values}
             where {narrowed}{stored} = {wanted} limit 1 for update of x skip locked)"
        )
    }

    /// Notes keyless rows for [`Statements::delete_noted`].
    pub fn note(&self, rows: usize) -> String {
        let wanted = digest(&self.text(|(value, _)| format!("s.c{value}")));
        format!(
            "insert into txferry.target_scratch select {wanted} from {}",
            self.values(&self.content(), rows)
        )
    }

    /// Deletes as many of each kind of row as were noted, in one pass over the table.
    pub fn delete_noted(&self) -> String {
        let (table, stored) = (&self.table, digest(&self.stored_text()));
        format!(
            "with noted as (delete from txferry.target_scratch returning digest),
             wanted as (select digest, pg_catalog.count(*) as twins from noted group by digest),
             found as materialized (select x.ctid as place, {stored} as digest from only {table} x
                                    where ({stored} in (select digest from wanted)) is true for update skip locked),
             ranked as (select place, digest, pg_catalog.row_number() over (partition by digest) as rank from found)
             delete from only {table} t
             where t.ctid = any(array(select place from ranked join wanted using (digest) where rank <= twins))"
        )
    }
}

fn digest(text: &str) -> String {
    format!("pg_catalog.sha256(pg_catalog.textsend({text}))")
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

pub fn copy_in<'a>(table: &str, columns: impl Iterator<Item = &'a Column>, format: &str) -> String {
    match list(columns.map(|column| ident(&column.name))).as_str() {
        "" => format!("copy {table} from stdin (format {format})"),
        names => format!("copy {table} ({names}) from stdin (format {format})"),
    }
}
