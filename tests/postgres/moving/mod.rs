//! Moving a whole server: its roles, its databases, a pooler in front of it, and the way back.

mod hooks;
mod roles;
mod way_back;
mod whole_server;

use txferry_test_support::{Database, Ferry};

const ORDERS: &str = "
    create table orders (id serial primary key, state text);
    insert into orders (state) select 'old' from generate_series(1, 100);";
const WRITE: &str = "insert into orders (state) values ('new')";

/// The same replication's name and state folder, in the other direction.
fn backwards(ferry: &Ferry) -> Ferry {
    ferry.with(|ferry| std::mem::swap(&mut ferry.from, &mut ferry.to))
}

/// Asks in a way that changes nothing.
#[track_caller]
fn takes_writes(database: &Database) -> bool {
    let Err(error) = database.try_sql("delete from orders where false") else {
        return true;
    };
    assert!(error.contains("blocked by txferry cutover"), "{error}");
    false
}
