//! A dump's manifests, read from the newest back as they are needed.
//!
//! A manifest is handed over only once it is known to belong with the last one: each later one
//! names the one before it, or it is the first and the last names it as the root.

use std::sync::OnceLock;

use txferry_core::{Error, Result};
use txferry_store::{Entry, Store};

use crate::error::damaged;
use crate::manifest::Manifest;
use crate::names::{self, MANIFEST};

#[derive(Clone, Debug)]
pub(crate) struct Chain {
    /// A place for each increment. Those that are filled follow one another up to the last.
    linked: Vec<OnceLock<Box<Manifest>>>,
    first: OnceLock<Box<Manifest>>,
}

impl Chain {
    /// Checks that no number is missing, and reads the last two manifests.
    pub fn open(store: &Store, entries: &[Entry]) -> Result<Self> {
        let numbers = names::file_numbers(entries, MANIFEST);
        if let Some((missing, _)) = (1..).zip(&numbers).find(|(due, found)| due != *found) {
            return Err(gap(store, missing));
        }
        let chain = Self {
            linked: vec![OnceLock::new(); numbers.len()],
            first: OnceLock::new(),
        };
        for number in numbers.iter().rev().take(2) {
            chain.get_linked(store, *number)?;
        }
        Ok(chain)
    }

    pub fn last(&self) -> Option<&Manifest> {
        Some(self.linked.last()?.get()?)
    }

    /// The token of the first increment, if there is one.
    pub fn root(&self, store: &Store) -> Result<Option<String>> {
        Ok(match self.last().map(|last| &last.root) {
            None => None,
            Some(None) => Some(self.get(store, 1)?.token.clone()),
            Some(root) => root.clone(),
        })
    }

    pub fn get(&self, store: &Store, number: u64) -> Result<&Manifest> {
        let root = self.last().and_then(|last| last.root.as_ref());
        let Some(root) = root.filter(|_| number == 1 && self.known(1).is_none()) else {
            return self.get_linked(store, number);
        };
        if let Some(first) = self.first.get() {
            return Ok(first);
        }
        let first = Manifest::read(store, 1)?;
        if first.token != *root || !first.follows(None) {
            return Err(stranger(store, self.linked.len() as u64));
        }
        Ok(self.first.get_or_init(|| first.into()))
    }

    /// Reads back from the oldest manifest that is known.
    pub fn get_linked(&self, store: &Store, number: u64) -> Result<&Manifest> {
        let count = self.linked.len() as u64;
        let is_unknown = |later: &u64| *later > 0 && self.known(*later).is_none();
        let newest_unknown = (number..=count).take_while(is_unknown).last();
        for next in (number..=newest_unknown.unwrap_or(0))
            .rev()
            .take_while(|it| *it > 0)
        {
            let manifest = Manifest::read(store, next)?;
            if manifest.number != next || (next == 1 && !manifest.follows(None)) {
                return Err(stranger(store, next));
            }
            let later = self.known(next + 1);
            if later.is_some_and(|later| !later.follows(Some(&manifest))) {
                return Err(stranger(store, next + 1));
            }
            self.linked[next as usize - 1].get_or_init(|| manifest.into());
        }
        self.known(number).ok_or_else(|| gap(store, number))
    }

    fn known(&self, number: u64) -> Option<&Manifest> {
        Some(self.linked.get(number.checked_sub(1)? as usize)?.get()?)
    }
}

fn gap(store: &Store, number: u64) -> Error {
    let url = store.url(&names::file(number, MANIFEST));
    damaged(format!("there is a gap: {url} is missing"))
}

fn stranger(store: &Store, number: u64) -> Error {
    let url = store.url(&names::file(number, MANIFEST));
    damaged(format!(
        "{url} belongs to another dump than an increment before it"
    ))
}
