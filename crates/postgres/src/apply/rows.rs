//! Writes one table's net changes: deletes, then updates, then inserts by COPY.

use std::collections::BTreeMap;

use txferry_core::{Error, Result};
use txferry_stream::lanes::Splitter;
use txferry_stream::model::Model;
use txferry_stream::netting::Order;
use txferry_stream::netting::rows::{NetChange, NetRows};
use txferry_stream::row::Format;
use txferry_stream::target::LoadedTable;

use super::copy;
use super::link::Link;
use super::sandbox::Door;
use super::sender::{Sender, without_key};
use super::statements::{Identities, Statements, UpdateKind};

/// The net changes that one connection writes: all, or those whose keys go to its lane.
#[derive(Clone, Copy)]
pub struct Share<'a> {
    pub rows: &'a NetRows,
    pub part: Option<(Splitter, u16)>,
}

impl<'a> Share<'a> {
    fn changes(self) -> impl Iterator<Item = NetChange<'a>> {
        let is_in_part = move |change: &NetChange| {
            self.part
                .is_none_or(|(splitter, lane)| splitter.lane_of(change) == lane)
        };
        self.rows.changes().filter(is_in_part)
    }
}

pub fn write(
    link: &mut Link,
    model: &Model,
    table: &LoadedTable,
    format: Format,
    rows: Share,
) -> Result<()> {
    if format == Format::Binary && !table.shape.is_binary() {
        let name = model.name(table.id);
        return Err(Error::failed(format!(
            "values of {name} were captured in a form that holds OIDs"
        ))
        .with_help("make the table equal again with `txferry resync`"));
    }
    let (disable, enable) = model.schema.always_triggers(table.id);
    let is_lifted = !disable.is_empty();
    link.alter(disable)?;
    let door = link.door(model, table.id, table.state)?;
    if rows.rows.existing_rows() > 0 {
        let mut sender = Sender::new(link, model, table, format, door.as_ref())?;
        if table.shape.key.is_empty() {
            sender.delete_keyless(rows.rows, is_lifted)?;
        } else {
            sender.change_keyed(rows)?;
        }
    }
    insert(link, model, table, format, door.as_ref(), rows)?;
    link.alter(enable)
}

fn insert(
    link: &mut Link,
    model: &Model,
    table: &LoadedTable,
    format: Format,
    door: Option<&Door>,
    rows: Share,
) -> Result<()> {
    // An update of a keyless row is a delete and an insert.
    let is_insert = |change: &NetChange| change.key.is_none() || table.shape.key.is_empty();
    let mut inserted = rows
        .changes()
        .filter(is_insert)
        .filter_map(|change| change.row)
        .peekable();
    if inserted.peek().is_none() {
        return Ok(());
    }
    // An extension's table may have other types on the target, which COPY would not convert to.
    let mut columns = table.shape.columns.iter();
    if door.is_some() || columns.any(|column| column.member_type.is_some()) {
        let mut sender = Sender::new(link, model, table, format, door)?;
        if door.is_some() || sender.statements.casts {
            let mut changes: Vec<_> = inserted.map(without_key).collect();
            let content = sender.statements.content();
            return sender.send(&mut changes, &content, Statements::insert);
        }
    }
    let into = model.schema.load_name(table.id);
    copy::insert(
        link,
        table,
        into.as_ref().unwrap_or(&table.sql_name),
        format,
        inserted,
    )
}

impl Sender<'_> {
    fn change_keyed(&mut self, rows: Share) -> Result<()> {
        let mut deletes = Vec::new();
        let mut updates: BTreeMap<UpdateKind, Vec<NetChange>> = BTreeMap::new();
        for change in rows.changes().filter(|change| change.key.is_some()) {
            let Some(row) = change.row else {
                deletes.push(change);
                continue;
            };
            let unchanged = row
                .cells()
                .enumerate()
                .filter(|(_, cell)| cell.is_unchanged());
            let kind = UpdateKind {
                key_changed: change.key_changed,
                unchanged: unchanged.map(|(index, _)| index).collect(),
            };
            updates.entry(kind).or_default().push(change);
        }
        self.send(&mut deletes, &[], Statements::delete)?;

        // An update that changes an identity column finds no row, and comes here again in the
        // source's order.
        let has_identity = self
            .table
            .shape
            .columns
            .iter()
            .any(|column| column.identity_always);
        let identities = if has_identity && self.table.order == Order::Source {
            Identities::Written
        } else {
            Identities::Compared
        };
        for (kind, mut changes) in updates {
            let set = self.statements.set_list(&kind, identities);
            let cells = [&set.cells[..], &set.compared].concat();
            self.send(&mut changes, &cells, |statements, rows| match identities {
                Identities::Written => statements.reinsert(&set),
                Identities::Compared => statements.update(&set, rows),
            })?;
        }
        Ok(())
    }
}
