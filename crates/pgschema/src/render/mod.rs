//! The one renderer: from the records that the target holds, and those that it should hold, to DDL.
//!
//! Each record is rendered once, after those that it needs, into actions that carry a [`Phase`]. A
//! stable sort by phase gives the order in which they run. A first copy is the change from nothing
//! to everything, cut in three.
//!
//! Nothing is dropped with CASCADE while following, so an object of the target's own stops the load
//! rather than vanish.

mod access;
mod broken_indexes;
mod columns;
mod confine;
mod event_triggers;
mod extensions;
mod first_copy;
mod misfits;
mod objects;
mod order;
mod parts;
mod relations;
mod search_path;
mod sql;
mod teardown;
mod users_code;
mod validity;
mod views;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use txferry_core::ObjectId;

pub(crate) use access::roles_named;
pub(crate) use confine::with_users_path;
pub(crate) use event_triggers::without_event_triggers;
pub(crate) use first_copy::{first_copy, without_rows};
pub(crate) use parts::{lift_domain_checks, silence};
pub(crate) use teardown::undo;
pub(crate) use validity::lift_checks;

use crate::advance::Delta;
use crate::record::Def;
use crate::{Ddl, Record, Schema, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// An extension is updated, on the objects as they were on the source when its script began.
    Script,
    /// Defaults, identities and links to parents go. This and the next two phases use the old
    /// names.
    Loosen,
    Teardown,
    /// Tables that will arrive whole are emptied.
    Empty,
    Schemas,
    Rename,
    Shells,
    Define,
    Defaults,
    /// Tables join parents that already have constraints and indexes.
    Link,
    /// From here on, a first copy has its rows.
    Attach,
    Finish,
    Grants,
    Refresh,
    /// A first copy tries again the refreshes that failed, since one view may read another through
    /// a function.
    RefreshAgain,
    /// What would affect the statements before it.
    Last,
}

struct Action {
    phase: Phase,
    object: ObjectId,
    sql: String,
    /// A first copy runs it after the rows and the indexes, whatever its phase.
    after_rows: bool,
}

struct Planner<'a> {
    before: &'a Schema,
    after: &'a Schema,
    delta: &'a Delta,
    settings: &'a Settings,
    dropped: BTreeSet<ObjectId>,
    /// The record being rendered.
    subject: Option<&'a Record>,
    /// The SQL is only to be compared, so it leaves out what may differ between equal databases.
    describing: bool,
    is_first_copy: bool,
    /// The tables whose rows are about to be compared with the source's, and so may be deleted.
    disposable: Option<&'a BTreeSet<ObjectId>>,
    /// For each table or domain that has been asked about, whether altering it may run users' code.
    reaching_code: RefCell<BTreeMap<ObjectId, bool>>,
    actions: Vec<Action>,
}

/// What a target lacks of a schema, where it has followed no commands.
pub(crate) struct Gap {
    pub before: Schema,
    pub after: Schema,
    pub delta: Delta,
    /// See [`Planner::disposable`]. `None` for an empty target.
    pub disposable: Option<BTreeSet<ObjectId>>,
}

impl Gap {
    /// That of an empty target.
    pub fn whole(schema: &Schema) -> Self {
        Self {
            before: Schema::empty(schema.settings.clone()),
            after: schema.clone(),
            delta: Delta {
                touched: schema.records().map(Record::id).collect(),
                ..Delta::default()
            },
            disposable: None,
        }
    }

    fn planner(&self) -> Planner<'_> {
        Planner {
            disposable: self.disposable.as_ref(),
            ..Planner::new(&self.before, &self.after, &self.delta)
        }
    }

    /// The statements that close the gap in one transaction.
    pub fn at_once(&self) -> Vec<Ddl> {
        self.planner().into_ddl()
    }

    /// The objects that closing the gap takes any statement for.
    pub fn changed_objects(&self) -> BTreeSet<ObjectId> {
        let actions = self.actions(false).into_iter();
        actions.map(|action| action.object).collect()
    }

    /// The actions that close the gap around the rows of a first copy.
    fn actions(&self, describing: bool) -> Vec<Action> {
        let mut planner = Planner {
            describing,
            is_first_copy: true,
            ..self.planner()
        };
        planner.plan();
        planner.finish()
    }
}

pub(crate) fn ddl(before: &Schema, after: &Schema, delta: &Delta) -> Vec<Ddl> {
    Planner::new(before, after, delta).into_ddl()
}

pub(crate) fn statements(before: &Schema, after: &Schema, delta: &Delta) -> Vec<String> {
    let statements = ddl(before, after, delta).into_iter();
    statements.map(|ddl| ddl.sql).collect()
}

/// The statements that make each object.
pub(crate) fn describe(schema: &Schema) -> BTreeMap<ObjectId, Vec<String>> {
    let mut objects: BTreeMap<ObjectId, Vec<String>> = schema
        .records()
        .map(|record| (record.id, Vec::new()))
        .collect();
    for action in Gap::whole(schema).actions(true) {
        objects.entry(action.object).or_default().push(action.sql);
    }
    objects
}

/// What an object is called in DDL, which is the same in an equal database.
pub(crate) fn full_name(schema: &Schema, record: &Record) -> String {
    let kind = if let Def::DefaultPrivileges { on } = &record.def {
        on
    } else {
        ""
    };
    format!("{} {kind}", sql::reference(schema, record))
}

