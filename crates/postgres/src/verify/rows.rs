//! Compares one table's rows, in memory that does not grow with the table.
//!
//! Each server sums the hashes of its rows into buckets, by key. Only for buckets that differ does it send a line for
//! each row, in the order of the hashes, and the two lists are merged. A table without a key is a multiset.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::{ObjectId, Result};
use txferry_job::{Difference, Stop};
use txferry_pgschema::{Record, Schema};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, Row, ident};

use super::view::View;
use crate::workers;

const BUCKET_BYTES: u64 = 32 << 10;
const MAX_BUCKETS: u64 = 1 << 15;
const ROWS_AT_ONCE: usize = 5000;
/// How many of a table's rows are named. The rest are counted.
const ROWS_NAMED: usize = 20;

/// Large objects, as a table.
const LARGE_OBJECTS: &str = "(select ctid, oid, (
        with recursive pieces(place, size, hash) as (
            select -1::int8, 1048576, ''::bytea
            union all select place + 1, length(piece), sha256(piece)
            from pieces, lo_get(oid, (place + 1) * 1048576, 1048576) as piece where size = 1048576)
        select sha256(string_agg(hash, '' order by place)) from pieces) as content
    from pg_largeobject_metadata) as large_objects";

/// A table or materialized view that both ends have, with the columns that both have.
pub struct Subject {
    name: String,
    /// Its name in SQL. Large objects have none.
    relation: Option<String>,
    columns: Vec<String>,
    key: Vec<String>,
    bytes: u64,
    /// Why the load does not keep it equal.
    excuse: Option<&'static str>,
    is_view: bool,
}

