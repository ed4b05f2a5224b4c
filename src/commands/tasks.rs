//! `tasks`: one batch of HiveQL and copies, and where to go on from.

use serde::Serialize;
use txferry_core::{Error, EventId, Result, Stop};
use txferry_hive::tasks::{self, TaskQuery};

use crate::backends::Engine;
use crate::cli::TasksArgs;
use crate::output::{Form, Output};

#[derive(Serialize)]
#[serde(tag = "type", rename = "CHECKPOINT")]
struct Checkpoint {
    id: EventId,
    has_more: bool,
}

pub fn tasks(args: TasksArgs, stop: &Stop) -> Result<()> {
    if Engine::of(Some(&args.from), None)? != Engine::Hive {
        return Err(Error::usage("tasks is for Hive").with_help("give --from thrift://HOST:PORT"));
    }
    let query = TaskQuery {
        scope: args.scope.for_engine(Engine::Hive)?,
        target_db: args.target_db,
        staging: args.staging,
        target_staging: args.target_staging,
        after: EventId(args.after),
        max: args.max,
        bootstrap: args.bootstrap,
        again: args.again,
        with_external: args.with_external,
        no_nullify: args.no_nullify,
        stop: stop.clone(),
    };
    let batch = tasks::list(&args.from, &query)?;
    let mut output = Output::new(Form::from_json_flag(true));
    for task in &batch.tasks {
        output.json(task)?;
    }
    output.json(&Checkpoint {
        id: batch.checkpoint,
        has_more: batch.has_more,
    })?;
    output.finish()
}
