//! Dumps: a source's history as numbered increments in a folder or in S3, for every back end.
//!
//! An increment is its events, its named blobs and a manifest. Increments are numbered from 1
//! without a gap, each names the one before it, and none changes once it is published. No byte is
//! handed over before it has been checked, so damage of any kind is an error and never wrong data.

mod manifest;
mod stream;
mod write;

use std::io::{self, Read};

use bytes::Buf;
use txferry_core::error::DAMAGED;
use txferry_core::event::Frame;
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Entry, Store, failure};

use self::manifest::{MANIFEST, PRUNED};

pub use manifest::Manifest;
pub use stream::BlobReader;
pub use write::{BlobWriter, IncrementWriter};

const FRAME_HEADER_BYTES: usize = 12;

/// The increments that a place held when it was opened.
#[derive(Clone, Debug)]
pub struct Dump {
    store: Store,
    increments: Vec<Manifest>,
    /// Increments up to this one have lost their files.
    pruned: u64,
}

/// The back end that wrote a dump.
pub fn backend_of(place: &str) -> Result<String> {
    let store = Store::open(place)?;
    let first = numbers(&store.list("")?, MANIFEST)
        .into_iter()
        .next()
        .ok_or_else(|| no_dump(&store))?;
    Ok(Manifest::read(&store, first)?.backend)
}

impl Dump {
    /// Reads and checks every manifest. A place that is empty or missing has no increments, and is
    /// left so.
    pub fn open(place: &str) -> Result<Self> {
        Self::open_in(Store::open(place)?)
    }

    pub fn open_in(store: Store) -> Result<Self> {
        let (entries, mut increments) = (store.list("")?, Vec::<Manifest>::new());
        for (number, wanted) in numbers(&entries, MANIFEST).into_iter().zip(1..) {
            if number != wanted {
                return Err(damaged(format!(
                    "there is a gap: {} is missing",
                    store.url(&manifest::name(wanted, MANIFEST))
                )));
            }
            let (this, before) = (Manifest::read(&store, number)?, increments.last());
            if this.number != number
                || this.previous.as_ref() != before.map(|before| &before.token)
                || this.first_id != before.map_or(EventId(1), |before| before.next_id)
                || this.next_id < this.first_id
            {
                let url = store.url(&manifest::name(number, MANIFEST));
                return Err(damaged(format!(
                    "{url} belongs to another dump than the increment before it"
                )));
            }
            increments.push(this);
        }
        Ok(Self {
            store,
            increments,
            pruned: numbers(&entries, PRUNED).pop().unwrap_or(0),
        })
    }

    /// As [`Dump::open`], for a reader: there must be an increment.
    pub fn open_existing(place: &str) -> Result<Self> {
        let dump = Self::open(place)?;
        if dump.increments.is_empty() {
            Err(no_dump(&dump.store))
        } else {
            Ok(dump)
        }
    }

    pub fn increments(&self) -> &[Manifest] {
        &self.increments
    }

    /// The number of the last increment that has been pruned, or 0.
    pub fn pruned(&self) -> u64 {
        self.pruned
    }

    pub fn next_id(&self) -> EventId {
        self.increments
            .last()
            .map_or(EventId(1), |last| last.next_id)
    }

    /// Refuses a dump of any other source.
    pub fn expect(&self, backend: &str, origin: &str) -> Result<()> {
        match self.increments.last() {
            Some(last) if last.backend != backend || last.origin != origin => {
                Err(Error::failed(format!(
                    "the dump in {} belongs to another source or replication",
                    self.store.url("")
                ))
                .with_note(format!(
                    "it is of {} {}, not of {backend} {origin}",
                    last.backend, last.origin
                ))
                .with_help("give each replication a place of its own"))
            }
            _ => Ok(()),
        }
    }

    /// Starts the next increment, and writes nothing yet. Open the dump again to see it once it is
    /// committed.
    pub fn begin(&self, backend: &str, origin: &str) -> Result<IncrementWriter> {
        self.expect(backend, origin)?;
        let manifest = Manifest {
            number: self.increments.len() as u64 + 1,
            backend: backend.to_owned(),
            origin: origin.to_owned(),
            first_id: self.next_id(),
            next_id: self.next_id(),
            position: Position(0),
            meta: serde_json::Value::Null,
            token: txferry_store::unique_word(),
            previous: self.increments.last().map(|last| last.token.clone()),
            events: None,
            blobs: Default::default(),
        };
        Ok(IncrementWriter::new(self.store.clone(), manifest))
    }

