//! Tells that the source has been kept from sending everything, even if that was undone since.
//!
//! Any change of a catalog row gives it a new `xmin`, which no vacuum alters. So the seal is the
//! versions of the event triggers' rows. While the triggers fire, they report changes of the
//! publication themselves. Where there are none, the seal is the version of the publication's row.

use txferry_core::{Error, Result};
use txferry_pgschema::install;
use txferry_pgwire::Conn;
use txferry_stream::setup::Setup;

use super::store::halt::TAMPERED;

/// The seal as it is now.
pub fn read(conn: &mut Conn, name: &str, setup: &Setup) -> Result<String> {
    let sql = "
        select concat(
          (select string_agg(concat(e.oid, ':', e.xmin), ' ' order by e.oid)
           from pg_event_trigger e join pg_proc p on p.oid = evtfoid
           where $2 and pronamespace = to_regnamespace('txferry')),
          '/',
          (select case when $2 then 'published' else concat(oid, ':', xmin) end
           from pg_publication where pubname = 'txferry_' || $1))";
    let has_triggers = setup.installed.triggers.to_string();
    let row = conn.query_one(sql, &[name, &has_triggers])?;
    Ok(row.text(0)?.to_owned())
}

/// Fails if the seal is broken. This is cheap enough for each second.
pub fn expect_unbroken(conn: &mut Conn, name: &str, setup: &Setup) -> Result<()> {
    let Some(seal) = &setup.seal else {
        return Ok(());
    };
    if read(conn, name, setup)? == *seal {
        return Ok(());
    }
    expect_installed(conn, name, setup)?;
    let what = if setup.installed.triggers {
        "txferry's event triggers have".to_owned()
    } else {
        format!("the publication txferry_{name} has")
    };
    Err(tampered(Error::failed(format!(
        "{what} been altered on the source, so changes may be missing"
    ))))
}

/// Fails if the publication or the event triggers are not as they were installed at this moment.
pub fn expect_installed(conn: &mut Conn, name: &str, setup: &Setup) -> Result<()> {
    install::check(conn, name, &setup.installed).map_err(|error| {
        // An error with a code is the server's, and says nothing of what is installed.
        if error.code().is_some() || error.kind() != txferry_core::ErrorKind::Failed {
            return error;
        }
        tampered(error)
    })
}

fn tampered(error: Error) -> Error {
    error.with_code(TAMPERED).with_help(
        "`txferry run --reconcile` installs all again, makes the target equal, and writes only \
         what differs; for a dump, run `txferry drop --yes` and start a new one",
    )
}
