//! Prints the work that is left of a history, a thousand events at a time.
//!
//!     cargo run --example tasks -- thrift://metastore:9083 'sales.*'

use txferry::{Query, events};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let place = arguments.next().ok_or("usage: tasks PLACE [POLICY...]")?;
    let mut query = Query::default().at_most(1000).explained();
    for policy in arguments {
        query = query.policy(&policy)?;
    }
    loop {
        let batch = events(&place, &query)?;
        let Some(last) = batch.last() else {
            return Ok(());
        };
        // The next batch starts after the last event that was read, whether or not it survived.
        query = query.after(last.id.0);
        for event in batch.iter().filter(|event| event.rule.is_none()) {
            let object = event.object.as_deref().unwrap_or_default();
            println!("{}\t{}\t{object}", event.id, event.kind);
        }
    }
}
