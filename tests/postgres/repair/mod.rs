//! Every stop has a way out that keeps the work already done. A row that txferry has left alone
//! keeps its `xmin` on the target.

mod reconcile;
mod resume;
mod resync;
mod rows_only;
mod skip;

use txferry_test_support::{Database, Session, run};

/// A table with the column [`GATED_COLUMN`] cannot be written while its gate is [`shut`].
const GATED: &str = "
    create function gated(id int, shut_from int default 0) returns boolean
    language plpgsql immutable as $$ begin
      if id >= shut_from then
        perform pg_advisory_lock_shared(7); perform pg_advisory_unlock_shared(7);
      end if;
      return true; end $$;";
const GATED_COLUMN: &str = ", ok boolean generated always as (gated(id)) stored";
const AT_THE_GATE: &str = "select count(*) > 0 from pg_stat_activity where wait_event = 'advisory'";

const REFUSE_VIEWS: &str = "
    create schema guard;
    create function guard.refuse() returns event_trigger language plpgsql
      as 'begin raise ''no views''; end';
    create event trigger no_views on ddl_command_start when tag in ('CREATE VIEW')
      execute function guard.refuse();
    alter event trigger no_views enable always";
const ALLOW_VIEWS: &str = "drop schema guard cascade";

/// The gate opens when the session is dropped.
fn shut(target: &Database) -> Session {
    let mut gate = target.session();
    gate.sql("select pg_advisory_lock(7)");
    gate
}

fn table(name: &str, rows: u32, more_columns: &str) -> String {
    format!(
        "create table {name} (id int primary key, note text {more_columns});
         insert into {name} (id, note) select g, md5(g::text) from generate_series(1, {rows}) g;"
    )
}

/// Updates, deletes and inserts one row each.
fn churn(name: &str) -> String {
    format!(
        "update {name} set note = 'changed' where id = 1; delete from {name} where id = 2;
         insert into {name} values ((select min(id) - 2 from {name}), 'new');"
    )
}

/// A moment on the target.
struct Mark<'a>(&'a Database, String);

impl<'a> Mark<'a> {
    fn now(target: &'a Database) -> Self {
        Self(target, target.sql("select pg_current_xact_id()"))
    }

    fn rows_written_since(&self, table: &str) -> u32 {
        let Self(target, xid) = self;
        let count = format!("select count(*) from {table} where xmin::text::int8 > {xid}");
        target.sql(&count).parse().unwrap()
    }
}

fn restore_backup(source: &Database, target: &Database) {
    target.sql(
        &run(&mut source.program("pg_dump", &[]), "")
            .succeeded()
            .stdout,
    );
}
