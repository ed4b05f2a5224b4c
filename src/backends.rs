//! Which back end serves a connection string or a dump.

use txferry_core::{Error, Result};
use txferry_job::Backend;
use txferry_pgwire::ConnInfo;
use txferry_postgres::{Postgres, Roles};

use crate::cli::{HiveFlags, Mapping};

const HIVE_SCHEME: &str = "thrift://";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    Hive,
}

impl Kind {
    /// Checks the spelling of both ends before either is touched.
    pub fn of(from: Option<&str>, to: Option<&str>) -> Result<Kind> {
        let kind = |flag, url: Option<&str>| {
            let checked = url
                .map(describe)
                .transpose()
                .map_err(|error| error.context(flag));
            checked.map(|_| {
                url.map(|url| {
                    if url.starts_with(HIVE_SCHEME) {
                        Kind::Hive
                    } else {
                        Kind::Postgres
                    }
                })
            })
        };
        match (kind("--from", from)?, kind("--to", to)?) {
            (Some(source), Some(target)) if source != target => {
                Err(Error::usage("one end is PostgreSQL and the other is Hive")
                    .with_help("txferry replicates PostgreSQL to PostgreSQL, and Hive to Hive"))
            }
            (source, target) => source
                .or(target)
                .ok_or_else(|| Error::usage("give --from or --to")),
        }
    }

    pub fn of_dump(place: &str) -> Result<Kind> {
        match txferry_dump::backend_of(place)?.as_str() {
            "postgres" => Ok(Kind::Postgres),
            "hive" => Ok(Kind::Hive),
            other => Err(
                Error::failed(format!("the dump is of the unknown kind {other:?}"))
                    .with_help("upgrade txferry"),
            ),
        }
    }

    pub fn backend(self, mapping: &Mapping) -> Result<Box<dyn Backend + Send + Sync>> {
        self.backend_with(mapping, &())
    }

    pub fn backend_with(
        self,
        mapping: &Mapping,
        flags: &impl HiveFlags,
    ) -> Result<Box<dyn Backend + Send + Sync>> {
        match self {
            Kind::Postgres if mapping.target_db.is_some() => {
                Err(Error::usage("--target-db is for Hive")
                    .with_help("name the target's database in --to"))
            }
            Kind::Hive if mapping.no_owner || !mapping.map_role.is_empty() => {
                Err(Error::usage("--no-owner and --map-role are for PostgreSQL"))
            }
            Kind::Postgres => flags
                .expect_none()
                .map(|()| Box::new(postgres(mapping)) as _),
            Kind::Hive => {
                let mut hive = txferry_hive::Hive::default();
                hive.target_db.clone_from(&mapping.target_db);
                flags.apply(&mut hive);
                Ok(Box::new(hive))
            }
        }
    }
}

pub fn postgres(mapping: &Mapping) -> Postgres {
    Postgres {
        roles: Roles {
            no_owner: mapping.no_owner,
            map: mapping.map_role.iter().cloned().collect(),
        },
    }
}

/// The server and the database, without the login.
pub fn describe(url: &str) -> Result<String> {
    match url.strip_prefix(HIVE_SCHEME) {
        Some(address)
            if address
                .split('?')
                .next()
                .is_some_and(|hosts| hosts.contains('@')) =>
        {
            Err(Error::usage(
                "a metastore's URL is thrift://HOST:PORT, with no login",
            ))
        }
        Some(address) => Ok(address
            .split(['/', '?'])
            .next()
            .unwrap_or(address)
            .to_owned()),
        // An unset shell variable must not pick libpq's default database.
        None if url.trim().is_empty() => Err(Error::usage("the connection string is empty")
            .with_help("write postgres:// to use the PG* variables alone")),
        None => {
            let info = ConnInfo::parse(url)?;
            Ok(info.to_string().split_off(info.user().len() + 1))
        }
    }
}

/// [`describe`], as the name of a folder.
pub fn folder_name(url: &str) -> Result<String> {
    const LONGEST: usize = 200;
    let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
    let name = describe(url)?.replace(|c| !is_plain(c), "_");
    Ok(
        name[name.ceil_char_boundary(name.len().saturating_sub(LONGEST))..]
            .trim_start_matches('.')
            .to_owned(),
    )
}
