//! `txferry skip`.

use txferry_core::{Result, Stop};

use super::confirm::confirm;
use super::job::new_job;
use super::server;
use crate::backends::{self, Engine};
use crate::cli::SkipArgs;
use crate::output::{Form, Output};

pub fn skip(args: SkipArgs, stop: &Stop) -> Result<()> {
    let from = args.from.as_deref();
    let to = &args.target.to;
    let engine = Engine::of(from, Some(to))?;
    let job = new_job(&args.identity, from.unwrap_or(to), stop)?;
    let postgres = backends::postgres(&args.mapping);
    let whole = server::open(&args.server, &job, (from, Some(to)), &postgres.options)?;
    let database = whole.map(|whole| server::one_database(&whole, &args.database));
    let database = database.transpose()?;
    if !args.yes {
        let object = &args.object;
        confirm(
            &format!("stop replicating {object}, and all that depends on it"),
            stop,
        )?;
    }
    let names = match (engine, database) {
        (_, Some(database)) => database.skip(&args.object)?,
        (Engine::Postgres, None) => postgres.skip(&job, from, to, &args.object)?,
        (Engine::Hive, None) => {
            vec![backends::hive(&args.mapping, &())?.skip(&job, from, to, &args.object)?]
        }
    };
    let mut lines = Vec::from_iter(names.iter().map(|name| format!("{name} is set aside")));
    lines.push("`txferry resync` with the same name brings it back".to_owned());
    Output::new(Form::Text).all(&lines, None)
}