    /// The frames that hold events after an id, in order. The first may start earlier. An error is
    /// the last item.
    pub fn frames(&self, after: EventId) -> impl Iterator<Item = Result<Frame>> + Send + '_ {
        let is_wanted = move |end: EventId| end.0.saturating_sub(1) > after.0;
        let increments = self
            .increments
            .iter()
            .filter(move |increment| is_wanted(increment.next_id));
        let mut frames = increments.flat_map(|increment| self.frames_of(increment));
        let mut failed = false;
        std::iter::from_fn(move || {
            let next = (!failed).then(|| {
                frames.find(|frame| frame.as_ref().map_or(true, |it| is_wanted(it.end())))
            })??;
            failed = next.is_err();
            Some(next)
        })
    }

    /// The frames of one increment. An error is the last item.
    fn frames_of<'a>(
        &'a self,
        increment: &'a Manifest,
    ) -> impl Iterator<Item = Result<Frame>> + Send + 'a {
        let (mut next, mut reader) = (increment.first_id, None);
        std::iter::from_fn(move || {
            let frame = (next < increment.next_id)
                .then(|| self.read_frame(increment, &mut reader, next))?;
            next = frame.as_ref().map_or(increment.next_id, Frame::end);
            Some(frame)
        })
    }

    fn read_frame(
        &self,
        increment: &Manifest,
        reader: &mut Option<BlobReader>,
        first: EventId,
    ) -> Result<Frame> {
        let corrupt = || {
            damaged(format!(
                "event {first} in {} is corrupt",
                self.store.url(&increment.folder())
            ))
        };
        let reader = match reader {
            Some(reader) => reader,
            none => none.insert(self.file(increment, increment.events.ok_or_else(corrupt)?)?),
        };
        let mut take = |length: u64| {
            let mut bytes = Vec::with_capacity(length.min(1 << 20) as usize);
            reader
                .by_ref()
                .take(length)
                .read_to_end(&mut bytes)
                .map_err(failure)?;
            if bytes.len() as u64 == length {
                Ok(bytes::Bytes::from(bytes))
            } else {
                Err(corrupt())
            }
        };
        let mut header = take(FRAME_HEADER_BYTES as u64)?;
        let (count, length) = (header.get_u32_le(), header.get_u64_le());
        if count == 0 || u64::from(count) > increment.next_id.0 - first.0 {
            return Err(corrupt());
        }
        Ok(Frame {
            first,
            count,
            bytes: take(length)?,
        })
    }

    pub fn blob(&self, increment: &Manifest, name: &str) -> Result<BlobReader> {
        let missing = || {
            damaged(format!(
                "{name:?} is missing from increment {}",
                increment.number
            ))
        };
        self.file(increment, *increment.blobs.get(name).ok_or_else(missing)?)
    }

    /// Reads all of an increment, to find damage before anything is done with it.
    pub fn check(&self, increment: &Manifest) -> Result<()> {
        increment
            .events
            .iter()
            .chain(increment.blobs.values())
            .try_for_each(|seal| {
                let mut reader = self.file(increment, *seal)?;
                io::copy(&mut reader, &mut io::sink())
                    .map(drop)
                    .map_err(failure)
            })
    }

    /// Deletes the events and blobs of the increments up to a number. Their manifests stay, so that
    /// the dump can grow and no number is given twice.
    pub fn prune(&self, through: u64) -> Result<()> {
        if through > self.increments.len() as u64 {
            return Err(Error::failed(format!(
                "the dump in {} has no increment {through}",
                self.store.url("")
            )));
        }
        if through > self.pruned {
            self.store.put_new(&manifest::name(through, PRUNED), b"")?;
        }
        let is_spent = |name: &str| {
            manifest::folder_number(name).is_some_and(|number| number <= through)
                || manifest::number(name, PRUNED).is_some_and(|number| number < through)
        };
        let entries = self.store.list("")?;
        entries
            .iter()
            .filter(|entry| is_spent(&entry.name))
            .try_for_each(|entry| self.store.delete(&entry.name))
    }

    fn file(&self, increment: &Manifest, seal: stream::Seal) -> Result<BlobReader> {
        if increment.number <= self.pruned {
            let (number, url) = (increment.number, self.store.url(""));
            return Err(Error::failed(format!(
                "increment {number} of the dump in {url} is missing: it has been pruned"
            ))
            .with_help("a target that lacks it needs a new dump, made in an empty place"));
        }
        BlobReader::open(&self.store, &increment.folder(), seal)
    }
}

/// The numbers of the files of one kind, rising.
fn numbers(entries: &[Entry], kind: &str) -> Vec<u64> {
    let mut numbers: Vec<u64> = entries
        .iter()
        .filter_map(|entry| manifest::number(&entry.name, kind))
        .collect();
    numbers.sort_unstable();
    numbers
}

fn no_dump(store: &Store) -> Error {
    Error::failed(format!(
        "there is no dump in {}: {} is missing",
        store.url(""),
        manifest::name(1, MANIFEST)
    ))
    .with_help("give the place that `txferry dump --out` wrote to, once that has finished")
}

fn damaged(what: impl std::fmt::Display) -> Error {
    Error::failed(format!("the dump is damaged: {what}"))
        .with_code(DAMAGED)
        .with_help("copy that file again from where the dump was made, or make a new dump in an empty place")
}
