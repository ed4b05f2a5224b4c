//! Hands large copies to Hadoop's DistCp, which spreads them over a cluster.
//!
//! DistCp puts all that it is given into one folder, so a job takes files and whole folders whose
//! names differ. It copies them to a hidden folder of their table. Each file is then checked and
//! moved to its place. Whatever is not found there as listed is copied here, so DistCp can make a
//! copy faster but never wrong.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use txferry_core::{Error, Result};
use txferry_store::{Store, failure};

use super::sync::{Task, Transfer};
use super::{Files, file_of, location};

const WORK_FOLDER: &str = ".distcp-txferry";
const MAX_TRIES: u32 = 3;

#[derive(Default)]
struct Round<'a> {
    sources: Vec<String>,
    /// Each with the name under which DistCp leaves it.
    transfers: Vec<(String, Transfer<'a>)>,
}

/// Copies each round that is over the user's size, and gives back the other transfers.
pub(super) fn take_share<'a>(
    files: &Files,
    tasks: &[Task<'_>],
    all: Vec<Transfer<'a>>,
) -> Result<Vec<Transfer<'a>>> {
    let Some(threshold) = files.options.distcp_above_bytes else {
        return Ok(all);
    };
    let mut left = Vec::new();
    for ((home, _), round) in rounds(tasks, all, &mut left) {
        if round
            .transfers
            .iter()
            .filter_map(|(_, transfer)| transfer.file.size)
            .sum::<u64>()
            <= threshold
        {
            left.extend(round.transfers.into_iter().map(|(_, transfer)| transfer));
            continue;
        }
        let store = files.open(home)?;
        let is_sound =
            |(_, it): &(String, Transfer<'_>)| files.is_as_listed(tasks[it.task].source, it.file);
        for attempt in 1.. {
            store.delete(WORK_FOLDER)?;
            store.make_folder(WORK_FOLDER)?;
            let Some(failed) = run(files, &round.sources, &store)? else {
                break;
            };
            if files
                .in_parallel(&round.transfers, is_sound)?
                .contains(&false)
            {
                // The source has moved on, which the copies here will notice.
                store.delete(WORK_FOLDER)?;
                break;
            }
            if attempt == MAX_TRIES {
                store.delete(WORK_FOLDER)?;
                return Err(failed.with_note(format!(
                    "it was tried {MAX_TRIES} times; no transaction was committed"
                )));
            }
            tracing::warn!("{failed}; trying again");
            files.stop.sleep(Duration::from_millis(250) * attempt)?;
        }
        let placed = files.in_parallel(&round.transfers, |it @ (name, transfer)| {
            let (name, file) = (format!("{WORK_FOLDER}/{name}"), transfer.file);
            let to = location::within(&tasks[transfer.task].target.url(&transfer.to), home);
            let has_arrived = store
                .stat(&name)?
                .map(file_of)
                .is_some_and(|found| found.size == file.size);
            let Some(to) = to.filter(|_| has_arrived) else {
                return Ok(false);
            };
            if !is_sound(it)? {
                return Ok(false);
            }
            files
                .monitor
                .update(|now| now.done += file.size.unwrap_or(0));
            store.rename(&name, &to).map(|()| true)
        })?;
        store.delete(WORK_FOLDER)?;
        tracing::info!(
            "DistCp has copied {} of {} files",
            placed.iter().filter(|it| **it).count(),
            placed.len()
        );
        left.extend(
            round
                .transfers
                .into_iter()
                .zip(placed)
                .filter(|it| !it.1)
                .map(|it| it.0.1),
        );
    }
    Ok(left)
}

