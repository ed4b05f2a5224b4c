//! Compares one table's rows, in memory that does not grow with the table.
//!
//! Each server sums the hashes of its rows into buckets, by key. Only for buckets that differ does
//! it send a line for each row, in the order of the hashes, and the two lists are merged. A table
//! without a key is a multiset.

use std::collections::BTreeSet;

use txferry_core::{Result, Stop};
use txferry_job::{Difference, workers};
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;
use txferry_pgwire::{Conn, Row};

use crate::commands::verify::subject::Subject;
use crate::commands::verify::view::View;
use crate::commands::verify::witness::{Suspect, Witness, confirm};
use crate::server::generated;

const ROWS_AT_ONCE: usize = 5000;
/// How many of a table's rows are named. The rest are counted.
const ROWS_NAMED: usize = 20;

pub struct Verdict {
    pub differences: Vec<Difference>,
    /// Rows without a key were changing. The load can net such changes to nothing, which no
    /// witness then sees.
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
    pub fn new(
        views: [&'a View<'a>; 2],
        witnesses: [Option<&'a View<'a>>; 2],
        stop: &Stop,
    ) -> Result<Self> {
        let mut ends = [
            (views[0], views[0].connect(stop)?),
            (views[1], views[1].connect(stop)?),
        ];
        let probe =
            "select current_setting('server_encoding'), hashtextextended('the order of bytes', 0)";
        let is_portable = ends[0].1.query_one(probe, &[])? != ends[1].1.query_one(probe, &[])?;
        Ok(Self {
            ends,
            witnesses: witnesses.map(|view| Witness {
                view,
                conn: None,
                stop: stop.clone(),
            }),
            is_portable,
        })
    }

    pub fn compare(&mut self, subject: &Subject) -> Result<Verdict> {
        let verdict = self.read(subject);
        let witnesses = self
            .witnesses
            .iter_mut()
            .filter_map(|witness| witness.conn.as_mut());
        let mut conns = self
            .ends
            .iter_mut()
            .map(|(_, conn)| conn)
            .chain(witnesses)
            .filter(|conn| conn.in_transaction());
        let ended = conns.try_for_each(|conn| conn.execute("rollback"));
        match verdict {
            Err(error)
                if subject.relation.is_none() && error.code() == Some(INSUFFICIENT_PRIVILEGE) =>
            {
                tracing::warn!("large objects were not compared: {error}");
                ended.map(|()| Verdict {
                    differences: Vec::new(),
                    may_pass: false,
                })
            }
            Err(error) => Err(error.context(&subject.name)),
            Ok(verdict) => ended.map(|()| verdict),
        }
    }

    fn read(&mut self, subject: &Subject) -> Result<Verdict> {
        let rows = [0, 1].map(|end| subject.hashed_rows(end, self.is_portable));
        let bucket = format!("key_hash & {}::int8", subject.bucket_mask());
        let [ours, theirs] = self.at_both_ends(|end, view, conn| {
            view.enter(conn, subject)?;
            let rows = &rows[end];
            let sums =
                conn.simple(&format!("select {bucket}, pg_catalog.concat(pg_catalog.count(*), ' ', pg_catalog.sum(row_hash)) from {rows} group by 1"))?;
            sums.iter()
                .map(|row| Ok((row.text(0)?.to_owned(), row.text(1)?.to_owned())))
                .collect::<Result<BTreeSet<_>>>()
        })?;
        let unequal: BTreeSet<&str> = ours
            .symmetric_difference(&theirs)
            .map(|(bucket, _)| bucket.as_str())
            .collect();
        let mut tally = Tally::default();
        if !unequal.is_empty() {
            let buckets = Vec::from_iter(unequal).join(",");
            let first = self.at_both_ends(|end, _, conn| {
                conn.simple(&format!(
                    "declare lines no scroll cursor for
                     select key_hash, row_hash, pg_catalog.count(*) over (partition by key_hash, row_hash), place,
                       pg_catalog.left(key, 200)
                     from {} where {bucket} = any('{{{buckets}}}'::int8[]) order by 1, 2; {}",
                    rows[end],
                    fetch()
                ))
            })?;
            self.merge(subject, first.map(|rows| rows.into_iter()), &mut tally)?;
        }
        let may_pass = tally.saw_change && (subject.key.is_empty() || subject.is_view);
        let mut differences = tally.differences(subject);
        if !differences.is_empty() && !subject.generated.is_empty() {
            let [ours, theirs] = self
                .at_both_ends(|end, _, conn| conn.query_one(&subject.generated_sums(end), &[]))?;
            for column in generated::differing(&subject.generated, &ours, &theirs) {
                differences.push(Difference {
                    object: subject.name.clone(),
                    detail: generated::explain(column),
                });
            }
        }
        Ok(Verdict {
            differences,
            may_pass,
        })
    }

