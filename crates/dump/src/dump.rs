//! Opening, reading and pruning a dump.

use std::io;

use txferry_core::event::Frame;
use txferry_core::{Error, EventId, Position, Result};
use txferry_store::{Entry, Store, failure};

use crate::chain::Chain;
use crate::chunks::{BlobReader, FileDigest};
use crate::error::damaged;
use crate::frames;
use crate::manifest::Manifest;
use crate::names::{self, MANIFEST, PRUNED};
use crate::write::IncrementWriter;

/// The increments that a place held when it was opened.
#[derive(Clone, Debug)]
pub struct Dump {
    store: Store,
    chain: Chain,
    /// Increments up to this one have lost their files.
    pruned: u64,
}

/// The back end that wrote a dump.
pub fn backend_of(place: &str) -> Result<String> {
    let store = Store::open(place)?;
    let numbers = names::file_numbers(&store.list("")?, MANIFEST);
    let last = numbers.last().ok_or_else(|| no_dump(&store))?;
    Ok(Manifest::read(&store, *last)?.backend)
}

impl Dump {
    /// Reads only the newest manifests. A place that is empty or missing has no increments, and is
    /// left so.
    pub fn open(place: &str) -> Result<Self> {
        Self::open_in(Store::open(place)?)
    }

    /// As [`Dump::open`], in a store that is open already.
    pub fn open_in(store: Store) -> Result<Self> {
        let entries = store.list("")?;
        Ok(Self {
            chain: Chain::open(&store, &entries)?,
            pruned: names::file_numbers(&entries, PRUNED).pop().unwrap_or(0),
            store,
        })
    }

    /// As [`Dump::open`], for a reader: there must be an increment.
    pub fn open_existing(place: &str) -> Result<Self> {
        let dump = Self::open(place)?;
        match dump.last() {
            Some(_) => Ok(dump),
            None => Err(no_dump(&dump.store)),
        }
    }

    /// How many increments there are, with the pruned ones.
    pub fn count(&self) -> u64 {
        self.last().map_or(0, |last| last.number)
    }

    pub fn last(&self) -> Option<&Manifest> {
        self.chain.last()
    }

    /// The increment with this number. Unless it is the first, all later manifests are read too.
    pub fn increment(&self, number: u64) -> Result<&Manifest> {
        self.chain.get(&self.store, number)
    }

    /// The newest increments, back to the first of them that `is_oldest` accepts, in their order.
    pub fn back_to(&self, is_oldest: impl Fn(&Manifest) -> bool) -> Result<Vec<&Manifest>> {
        let mut newest = Vec::new();
        for number in (1..=self.count()).rev() {
            let increment = self.chain.get_linked(&self.store, number)?;
            newest.push(increment);
            if is_oldest(increment) {
                break;
            }
        }
        newest.reverse();
        Ok(newest)
    }

    /// The number of the last increment that has been pruned, or 0.
    pub fn pruned(&self) -> u64 {
        self.pruned
    }

    /// The id that the first event of the next increment will get.
    pub fn next_id(&self) -> EventId {
        self.last().map_or(EventId(1), |last| last.next_id)
    }

    /// Refuses a dump of any other source.
    pub fn expect(&self, backend: &str, origin: &str) -> Result<()> {
        let Some(last) = self.last() else {
            return Ok(());
        };
        if last.backend == backend && last.origin == origin {
            return Ok(());
        }
        let url = self.store.url("");
        let message = format!("the dump in {url} belongs to another source or replication");
        let note = format!(
            "it is of {} {}, not of {backend} {origin}",
            last.backend, last.origin
        );
        Err(Error::failed(message)
            .with_note(note)
            .with_help("give each replication a place of its own"))
    }

    /// Starts the next increment, and writes nothing yet. Open the dump again to see it once it is
    /// committed.
    pub fn begin(&self, backend: &str, origin: &str) -> Result<IncrementWriter> {
        self.expect(backend, origin)?;
        let manifest = Manifest {
            number: self.count() + 1,
            backend: backend.to_owned(),
            origin: origin.to_owned(),
            first_id: self.next_id(),
            next_id: self.next_id(),
            position: Position(0),
            meta: serde_json::Value::Null,
            token: txferry_store::unique_word(),
            previous: self.last().map(|last| last.token.clone()),
            root: self.chain.root(&self.store)?,
            events: None,
            blobs: Default::default(),
        };
        Ok(IncrementWriter::new(self.store.clone(), manifest))
    }

