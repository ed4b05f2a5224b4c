//! The records that txferry's event triggers would write of the simulated schema.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use txferry_core::Scope;
use txferry_pgschema::install::Installed;
use txferry_pgschema::{FORMAT, Record, Roles};
use txferry_stream::setup::Setup;

use crate::database::{BASE_TABLE, VIEW};

/// The table whose rows are control events.
pub const CONTROL_TABLE: u32 = 19_000;
/// The attnums of `id` and `rank` come before this one.
pub const FIRST_FURTHER_COLUMN: i16 = 3;
pub const SERVER_VERSION: u32 = 18;
const SCHEMA: u64 = 2615 << 32 | 2200;

pub fn setup() -> Setup {
    Setup {
        source: "simulation".to_owned(),
        source_version: SERVER_VERSION,
        installed: Installed {
            triggers: true,
            generated_columns: false,
            notes_table: Some(CONTROL_TABLE),
            warnings: Vec::new(),
        },
        scope: Scope::default(),
        search_path: "public".to_owned(),
        time_zone: "UTC".to_owned(),
        roles: Roles::default(),
        dump: None,
        ..Setup::default()
    }
}

/// What a first copy of an empty [`Database`](crate::database::Database) stores.
pub fn first_copy() -> Vec<Record> {
    let schema = json!({"format": FORMAT, "id": SCHEMA, "keyword": "SCHEMA", "name": "public"});
    let records = [schema, table(BASE_TABLE, &BTreeSet::new(), 0), view()];
    records
        .into_iter()
        .map(|record| serde_json::from_value(record).expect("it is a record"))
        .collect()
}

pub fn table_name(table: u32) -> String {
    format!("t{table}")
}

pub fn column_name(attnum: i16) -> String {
    match attnum {
        1 => "id".to_owned(),
        2 => "rank".to_owned(),
        _ => format!("c{attnum}"),
    }
}

fn column(attnum: i16) -> Value {
    json!({
        "attnum": attnum,
        "name": column_name(attnum),
        "type_name": "integer",
        "type_key": [23, -1, 0],
        "type_storage": "p",
    })
}

fn relation(id: u32, keyword: &str, def: Value) -> Value {
    json!({
        "format": FORMAT,
        "id": id,
        "keyword": keyword,
        "name": table_name(id),
        "schema": SCHEMA,
        "schema_name": "public",
        "def": def,
    })
}

/// Each further column up to `last_attnum` that is not `live` has been dropped.
pub fn table(id: u32, live: &BTreeSet<i16>, last_attnum: i16) -> Value {
    let mut columns = vec![column(1), column(2)];
    for attnum in FIRST_FURTHER_COLUMN..=last_attnum {
        columns.push(if live.contains(&attnum) {
            column(attnum)
        } else {
            json!({"attnum": attnum, "dropped": true})
        });
    }
    let def = json!({
        "kind": "relation",
        "relkind": "r",
        "columns": columns,
        "key": [1],
        "identity": "d",
    });
    relation(id, "TABLE", def)
}

fn view() -> Value {
    let def = json!({
        "kind": "relation",
        "relkind": "m",
        "columns": [column(1), column(2)],
        "identity": "d",
        "query": format!("SELECT id, rank FROM {}", table_name(BASE_TABLE)),
        "populated": true,
    });
    let mut record = relation(VIEW, "MATERIALIZED VIEW", def);
    record["needs"] = json!([BASE_TABLE]);
    record
}

pub fn refreshed_view() -> Value {
    let mut record = view();
    record["def"]["refresh"] = json!({"time_zone": "UTC"});
    record
}

pub fn put(record: Value) -> Value {
    json!({"command": [{"put": {"record": record}}]})
}

/// The command after which all the table's rows follow.
pub fn put_rewritten(record: Value) -> Value {
    json!({"command": [{"put": {"record": record, "reloaded": true}}]})
}

pub fn drop_table(table: u32) -> Value {
    let identity = format!("public.{}", table_name(table));
    json!({"command": [{"drop": {"id": table, "identity": identity}}]})
}

pub fn rows_begin(table: u32) -> Value {
    json!({"rows_begin": {"table": table}})
}

pub fn rows_end(table: u32) -> Value {
    json!({"rows_end": {"table": table}})
}