    fn at_both_ends<T: Send>(
        &mut self,
        work: impl Fn(usize, &View, &mut Conn) -> Result<T> + Sync,
    ) -> Result<[T; 2]> {
        let [(source, source_conn), (target, target_conn)] = &mut self.ends;
        std::thread::scope(|scope| {
            let theirs = scope.spawn(|| work(1, target, target_conn));
            let (ours, theirs) = (work(0, source, source_conn), workers::joined(theirs.join()));
            Ok([
                ours.map_err(|error| error.context("source"))?,
                theirs.map_err(|error| error.context("target"))?,
            ])
        })
    }

    fn merge(
        &mut self,
        subject: &Subject,
        mut buffers: [std::vec::IntoIter<Row>; 2],
        tally: &mut Tally,
    ) -> Result<()> {
        let Self {
            ends, witnesses, ..
        } = self;
        let mut next = |end: usize| {
            if buffers[end].len() == 0 {
                buffers[end] = ends[end].1.simple(&fetch())?.into_iter();
            }
            buffers[end].next().map(|row| Line::parse(&row)).transpose()
        };
        let (mut heads, mut suspects, mut places) =
            ([next(0)?, next(1)?], Vec::<Suspect>::new(), Vec::new());
        while let Some(hashes) = heads.iter().flatten().map(|line| line.hashes).min() {
            let copies = heads.each_ref().map(|head| {
                head.as_ref()
                    .filter(|it| it.hashes == hashes)
                    .map_or(0, |it| it.copies)
            });
            for end in [0, 1] {
                let mut is_first = true;
                while let Some(line) = heads[end].take_if(|line| line.hashes == hashes) {
                    heads[end] = next(end)?;
                    if copies[end] > copies[1 - end] {
                        if std::mem::take(&mut is_first) {
                            let (key_hash, key, matched) = (hashes.0, line.key, copies[1 - end]);
                            suspects.push(Suspect {
                                end,
                                key_hash,
                                key,
                                matched,
                                steady: 0,
                            });
                        }
                        places.push((suspects.len() - 1, line.place));
                    }
                    if places.len() >= ROWS_AT_ONCE {
                        tally.saw_change |=
                            confirm(witnesses, subject, &mut suspects, &mut places)?;
                        // The last may have more copies to come.
                        suspects
                            .drain(..suspects.len() - 1)
                            .for_each(|suspect| tally.add(suspect));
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
        Ok(Self {
            hashes: (row.parse(0)?, row.parse(1)?),
            copies: row.parse(2)?,
            place,
            key,
        })
    }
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
            self.named
                .extend((self.keys <= ROWS_NAMED).then_some((suspect.key, [0, 0])));
        }
        if let Some((_, unmatched)) = self.named.get_mut(self.keys - 1) {
            unmatched[suspect.end] += suspect.steady - suspect.matched;
        }
    }

    fn differences(mut self, subject: &Subject) -> Vec<Difference> {
        self.named
            .sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        let columns = if subject.key.is_empty() {
            String::new()
        } else {
            format!("({})=", subject.key.join(", "))
        };
        let describe = |(key, unmatched): &(String, [u64; 2])| match unmatched {
            [1, 0] => format!("the target lacks the row {columns}{key}"),
            [0, 1] => format!("the target has the extra row {columns}{key}"),
            [copies, 0] => format!("the target lacks {copies} copies of the row {columns}{key}"),
            [0, copies] => {
                format!("the target has {copies} extra copies of the row {columns}{key}")
            }
            _ => format!("the row {columns}{key} has other values on the target"),
        };
        let mut details: Vec<String> = self.named.iter().map(describe).collect();
        details.extend(
            (self.keys > ROWS_NAMED)
                .then(|| format!("{} more rows differ", self.keys - ROWS_NAMED)),
        );
        let excuse = subject
            .excuse
            .map_or(String::new(), |excuse| format!(" ({excuse})"));
        details
            .into_iter()
            .map(|detail| Difference {
                object: subject.name.clone(),
                detail: detail + &excuse,
            })
            .collect()
    }
}