impl Subject {
    pub fn identity(&self) -> &str {
        self.relation.as_ref().unwrap_or(&self.name)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    fn bucket_mask(&self) -> u64 {
        (self.bytes / BUCKET_BYTES).clamp(16, MAX_BUCKETS).next_power_of_two() - 1
    }

    /// A query for each row's `place`, `key`, `key_hash` and `row_hash`.
    fn hashed_rows(&self, is_portable: bool) -> String {
        let text = |names: &[String]| {
            format!("row({})::text", names.iter().map(|name| ident(name)).collect::<Vec<_>>().join(", "))
        };
        let hash = |text: &str| match is_portable {
            true => format!("('x' || encode(substr(sha256(convert_to({text}, 'UTF8')), 1, 8), 'hex'))::bit(64)::int8"),
            false => format!("hashtextextended({text} collate \"C\", 0)"),
        };
        let from = self.relation.as_ref().map_or(LARGE_OBJECTS.to_owned(), |relation| format!("only {relation}"));
        let (row, key) = (text(&self.columns), text(&self.key));
        if self.key.is_empty() {
            // The offset keeps the server from hashing each row twice.
            let rows = format!("select ctid as place, {row} as key, {} as row_hash from {from} offset 0", hash(&row));
            return format!("(select *, row_hash as key_hash from ({rows}) as rows) as rows");
        }
        format!(
            "(select ctid as place, {key} as key, {} as key_hash, {} as row_hash from {from}) as rows",
            hash(&key),
            hash(&row)
        )
    }
}

/// What there is to compare, the largest first.
pub fn subjects(
    source: (&mut View, &Schema),
    target: (&mut View, &Schema),
    whole_database: bool,
) -> Result<Vec<Subject>> {
    let theirs = list(target.0, target.1)?;
    let mut subjects = Vec::new();
    for (relation, mut subject) in list(source.0, source.1)? {
        let Some(other) = theirs.get(&relation) else { continue };
        subject.columns.retain(|column| other.columns.contains(column));
        if !subject.key.iter().all(|column| subject.columns.contains(column)) {
            subject.key.clear();
        }
        subject.bytes = subject.bytes.max(other.bytes);
        subjects.push(subject);
    }
    subjects.sort_by_key(|subject| std::cmp::Reverse(subject.bytes));
    subjects.extend(whole_database.then(|| Subject {
        name: "large objects".into(),
        relation: None,
        columns: vec!["oid".into(), "content".into()],
        key: vec!["oid".into()],
        bytes: 0,
        excuse: Some("only `txferry cutover` copies large objects"),
        is_view: false,
    }));
    Ok(subjects)
}

fn list(view: &mut View, schema: &Schema) -> Result<BTreeMap<String, Subject>> {
    let sql = "select c.oid, relkind = 'm', relpersistence = 'u', relpages * current_setting('block_size')::int8,
                      (select coalesce(json_agg(attname order by attnum), '[]') from pg_attribute
                       where attrelid = c.oid and attnum > 0 and not attisdropped and attgenerated <> 'v')
               from pg_class c where relkind in ('r', 'm') and relispopulated and c.oid >= 16384";
    let mut subjects = BTreeMap::new();
    for row in view.read(|conn| conn.query(sql, &[]))? {
        let (id, is_view) = (ObjectId(row.parse(0)?), row.bool(1)?);
        let table = schema.get(id).and_then(Record::table);
        let (Some(relation), Some(path), true) = (schema.sql_name(id), schema.path(id), is_view || table.is_some())
        else {
            continue;
        };
        let key =
            table.iter().flat_map(|table| table.columns.iter().filter(|column| table.key.contains(&column.attnum)));
        let subject = Subject {
            name: path.to_string(),
            relation: Some(relation.clone()),
            columns: crate::setup::from_json("a list of columns", row.text(4)?.as_bytes())?,
            key: key.map(|column| column.name.clone()).collect(),
            bytes: row.parse::<u64>(3)?.max(BUCKET_BYTES),
            excuse: row.bool(2)?.then_some("the table is unlogged, so only `txferry cutover` copies its rows"),
            is_view,
        };
        subjects.insert(relation, subject);
    }
    Ok(subjects)
}

pub struct Verdict {
    pub differences: Vec<Difference>,
    /// Rows without a key were changing. The load can net such changes to nothing, which no witness then sees.
    pub may_pass: bool,
}

/// One worker's connections. In each pair, the source comes first.
pub struct Comparer<'a> {
    ends: [(&'a View<'a>, Conn); 2],
    witnesses: [Witness<'a>; 2],
    /// The quick hash depends on a server's encoding and byte order.
    is_portable: bool,
}

impl<'a> Comparer<'a> {
    pub fn new(views: [&'a View<'a>; 2], witnesses: [Option<&'a View<'a>>; 2], stop: &Stop) -> Result<Self> {
        let mut ends = [(views[0], views[0].connect(stop)?), (views[1], views[1].connect(stop)?)];
        let probe = "select current_setting('server_encoding'), hashtextextended('the order of bytes', 0)";
        let is_portable = ends[0].1.query_one(probe, &[])? != ends[1].1.query_one(probe, &[])?;
        Ok(Self {
            ends,
            witnesses: witnesses.map(|view| Witness { view, conn: None, stop: stop.clone() }),
            is_portable,
        })
    }

    pub fn compare(&mut self, subject: &Subject) -> Result<Verdict> {
        let verdict = self.read(subject);
        let witnesses = self.witnesses.iter_mut().filter_map(|witness| witness.conn.as_mut());
        let mut conns =
            self.ends.iter_mut().map(|(_, conn)| conn).chain(witnesses).filter(|conn| conn.in_transaction());
        let ended = conns.try_for_each(|conn| conn.execute("rollback"));
        match verdict {
            Err(error) if subject.relation.is_none() && error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
                tracing::warn!("large objects were not compared: {error}");
                ended.map(|()| Verdict { differences: Vec::new(), may_pass: false })
            }
            Err(error) => Err(error.context(&subject.name)),
            Ok(verdict) => ended.map(|()| verdict),
        }
    }