impl<'a> Planner<'a> {
    fn new(before: &'a Schema, after: &'a Schema, delta: &'a Delta) -> Self {
        let kept: BTreeSet<ObjectId> = delta
            .touched
            .iter()
            .filter(|id| after.present(**id).is_some())
            .map(|id| delta.former(*id))
            .collect();
        let dropped = delta
            .touched
            .iter()
            .filter(|id| before.present(**id).is_some() && !kept.contains(id));
        let dropped = dropped.copied().collect();
        Planner {
            before,
            after,
            delta,
            settings: &after.settings,
            dropped,
            subject: None,
            describing: false,
            is_first_copy: false,
            disposable: None,
            reaching_code: RefCell::default(),
            actions: Vec::new(),
        }
    }

    fn into_ddl(mut self) -> Vec<Ddl> {
        self.plan();
        self.silence_event_triggers();
        let (before, after) = (self.before, self.after);
        let named = |action: Action| {
            let path = after.path(action.object);
            let path = path.or_else(|| before.path(action.object));
            Ddl {
                sql: action.sql,
                object: path.map(|path| path.to_string()),
            }
        };
        self.finish().into_iter().map(named).collect()
    }

    fn plan(&mut self) {
        if self.settings.rows_only && !self.describing {
            return;
        }
        self.tear_down();
        let records = self
            .delta
            .touched
            .iter()
            .filter_map(|id| self.after.present(*id));
        let (ordered, circular) = order::creation(self.after, records.collect());
        for new in ordered {
            self.subject = Some(new);
            self.put(self.old(new.id), new, circular.contains(&new.id));
        }
    }

    fn finish(mut self) -> Vec<Action> {
        self.actions.sort_by_key(|action| action.phase);
        self.actions
    }

    /// The record of an object that the target has.
    fn old(&self, id: ObjectId) -> Option<&'a Record> {
        // Of an extension's table in format 1, the target was given only the columns and the
        // privileges.
        let is_outgrown = |old: &&Record| {
            old.is_member()
                && old.format == 1
                && self
                    .after
                    .get(id)
                    .is_some_and(|new| new.format > 1 && new.is_member())
        };
        self.before
            .present(self.delta.former(id))
            .filter(|old| !is_outgrown(old))
    }

    fn put(&mut self, old: Option<&'a Record>, new: &'a Record, circular: bool) {
        if self.is_left_to_its_extension(old, new) {
            return;
        }
        self.expect_no_namesake(new);
        self.leave_extension(old, new);
        if let Some(old) = old {
            self.rename(old, new);
        }
        match &new.def {
            Def::Schema => self.schema(old, new),
            Def::Extension { version, creator } => {
                self.extension(old, new, version, creator.as_deref())
            }
            Def::Relation(relation) => self.relation(old, new, relation, circular),
            Def::Sequence(sequence) => self.sequence(old, new, sequence),
            Def::Index(index) => self.index(old, new, index),
            Def::Check(check) => self.check(old, new, check),
            Def::ForeignKey(key) => self.foreign_key(old, new, key),
            Def::Hook(hook) => self.hook(old, new, hook),
            Def::Policy(policy) => self.policy(old, new, policy),
            Def::Enum { labels, .. } => self.enumeration(old, new, labels),
            Def::DefaultPrivileges { .. } => return self.default_privileges(old, Some(new)),
            Def::UserMapping => self.user_mapping(old, new),
            Def::Statement(statement) => self.statement(old, new, statement),
        }
        self.join_extension(old, new);
        if old.is_some() || new.relation().is_none() {
            self.owner(old, new);
        }
        self.properties(old, new);
        self.privileges(old, new);
        let comment = old.and_then(|old| old.comment.as_ref());
        self.comment(&self.reference(new), comment, new.comment.as_ref());
    }

    fn emit(&mut self, phase: Phase, sql: String) {
        self.emit_unconfined(phase, self.confine(phase, sql));
    }

    /// For a statement that runs no user's code, and may take more rights than an owner's.
    fn emit_unconfined(&mut self, mut phase: Phase, sql: String) {
        let sql = self.despite_misfits(phase, sql);
        let sql = match self.subject.filter(|_| !self.describing) {
            Some(record) if self.may_be_done_by_script(record) => {
                if self.old(record.id).is_none() && phase != Phase::Script {
                    phase = phase.max(Phase::Define);
                }
                self.unless_done_by_script(record, phase, &sql)
            }
            Some(record) if self.may_leave_out(record) => self.or_left_out(record, &sql),
            Some(record) if self.is_shared(record) => sql::tolerant(&sql, sql::DONE_BY_ANOTHER),
            // The target has had this schema from the start, and it may belong to someone else.
            Some(record) if objects::is_public_schema(record) => {
                sql::tolerant(&sql, "insufficient_privilege")
            }
            _ => sql,
        };
        self.push(phase, sql);
    }

    fn emit_after_rows(&mut self, phase: Phase, sql: String) {
        self.emit(phase, sql);
        if let Some(action) = self.actions.last_mut() {
            action.after_rows = true;
        }
    }

    fn push(&mut self, phase: Phase, sql: String) {
        let object = self.subject.map_or(ObjectId(0), Record::id);
        self.actions.push(Action {
            phase,
            object,
            sql,
            after_rows: false,
        });
    }

    fn is_shared(&self, record: &Record) -> bool {
        let schema = if self.after.get(record.id).is_some() {
            self.after
        } else {
            self.before
        };
        schema.is_shared(record)
    }

    fn name(&self, record: &Record) -> String {
        self.after.name_of(record)
    }

    /// What messages call an object.
    fn label(&self, record: &Record) -> String {
        self.after.label(record)
    }

    fn reference(&self, record: &Record) -> String {
        sql::reference(self.after, record)
    }
}
