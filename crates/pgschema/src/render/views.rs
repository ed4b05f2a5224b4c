//! Refreshing materialized views. No statement can write to one, so the target runs its query.
//!
//! The query can fail there, or give other rows. Either is named, and the load goes on.

use txferry_pgwire::literal;

use super::sql::{self, RAISE_IF_PASSING};
use super::{Phase, Planner};
use crate::Record;
use crate::install::digest_of;
use crate::record::{Refresh, Relation};

impl Planner<'_> {
    pub(super) fn refresh(&mut self, new: &Record, former: Option<&Relation>, relation: &Relation) {
        let refresh = self.delta.refreshed.get(&new.id);
        let was_populated = former.is_some_and(|former| former.populated);
        let empty = format!("REFRESH MATERIALIZED VIEW {} WITH NO DATA", self.name(new));
        if relation.populated {
            if refresh.is_some() || !was_populated {
                self.fill(new, refresh);
            }
        } else if was_populated {
            self.emit(Phase::Refresh, empty);
        } else if former.is_none() && !self.describing && self.feeds_populated_view(new) {
            // One that was filled from this one can only be filled again while this one is.
            self.fill(new, None);
            self.emit(Phase::Last, empty);
        }
    }

    fn feeds_populated_view(&self, view: &Record) -> bool {
        let above = |record: &Record| {
            self.after
                .referrers(record.id)
                .filter(|user| user.relation().is_some())
                .collect()
        };
        self.after
            .closure(view.id, above)
            .iter()
            .any(|user| user.relation().is_some_and(|relation| relation.populated))
    }

    fn fill(&mut self, view: &Record, refresh: Option<&Refresh>) {
        let name = self.name(view);
        let label = self.label(view);
        let statement = format!("REFRESH MATERIALIZED VIEW {name}");
        if self.describing {
            return self.emit(Phase::Refresh, statement);
        }
        // The query runs as the view's owner, who sees what the policies let through.
        let statement = sql::with_setting(
            "row_security",
            "on",
            &self.with_search_path(view, statement),
        );
        let body = match refresh {
            Some(refresh) => {
                let compare = comparison(refresh, &name, &label);
                let compare = compare.map(|block| self.evaluating(view, block));
                as_on_the_source(&statement, refresh, compare)
            }
            None => sql::execute(&statement),
        };
        let advice =
            " could not be refreshed on the target (%); refresh it there once its query works";
        let or_warn = format!(
            "{body} EXCEPTION {RAISE_IF_PASSING} WHEN OTHERS THEN {}",
            sql::warn(&label, advice, &["SQLERRM"])
        );
        if !self.is_first_copy {
            return self.emit(Phase::Refresh, sql::block(&or_warn));
        }
        self.emit(
            Phase::Refresh,
            sql::block(&format!(
                "{body} EXCEPTION {RAISE_IF_PASSING} WHEN OTHERS THEN NULL;"
            )),
        );
        let is_empty = format!(
            "SELECT NOT relispopulated FROM pg_catalog.pg_class \
             WHERE oid = {}::pg_catalog.regclass",
            literal(&name)
        );
        self.emit(
            Phase::RefreshAgain,
            sql::block(&format!(
                "IF ({is_empty}) THEN BEGIN {or_warn} END; END IF;"
            )),
        );
    }
}

/// A block that compares the view's rows with the source's digest, if there is one.
fn comparison(refresh: &Refresh, name: &str, label: &str) -> Option<String> {
    let advice = " was refreshed on the target, and holds other rows than on the source: its query \
        is volatile, or another transaction raced the refresh";
    Some(sql::block(&format!(
        "DECLARE digest pg_catalog.text; BEGIN EXECUTE {} INTO digest; \
         IF digest <> {} THEN {} END IF; END;",
        literal(&digest_of(name)),
        literal(refresh.digest.as_ref()?),
        sql::warn(label, advice, &[])
    )))
}

/// Refreshes in the time zone of the source's session, and then compares in UTC.
fn as_on_the_source(statement: &str, refresh: &Refresh, compare: Option<String>) -> String {
    let set_zone = |zone: &str| format!("PERFORM pg_catalog.set_config('TimeZone', {zone}, true);");
    let mut body = format!(
        "BEGIN {} EXCEPTION WHEN invalid_parameter_value THEN NULL; END; {}",
        set_zone(&literal(&refresh.time_zone)),
        sql::execute(statement)
    );
    if let Some(compare) = compare {
        body += &format!("{} {}", set_zone("'UTC'"), sql::execute(&compare));
    }
    format!(
        "DECLARE zone pg_catalog.text := pg_catalog.current_setting('TimeZone'); \
         BEGIN {body} {} END;",
        set_zone("zone")
    )
}