    fn read(&mut self, subject: &Subject) -> Result<Verdict> {
        let rows = subject.hashed_rows(self.is_portable);
        let bucket = format!("key_hash & {}", subject.bucket_mask());
        let [ours, theirs] = self.at_both_ends(|view, conn| {
            view.enter(conn, subject.relation.as_deref())?;
            let sums =
                conn.simple(&format!("select {bucket}, count(*) || ' ' || sum(row_hash) from {rows} group by 1"))?;
            sums.iter()
                .map(|row| Ok((row.text(0)?.to_owned(), row.text(1)?.to_owned())))
                .collect::<Result<BTreeSet<_>>>()
        })?;
        let unequal: BTreeSet<&str> = ours.symmetric_difference(&theirs).map(|(bucket, _)| bucket.as_str()).collect();
        let mut tally = Tally::default();
        if !unequal.is_empty() {
            let declare = format!(
                "declare lines no scroll cursor for
                 select key_hash, row_hash, count(*) over (partition by key_hash, row_hash), place, left(key, 200)
                 from {rows} where {bucket} = any('{{{}}}'::int8[]) order by 1, 2; {}",
                Vec::from_iter(unequal).join(","),
                fetch()
            );
            let first = self.at_both_ends(|_, conn| conn.simple(&declare))?;
            self.merge(subject, first.map(|rows| rows.into_iter()), &mut tally)?;
        }
        let may_pass = tally.saw_change && (subject.key.is_empty() || subject.is_view);
        Ok(Verdict { differences: tally.differences(subject), may_pass })
    }

    fn at_both_ends<T: Send>(&mut self, work: impl Fn(&View, &mut Conn) -> Result<T> + Sync) -> Result<[T; 2]> {
        let [(source, source_conn), (target, target_conn)] = &mut self.ends;
        std::thread::scope(|scope| {
            let theirs = scope.spawn(|| work(target, target_conn));
            let (ours, theirs) = (work(source, source_conn), workers::joined(theirs.join()));
            Ok([ours.map_err(|error| error.context("source"))?, theirs.map_err(|error| error.context("target"))?])
        })
    }

    fn merge(&mut self, subject: &Subject, mut buffers: [std::vec::IntoIter<Row>; 2], tally: &mut Tally) -> Result<()> {
        let Self { ends, witnesses, .. } = self;
        let mut next = |end: usize| {
            if buffers[end].len() == 0 {
                buffers[end] = ends[end].1.simple(&fetch())?.into_iter();
            }
            buffers[end].next().map(|row| Line::parse(&row)).transpose()
        };
        let (mut heads, mut suspects, mut places) = ([next(0)?, next(1)?], Vec::<Suspect>::new(), Vec::new());
        while let Some(hashes) = heads.iter().flatten().map(|line| line.hashes).min() {
            let copies =
                heads.each_ref().map(|head| head.as_ref().filter(|it| it.hashes == hashes).map_or(0, |it| it.copies));
            for end in [0, 1] {
                let mut is_first = true;
                while let Some(line) = heads[end].take_if(|line| line.hashes == hashes) {
                    heads[end] = next(end)?;
                    if copies[end] > copies[1 - end] {
                        if std::mem::take(&mut is_first) {
                            let (key_hash, key, matched) = (hashes.0, line.key, copies[1 - end]);
                            suspects.push(Suspect { end, key_hash, key, matched, steady: 0 });
                        }
                        places.push((suspects.len() - 1, line.place));
                    }
                    if places.len() >= ROWS_AT_ONCE {
                        tally.saw_change |= confirm(witnesses, subject, &mut suspects, &mut places)?;
                        // The last may have more copies to come.
                        suspects.drain(..suspects.len() - 1).for_each(|suspect| tally.add(suspect));
                    }
                }
            }
        }
        tally.saw_change |= confirm(witnesses, subject, &mut suspects, &mut places)?;
        suspects.into_iter().for_each(|suspect| tally.add(suspect));
        Ok(())
    }
}

fn fetch() -> String {
    format!("fetch {ROWS_AT_ONCE} from lines")
}

struct Line {
    hashes: (i64, i64),
    /// How many rows have these hashes.
    copies: u64,
    place: String,
    key: String,
}

impl Line {
    fn parse(row: &Row) -> Result<Self> {
        let (place, key) = (row.text(3)?.to_owned(), row.text(4)?.to_owned());
        Ok(Self { hashes: (row.parse(0)?, row.parse(1)?), copies: row.parse(2)?, place, key })
    }
}