    /// The frames that hold events after an id, in order. The first may start earlier. An error is
    /// the last item.
    pub fn frames(&self, after: EventId) -> impl Iterator<Item = Result<Frame>> + Send + '_ {
        let is_wanted = move |end: EventId| end.0.saturating_sub(1) > after.0;
        let (increments, error) = match self.back_to(|it| !is_wanted(it.next_id)) {
            Ok(increments) => (increments, None),
            Err(error) => (Vec::new(), Some(Err(error))),
        };
        let mut frames = increments
            .into_iter()
            .filter(move |increment| is_wanted(increment.next_id))
            .flat_map(|increment| IncrementFrames::new(self, increment))
            .chain(error)
            .filter(move |frame| match frame {
                Ok(frame) => is_wanted(frame.end()),
                Err(_) => true,
            });
        let mut has_failed = false;
        std::iter::from_fn(move || {
            if has_failed {
                return None;
            }
            let frame = frames.next()?;
            has_failed = frame.is_err();
            Some(frame)
        })
    }

    /// Opens a blob of an increment. A blob that the manifest does not list counts as damage.
    pub fn blob(&self, increment: &Manifest, name: &str) -> Result<BlobReader> {
        let Some(digest) = increment.blobs.get(name) else {
            let number = increment.number;
            return Err(damaged(format!(
                "{name:?} is missing from increment {number}"
            )));
        };
        self.file(increment, *digest)
    }

    /// Reads all of an increment, to find damage before anything is done with it.
    pub fn check(&self, increment: &Manifest) -> Result<()> {
        for digest in increment.files() {
            let mut reader = self.file(increment, digest)?;
            io::copy(&mut reader, &mut io::sink()).map_err(failure)?;
        }
        Ok(())
    }

    /// Deletes the events and blobs of the increments up to a number. Their manifests stay, so that
    /// the dump can grow and no number is given twice.
    pub fn prune(&self, through: u64) -> Result<()> {
        if through > self.count() {
            return Err(Error::failed(format!(
                "the dump in {} has no increment {through}",
                self.store.url("")
            )));
        }
        if through > self.pruned {
            self.store.put_new(&names::file(through, PRUNED), b"")?;
        }
        for Entry { name, .. } in self.store.list("")? {
            let is_pruned_folder =
                names::folder_number(&name).is_some_and(|number| number <= through);
            let is_older_record =
                names::file_number(&name, PRUNED).is_some_and(|number| number < through);
            if is_pruned_folder || is_older_record {
                self.store.delete(&name)?;
            }
        }
        Ok(())
    }

    fn file(&self, increment: &Manifest, digest: FileDigest) -> Result<BlobReader> {
        if increment.number <= self.pruned {
            let number = increment.number;
            let url = self.store.url("");
            return Err(Error::failed(format!(
                "increment {number} of the dump in {url} is missing: it has been pruned"
            ))
            .with_help("a target that lacks it needs a new dump, made in an empty place"));
        }
        BlobReader::open(&self.store, &increment.folder(), digest)
    }
}

/// The frames of one increment. Its file is opened when the first is wanted, and an error is the
/// last item.
struct IncrementFrames<'a> {
    dump: &'a Dump,
    increment: &'a Manifest,
    reader: Option<BlobReader>,
    next_id: EventId,
}

impl<'a> IncrementFrames<'a> {
    fn new(dump: &'a Dump, increment: &'a Manifest) -> Self {
        Self {
            dump,
            increment,
            reader: None,
            next_id: increment.first_id,
        }
    }

    fn read(&mut self) -> Result<Frame> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            None => {
                let digest = self.increment.events.ok_or_else(|| self.corrupt())?;
                self.reader.insert(self.dump.file(self.increment, digest)?)
            }
        };
        let frame = frames::read(reader, self.next_id, self.increment.next_id)?;
        frame.ok_or_else(|| self.corrupt())
    }

    fn corrupt(&self) -> Error {
        let url = self.dump.store.url(&self.increment.folder());
        damaged(format!("event {} in {url} is corrupt", self.next_id))
    }
}

impl Iterator for IncrementFrames<'_> {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        if self.next_id >= self.increment.next_id {
            return None;
        }
        let frame = self.read();
        self.next_id = match &frame {
            Ok(frame) => frame.end(),
            Err(_) => self.increment.next_id,
        };
        Some(frame)
    }
}

fn no_dump(store: &Store) -> Error {
    Error::failed(format!(
        "there is no dump in {}: {} is missing",
        store.url(""),
        names::file(1, MANIFEST)
    ))
    .with_help("give the place that `txferry dump --out` wrote to, once that has finished")
}
