//! `txferry events`: lists a dump's events by name, and says which of them a batch would remove.

mod explain;
mod names;

use txferry_core::{EventId, Result, Scope};
use txferry_dump::Dump;
use txferry_job::{EventQuery, ListedEvent};
use txferry_pgschema::{Schema, Settings};

use self::explain::Explainer;
use self::names::Names;
use crate::commands::dump;

/// A longer listing is nullified as several batches of this many events.
const MAX_BATCH_EVENTS: usize = 500_000;

type TakeEvent<'a> = &'a mut dyn FnMut(ListedEvent) -> Result<()>;

pub fn list(place: &str, query: &EventQuery, each: TakeEvent) -> Result<()> {
    let dump = Dump::open_existing(place)?;
    let (first, copy) = dump::first_copy(&dump)?;
    let records = dump::records(&dump, first)?;
    let settings = copy.setup.settings(copy.setup.source_version);
    let mut explainer = None;
    if query.nullify {
        let schema = Schema::new(records.clone(), settings.clone());
        explainer = Some(Explainer::new(schema, copy.setup)?);
    }
    let everything = Settings {
        scope: Scope::default(),
        ..settings
    };
    let mut names = Names::new(Schema::new(records, everything));

    let mut left = query.max.unwrap_or(u64::MAX);
    // Names and definitions build on those before, so the dump is always read from its start.
    'frames: for frame in dump.frames(EventId(0)) {
        query.stop.check()?;
        let frame = frame?;
        if let Some(explainer) = &explainer {
            explainer.keep(&frame)?;
        }
        for event in frame.events() {
            let (id, event) = event?;
            if left == 0 {
                break 'frames;
            }
            let listed = names.list(id, &event, query)?.filter(|_| id > query.after);
            if listed.is_some() {
                left -= 1;
            }
            if let Some(explainer) = &mut explainer {
                explainer.accept(&event, listed)?;
                if id == query.after || explainer.len() >= MAX_BATCH_EVENTS {
                    end_batch(explainer, each)?;
                }
            } else if let Some(listed) = listed {
                each(listed)?;
            }
        }
    }
    if let Some(explainer) = &mut explainer {
        end_batch(explainer, each)?;
    }
    Ok(())
}

fn end_batch(explainer: &mut Explainer, each: TakeEvent) -> Result<()> {
    for event in explainer.end_batch()? {
        each(event)?;
    }
    Ok(())
}