/// A row that one end has more copies of than the other.
struct Suspect {
    end: usize,
    key_hash: i64,
    key: String,
    /// The other end's copies.
    matched: u64,
    /// This end's copies that its witness has too.
    steady: u64,
}

struct Witness<'a> {
    view: Option<&'a View<'a>>,
    conn: Option<Conn>,
    stop: Stop,
}

impl Witness<'_> {
    /// Those of the places that hold the same row here, or `None` if this has nothing to say.
    fn steady(&mut self, subject: &Subject, places: &[&str]) -> Result<Option<BTreeSet<String>>> {
        let (Some(view), Some(relation), None, false) =
            (self.view, &subject.relation, subject.excuse, places.is_empty())
        else {
            return Ok(None);
        };
        let conn = match &mut self.conn {
            Some(conn) => conn,
            none => none.insert(view.connect(&self.stop)?),
        };
        if !conn.in_transaction() {
            view.enter(conn, Some(relation))?;
        }
        let sql = format!("select ctid from only {relation} where ctid = any($1::tid[])");
        let rows = conn.query(&sql, &[&format!("{{\"{}\"}}", places.join("\",\""))])?;
        rows.iter().map(|row| Ok(row.text(0)?.to_owned())).collect::<Result<_>>().map(Some)
    }
}

/// Asks the witnesses about each place of a suspect, and says whether any row had changed.
fn confirm(
    witnesses: &mut [Witness; 2],
    subject: &Subject,
    suspects: &mut [Suspect],
    places: &mut Vec<(usize, String)>,
) -> Result<bool> {
    let mut saw_change = false;
    for (end, witness) in witnesses.iter_mut().enumerate() {
        let own: Vec<&(usize, String)> = places.iter().filter(|(suspect, _)| suspects[*suspect].end == end).collect();
        let steady = witness.steady(subject, &own.iter().map(|(_, place)| place.as_str()).collect::<Vec<_>>())?;
        for (suspect, place) in own {
            let is_steady = steady.as_ref().is_none_or(|steady| steady.contains(place));
            suspects[*suspect].steady += u64::from(is_steady);
            saw_change |= !is_steady;
        }
    }
    places.clear();
    Ok(saw_change)
}

/// The keys that differ, given in the order of their hashes.
#[derive(Default)]
struct Tally {
    /// A key, and how many rows with it each end has that the other lacks.
    named: Vec<(String, [u64; 2])>,
    keys: usize,
    last_key_hash: Option<i64>,
    saw_change: bool,
}

impl Tally {
    fn add(&mut self, suspect: Suspect) {
        if suspect.steady <= suspect.matched {
            return;
        }
        if self.last_key_hash.replace(suspect.key_hash) != Some(suspect.key_hash) {
            self.keys += 1;
            self.named.extend((self.keys <= ROWS_NAMED).then_some((suspect.key, [0, 0])));
        }
        if let Some((_, unmatched)) = self.named.get_mut(self.keys - 1) {
            unmatched[suspect.end] += suspect.steady - suspect.matched;
        }
    }

    fn differences(mut self, subject: &Subject) -> Vec<Difference> {
        self.named.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        let columns = if subject.key.is_empty() { String::new() } else { format!("({})=", subject.key.join(", ")) };
        let describe = |(key, unmatched): &(String, [u64; 2])| match unmatched {
            [1, 0] => format!("the target lacks the row {columns}{key}"),
            [0, 1] => format!("the target has the extra row {columns}{key}"),
            [copies, 0] => format!("the target lacks {copies} copies of the row {columns}{key}"),
            [0, copies] => format!("the target has {copies} extra copies of the row {columns}{key}"),
            _ => format!("the row {columns}{key} has other values on the target"),
        };
        let mut details: Vec<String> = self.named.iter().map(describe).collect();
        details.extend((self.keys > ROWS_NAMED).then(|| format!("{} more rows differ", self.keys - ROWS_NAMED)));
        let excuse = subject.excuse.map_or(String::new(), |excuse| format!(" ({excuse})"));
        details
            .into_iter()
            .map(|detail| Difference { object: subject.name.clone(), detail: detail + &excuse })
            .collect()
    }
}
