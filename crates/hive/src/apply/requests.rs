//! What `skip` and `resync` ask of a replication. Each request is a view without a query in the
//! checkpoint's database, so that any process can add or remove one while a `run` is at work.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use txferry_core::Result;

use super::Target;
use crate::image::Skipped;
use crate::metastore::TableFiles;
use crate::model::{CATALOG, TableName, VIEW, column, storage, table};
use crate::thrift::{Properties, Value, fields};

const OBJECT: &str = "txferry.object";
/// All that is not ASCII is escaped too, since many a metastore's database holds nothing else.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// It stands until a resync of the same object.
    Skip,
    /// It stands until a `run` has made the object pending.
    Resync,
}

impl RequestKind {
    fn prefix(self) -> &'static str {
        match self {
            RequestKind::Skip => "skip_",
            RequestKind::Resync => "resync_",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub kind: RequestKind,
    /// A table or a partition, by its name on the source.
    pub object: String,
    view: TableName,
}

impl Target<'_> {
    /// Reads the requests, and takes note of what is skipped.
    pub fn read_requests(&mut self) -> Result<Vec<Request>> {
        let db = self.checkpoint_database().to_owned();
        let names = self.metastore.table_names(&db)?;
        let mut requests = Vec::new();
        for (view, definition) in self.metastore.tables(&names)? {
            let mut kinds = [RequestKind::Skip, RequestKind::Resync].into_iter();
            if let Some(kind) = kinds.find(|kind| view.table.starts_with(kind.prefix()))
                && let Some(object) = definition.property(table::PROPERTIES, OBJECT)
            {
                let object = percent_decode_str(object).decode_utf8_lossy().into_owned();
                requests.push(Request { kind, object, view });
            }
        }
        let skips = requests.iter().filter(|it| it.kind == RequestKind::Skip);
        self.skipped = Skipped(skips.map(|it| it.object.clone()).collect());
        Ok(requests)
    }

    pub fn add_request(&mut self, kind: RequestKind, object: &str) -> Result<Request> {
        let name = kind.prefix().to_owned() + &txferry_store::unique_word();
        let view = TableName::new(self.checkpoint_database(), &name);
        let encoded = utf8_percent_encode(object, ESCAPED).to_string();
        let columns =
            Value::structs([fields!(column::NAME => "request", column::TYPE => "string")]);
        self.metastore.create_table(fields!(
            table::DB => &view.db,
            table::NAME => &view.table,
            table::CATALOG => CATALOG,
            table::TYPE => VIEW,
            table::KEYS => Value::structs([]),
            table::STORAGE => fields!(storage::COLUMNS => columns, storage::SERDE => fields!()),
            table::PROPERTIES => Properties::from([(OBJECT.to_owned(), encoded)]),
        ))?;
        Ok(Request {
            kind,
            object: object.to_owned(),
            view,
        })
    }

    pub fn remove_request(&mut self, request: &Request) -> Result<()> {
        self.metastore.drop_table(&request.view, TableFiles::Keep)
    }
}
