//! Compares one relation's rows, in memory that does not grow with the relation.
//!
//! Each server sums the hashes of its rows into buckets, by key. Only for the buckets that differ
//! does it send each row's hashes, and the two lists are merged. A table without a key is compared
//! as a multiset.

use std::collections::BTreeSet;

use txferry_core::{Result, Stop};
use txferry_job::Difference;
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;

use super::merge::{self, HashCursor, Merged};
use super::reference::ReferenceReader;
use super::relation::ComparedRelation;
use super::snapshot::SharedSnapshot;
use crate::apply::sandbox::Access;
use crate::server::both_ends::BothEnds;
use crate::server::hashing::{HashFunction, at_both_ends};
use crate::server::session::End;
use crate::server::{array, generated};

/// How one relation's rows differ.
#[derive(Default)]
pub struct Verdict {
    pub differences: Vec<Difference>,
    /// The differences may be gone at the next look, because rows without a key were changing. The
    /// loader can net such changes to nothing, and then no reference snapshot shows them.
    pub may_pass: bool,
}

/// One worker's connections.
pub struct RowComparer<'a> {
    snapshots: &'a BothEnds<SharedSnapshot<'a>>,
    conns: BothEnds<Conn>,
    references: BothEnds<ReferenceReader<'a>>,
    hash: HashFunction,
}

impl<'a> RowComparer<'a> {
    pub fn connect(
        snapshots: &'a BothEnds<SharedSnapshot<'a>>,
        references: &'a BothEnds<Option<SharedSnapshot<'a>>>,
        stop: &Stop,
    ) -> Result<Self> {
        let mut conns = BothEnds {
            source: snapshots.source.connect(stop)?,
            target: snapshots.target.connect(stop)?,
        };
        let hash = HashFunction::choose(&mut conns.source, &mut conns.target)?;
        Ok(Self {
            snapshots,
            conns,
            references: BothEnds {
                source: ReferenceReader::new(references.source.as_ref(), stop),
                target: ReferenceReader::new(references.target.as_ref(), stop),
            },
            hash,
        })
    }

    /// Compares a relation, and releases the locks on it.
    pub fn compare(&mut self, relation: &ComparedRelation) -> Result<Verdict> {
        let outcome = self.compare_in_transactions(relation);
        let rolled_back = self.roll_back();
        let is_large_objects = relation.sql_name.is_none();
        let verdict = match outcome {
            Ok(verdict) => verdict,
            Err(error) if is_large_objects && error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
                tracing::warn!("large objects were not compared: {error}");
                Verdict::default()
            }
            Err(error) => return Err(error.context(&relation.name)),
        };
        rolled_back?;
        Ok(verdict)
    }

    fn roll_back(&mut self) -> Result<()> {
        for end in End::BOTH {
            roll_back_if_open(&mut self.conns[end])?;
        }
        for end in End::BOTH {
            if let Some(conn) = self.references[end].conn() {
                roll_back_if_open(conn)?;
            }
        }
        Ok(())
    }

    /// Leaves a transaction open on each connection that it has used.
    fn compare_in_transactions(&mut self, relation: &ComparedRelation) -> Result<Verdict> {
        let snapshots = self.snapshots;
        let hash = self.hash;
        let read = at_both_ends(
            &mut self.conns.source,
            &mut self.conns.target,
            |end, conn| {
                let access = snapshots[end].begin_reading(conn, relation)?;
                Ok((bucket_sums(conn, &access, relation, end, hash)?, access))
            },
        )?;
        let (sums, access) = (
            BothEnds {
                source: read.source.0,
                target: read.target.0,
            },
            BothEnds {
                source: read.source.1,
                target: read.target.1,
            },
        );
        let unequal_buckets: BTreeSet<i64> = sums
            .source
            .symmetric_difference(&sums.target)
            .map(|(bucket, _)| *bucket)
            .collect();
        if unequal_buckets.is_empty() {
            return Ok(Verdict::default());
        }
        let merged = self.merge_buckets(relation, &access, &unequal_buckets)?;
        let has_no_key = relation.key.is_empty() || relation.is_materialized_view;
        let mut differences = merged.mismatches.into_differences(relation);
        if !differences.is_empty() && !relation.generated.is_empty() {
            differences.extend(self.compare_generated_columns(relation, &access)?);
        }
        Ok(Verdict {
            differences,
            may_pass: merged.saw_change && has_no_key,
        })
    }

    fn merge_buckets(
        &mut self,
        relation: &ComparedRelation,
        access: &BothEnds<Access>,
        buckets: &BTreeSet<i64>,
    ) -> Result<Merged> {
        let hash = self.hash;
        let buckets = array::of_numbers(buckets);
        let in_buckets = format!("{} = any('{buckets}'::int8[])", relation.bucket());
        let first_rows = at_both_ends(
            &mut self.conns.source,
            &mut self.conns.target,
            |end, conn| {
                let rows = relation.hashed_rows(end, &access[end], hash);
                merge::declare_cursor(conn, &access[end], &format!("{rows} where {in_buckets}"))
            },
        )?;
        let cursors = BothEnds {
            source: HashCursor::new(&mut self.conns.source, first_rows.source)?,
            target: HashCursor::new(&mut self.conns.target, first_rows.target)?,
        };
        merge::merge(relation, cursors, &mut self.references)
    }

    /// Names the stored generated columns that explain why rows differ.
    fn compare_generated_columns(
        &mut self,
        relation: &ComparedRelation,
        access: &BothEnds<Access>,
    ) -> Result<Vec<Difference>> {
        let sums = at_both_ends(
            &mut self.conns.source,
            &mut self.conns.target,
            |end, conn| {
                let rows = conn.simple(&relation.generated_sums(end, &access[end]))?;
                Ok(rows.into_iter().next().unwrap_or_default())
            },
        )?;
        let mut differences = Vec::new();
        for column in generated::differing(&relation.generated, &sums.source, &sums.target) {
            differences.push(Difference {
                object: relation.name.clone(),
                detail: generated::explain(column),
            });
        }
        Ok(differences)
    }
}

/// Each bucket that holds rows, with the number of those rows and the sum of their hashes.
fn bucket_sums(
    conn: &mut Conn,
    access: &Access,
    relation: &ComparedRelation,
    end: End,
    hash: HashFunction,
) -> Result<BTreeSet<(i64, String)>> {
    let bucket = relation.bucket();
    let rows = relation.hashed_rows(end, access, hash);
    let sql = format!(
        "select {bucket}, pg_catalog.concat(pg_catalog.count(*), ' ', pg_catalog.sum(row_hash))
         from {rows} group by 1"
    );
    let mut sums = BTreeSet::new();
    for row in conn.simple(&access.query(&sql))? {
        sums.insert((row.parse(0)?, row.text(1)?.to_owned()));
    }
    Ok(sums)
}

fn roll_back_if_open(conn: &mut Conn) -> Result<()> {
    if conn.in_transaction() {
        conn.execute("rollback")?;
    }
    Ok(())
}
