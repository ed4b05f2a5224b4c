//! Which back end serves a connection string or a dump.

use txferry_core::{Error, Result};
use txferry_hive::Hive;
use txferry_job::Backend;
use txferry_pgwire::ConnInfo;
use txferry_postgres::{Options, Postgres, Roles};

use crate::cli::{HiveFlags, Mapping};

const HIVE_SCHEME: &str = "thrift://";

/// The kind of database that is replicated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    Hive,
}

impl Engine {
    /// The engine for these ends. It checks the spelling of both before either is touched.
    pub fn of(from: Option<&str>, to: Option<&str>) -> Result<Engine> {
        let source = from.map(|url| Self::of_url("--from", url)).transpose()?;
        let target = to.map(|url| Self::of_url("--to", url)).transpose()?;
        match (source, target) {
            (Some(source), Some(target)) if source != target => {
                Err(Error::usage("one end is PostgreSQL and the other is Hive")
                    .with_help("txferry replicates PostgreSQL to PostgreSQL, and Hive to Hive"))
            }
            (Some(engine), _) | (_, Some(engine)) => Ok(engine),
            (None, None) => Err(Error::usage("give --from or --to")),
        }
    }

    fn of_url(flag: &str, url: &str) -> Result<Engine> {
        describe(url).map_err(|error| error.context(flag))?;
        if url.starts_with(HIVE_SCHEME) {
            Ok(Engine::Hive)
        } else {
            Ok(Engine::Postgres)
        }
    }

    /// The engine that wrote a dump.
    pub fn of_dump(place: &str) -> Result<Engine> {
        match txferry_dump::backend_of(place)?.as_str() {
            "postgres" => Ok(Engine::Postgres),
            "hive" => Ok(Engine::Hive),
            other => {
                let message = format!("the dump is of the unknown kind {other:?}");
                Err(Error::failed(message).with_help("upgrade txferry"))
            }
        }
    }

    /// Refuses a command or a flag that only PostgreSQL's engine has.
    pub fn expect_postgres(self, word: &str) -> Result<()> {
        match self {
            Engine::Postgres => Ok(()),
            Engine::Hive => Err(Error::usage(format!("{word} is for PostgreSQL"))),
        }
    }

    /// Refuses a command or a flag that only Hive's engine has.
    pub fn expect_hive(self, word: &str) -> Result<()> {
        match self {
            Engine::Hive => Ok(()),
            Engine::Postgres => Err(Error::usage(format!("{word} is for Hive"))),
        }
    }

    /// The back end, for a command that has no flags for Hive's copying.
    pub fn backend(self, mapping: &Mapping) -> Result<Box<dyn Backend + Send + Sync>> {
        self.backend_with(mapping, &())
    }

    /// The back end, set up by the flags. A flag that is only for the other engine is an error.
    pub fn backend_with(
        self,
        mapping: &Mapping,
        flags: &impl HiveFlags,
    ) -> Result<Box<dyn Backend + Send + Sync>> {
        match self {
            Engine::Postgres => {
                if mapping.target_db.is_some() {
                    return Err(Error::usage("--target-db is for Hive")
                        .with_help("name the target's database in --to"));
                }
                flags.expect_none()?;
                Ok(Box::new(postgres(mapping)))
            }
            Engine::Hive => Ok(Box::new(hive(mapping, flags)?)),
        }
    }
}

/// Hive's back end as itself.
pub fn hive(mapping: &Mapping, flags: &impl HiveFlags) -> Result<Hive> {
    if mapping.no_owner || !mapping.map_role.is_empty() {
        return Err(Error::usage("--no-owner and --map-role are for PostgreSQL"));
    }
    if mapping.rows_only {
        return Err(Error::usage("--rows-only is for PostgreSQL"));
    }
    if mapping.roles {
        return Err(Error::usage("--roles is for PostgreSQL"));
    }
    let mut hive = Hive::default();
    hive.target_db.clone_from(&mapping.target_db);
    flags.apply(&mut hive);
    Ok(hive)
}

/// PostgreSQL's back end as itself, for the commands that only it has.
pub fn postgres(mapping: &Mapping) -> Postgres {
    let roles = Roles {
        no_owner: mapping.no_owner,
        map: mapping.map_role.iter().cloned().collect(),
    };
    Postgres {
        options: Options {
            roles,
            carries_roles: mapping.roles,
            rows_only: mapping.rows_only,
            ..Options::default()
        },
    }
}

/// The server and the database, without the login.
pub fn describe(url: &str) -> Result<String> {
    if let Some(address) = url.strip_prefix(HIVE_SCHEME) {
        return describe_metastore(address);
    }
    // An unset shell variable must not pick libpq's default database.
    if url.trim().is_empty() {
        return Err(Error::usage("the connection string is empty")
            .with_help("write postgres:// to use the PG* variables alone"));
    }
    let info = ConnInfo::parse(url)?;
    let login = format!("{}@", info.user());
    Ok(info.to_string().split_off(login.len()))
}

fn describe_metastore(address: &str) -> Result<String> {
    let before_query = address.split('?').next().unwrap_or(address);
    if before_query.contains('@') {
        return Err(Error::usage(
            "a metastore's URL is thrift://HOST:PORT, with no login",
        ));
    }
    let hosts = before_query.split('/').next().unwrap_or(before_query);
    Ok(hosts.to_owned())
}

/// [`describe`], as the name of a folder. A long one keeps its end, which names the database.
pub fn folder_name(url: &str) -> Result<String> {
    const LONGEST: usize = 200;
    let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
    let name = describe(url)?.replace(|c| !is_plain(c), "_");
    let start = name.ceil_char_boundary(name.len().saturating_sub(LONGEST));
    Ok(name[start..].trim_start_matches('.').to_owned())
}