/// By table and number. What DistCp would take for a pattern, or for two lines, is `left`.
fn rounds<'t, 'a>(
    tasks: &'t [Task<'_>],
    all: Vec<Transfer<'a>>,
    left: &mut Vec<Transfer<'a>>,
) -> BTreeMap<(&'t str, usize), Round<'a>> {
    let wanted: BTreeSet<(usize, &str)> = all
        .iter()
        .map(|it| (it.task, it.file.name.as_str()))
        .collect();
    let mut partial = BTreeSet::new();
    for (index, task) in tasks.iter().enumerate() {
        let others = task
            .source
            .files
            .iter()
            .filter(|it| it.size.is_some() && !wanted.contains(&(index, &it.name)));
        partial.extend(
            others
                .flat_map(|file| parents(&file.name))
                .map(|folder| (index, folder)),
        );
        // Uncommitted writes lie beside the listed ones, and a function's file among strangers.
        let is_shared = task.writes.is_some() || task.source.files.len() == 1;
        partial.extend(is_shared.then_some((index, "")));
    }
    let (mut rounds, mut uses, mut numbers) =
        (BTreeMap::<_, Round>::new(), HashMap::new(), HashMap::new());
    for transfer in all {
        let (task, name) = (&tasks[transfer.task], transfer.file.name.as_str());
        let unit = parents(name)
            .find(|folder| !partial.contains(&(transfer.task, *folder)))
            .unwrap_or(name);
        let source = location::join(&task.source.location, unit)
            .trim_end_matches('/')
            .to_owned();
        if source.contains(['*', '?', '[', ']', '{', '}', '\\', '\n', '\r']) {
            left.push(transfer);
            continue;
        }
        let last = location::parts(&source)
            .last()
            .unwrap_or_default()
            .to_owned();
        let number = *numbers.entry((transfer.task, unit)).or_insert_with(|| {
            let used: &mut usize = uses.entry((&task.home, last.clone())).or_default();
            *used += 1;
            rounds
                .entry((task.home.as_str(), *used))
                .or_default()
                .sources
                .push(source);
            *used
        });
        let landed = location::join(&last, name[unit.len()..].trim_start_matches('/'))
            .trim_end_matches('/')
            .to_owned();
        rounds
            .entry((&task.home, number))
            .or_default()
            .transfers
            .push((landed, transfer));
    }
    rounds
}

/// The folders that a name lies in, from the top, which is `""`.
fn parents(name: &str) -> impl Iterator<Item = &str> {
    [""].into_iter()
        .chain(name.match_indices('/').map(|(end, _)| &name[..end]))
}

/// Gives the error if DistCp ran and failed. No shell is involved, and the sources go in a file.
fn run(files: &Files, sources: &[String], home: &Store) -> Result<Option<Error>> {
    let (mut list, mut output) = (
        tempfile::NamedTempFile::new().map_err(failure)?,
        tempfile::tempfile().map_err(failure)?,
    );
    list.write_all((sources.join("\n") + "\n").as_bytes())
        .map_err(failure)?;
    let (program, words) = files
        .options
        .distcp_command
        .split_first()
        .ok_or_else(|| Error::usage("--distcp-command is empty"))?;
    let mut command = Command::new(program);
    command
        .args(words)
        .args(home.keeps_times().then_some("-pt"));
    if let Some(rate) = files.options.max_bytes_per_second {
        // DistCp's limit is for each of its maps, in whole megabytes.
        let (megabytes, maps) = ((rate >> 20).max(1), (rate >> 20).clamp(1, 20));
        command.args([
            "-m",
            &maps.to_string(),
            "-bandwidth",
            &(megabytes / maps).to_string(),
        ]);
    }
    command
        .arg("-f")
        .arg(format!("file://{}", list.path().display()))
        .arg(home.url(WORK_FOLDER));
    command
        .stdin(Stdio::null())
        .stdout(output.try_clone().map_err(failure)?)
        .stderr(output.try_clone().map_err(failure)?);
    let help =
        "mend DistCp or --distcp-command, or leave out --distcp-above to copy on this machine";
    let mut child = command.spawn().map_err(|error| {
        Error::failed(format!("cannot start {program}: {error}")).with_help(help)
    })?;
    tracing::info!(
        "DistCp is copying {} files and folders into {}",
        sources.len(),
        home.url("")
    );
    let status = loop {
        if let Some(status) = child.try_wait().map_err(failure)? {
            break status;
        }
        if let Err(stopped) = files.stop.sleep(Duration::from_millis(50)) {
            let _ = child.kill().and_then(|()| child.wait());
            return Err(stopped);
        }
    };
    let (length, mut tail) = (output.stream_position().map_err(failure)?, Vec::new());
    let start = std::io::SeekFrom::Start(length.saturating_sub(16 << 10));
    output
        .seek(start)
        .and_then(|_| output.read_to_end(&mut tail))
        .map_err(failure)?;
    let tail = String::from_utf8_lossy(&tail);
    let reason = tail
        .lines()
        .rfind(|line| !line.is_empty() && !line.starts_with(['\t', ' ']))
        .unwrap_or_default();
    Ok((!status.success())
        .then(|| Error::failed(format!("DistCp failed ({status}): {reason}")).with_help(help)))
}
