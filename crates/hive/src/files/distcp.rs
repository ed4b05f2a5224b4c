//! Hands large copies to Hadoop's DistCp, which spreads them over a cluster.
//!
//! DistCp puts all that it is given into one folder, so a job takes files and whole folders whose
//! names differ. It copies them to a hidden folder of their table. Each file is then checked and
//! moved to its place. Whatever is not found there as listed is copied by txferry itself, so DistCp
//! can make a copy faster but never wrong.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use txferry_core::{Error, Result, Stop};
use txferry_store::{Store, failure};

use super::listing::file_of;
use super::plan::Transfer;
use super::{Files, location};

const WORK_FOLDER: &str = ".distcp-txferry";
const MAX_TRIES: u32 = 3;
/// DistCp would take a path with one of these for a pattern, or for two lines of its list.
const SPECIAL: [char; 9] = ['*', '?', '[', ']', '{', '}', '\\', '\n', '\r'];

/// One run of DistCp, for one table.
#[derive(Default)]
struct DistCpJob<'a> {
    /// The URLs of the files and folders to copy.
    sources: Vec<String>,
    /// Each with the path at which DistCp leaves it in the work folder.
    transfers: Vec<(String, Transfer<'a>)>,
}

/// Runs each job that is over the user's size, and returns the transfers that are still to be made.
pub(super) fn copy_large<'a>(files: &Files, all: Vec<Transfer<'a>>) -> Result<Vec<Transfer<'a>>> {
    let Some(threshold) = files.options.distcp_above_bytes else {
        return Ok(all);
    };
    let mut left = Vec::new();
    for ((home, _), job) in group_into_jobs(all, &mut left) {
        let bytes: u64 = job.transfers.iter().filter_map(|it| it.1.file.size).sum();
        if bytes <= threshold {
            left.extend(job.transfers.into_iter().map(|(_, transfer)| transfer));
            continue;
        }
        let store = files.open(home)?;
        run_with_retries(files, &job, &store)?;
        let placements = files.in_parallel(&job.transfers, |(landed, transfer)| {
            move_into_place(files, &store, landed, transfer)
        })?;
        store.delete(WORK_FOLDER)?;
        let placed = placements.iter().filter(|it| **it == Placement::Placed);
        let total = placements.len();
        tracing::info!("DistCp has copied {} of {total} files", placed.count());
        for ((_, transfer), placement) in job.transfers.into_iter().zip(placements) {
            if placement == Placement::NotUsable {
                left.push(transfer);
            }
        }
    }
    Ok(left)
}

/// Sorts transfers into jobs, by their table's folder and a number. The second file or folder of
/// one name goes to a table's second job, and so on. What DistCp cannot take goes to `left`.
fn group_into_jobs<'a>(
    all: Vec<Transfer<'a>>,
    left: &mut Vec<Transfer<'a>>,
) -> BTreeMap<(&'a str, usize), DistCpJob<'a>> {
    let partial = partly_wanted_folders(&all);
    let mut jobs: BTreeMap<_, DistCpJob<'a>> = BTreeMap::new();
    let mut uses_of_name: HashMap<(&str, String), usize> = HashMap::new();
    let mut job_of_unit: HashMap<(usize, &str), usize> = HashMap::new();
    for transfer in all {
        let home = transfer.sync.home.as_str();
        let path = transfer.file.name.as_str();
        // The unit is the topmost folder that can be copied whole, or else the file itself.
        let unit = folders_above(path)
            .find(|folder| !partial.contains(&(transfer.sync_index, *folder)))
            .unwrap_or(path);
        let url = location::descend(&transfer.sync.source.location, unit);
        if url.contains(SPECIAL) || transfer.may_be_there || transfer.file.content.is_some() {
            left.push(transfer);
            continue;
        }
        let unit_name = location::parts(&url).last().unwrap_or_default().to_owned();
        let landed = location::descend(&unit_name, path[unit.len()..].trim_start_matches('/'));
        let number = match job_of_unit.get(&(transfer.sync_index, unit)) {
            Some(number) => *number,
            None => {
                let uses = uses_of_name.entry((home, unit_name)).or_default();
                *uses += 1;
                job_of_unit.insert((transfer.sync_index, unit), *uses);
                jobs.entry((home, *uses)).or_default().sources.push(url);
                *uses
            }
        };
        let job = jobs.entry((home, number)).or_default();
        job.transfers.push((landed, transfer));
    }
    jobs
}

/// The source's folders that also hold files which are not to be copied, each with the index of its
/// sync.
fn partly_wanted_folders<'a>(transfers: &[Transfer<'a>]) -> BTreeSet<(usize, &'a str)> {
    let mut syncs = BTreeMap::new();
    let mut wanted = BTreeSet::new();
    for transfer in transfers {
        syncs.insert(transfer.sync_index, transfer.sync);
        wanted.insert((transfer.sync_index, transfer.file.name.as_str()));
    }
    let mut partial = BTreeSet::new();
    for (index, sync) in syncs {
        for file in &sync.source.files {
            if !file.is_folder() && !wanted.contains(&(index, &file.name)) {
                partial.extend(folders_above(&file.name).map(|folder| (index, folder)));
            }
        }
        // Two kinds of listing leave files out: a transactional table's has no uncommitted writes,
        // and a function's has only its one file.
        if sync.writes.is_some() || sync.source.files.len() == 1 {
            partial.insert((index, ""));
        }
    }
    partial
}

/// The folders that a path lies in, from the top one, which is `""`.
fn folders_above(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once("").chain(location::parents(path))
}

/// Fills the work folder. It is left out if the source's files have changed, which txferry's own
/// copy will then notice.
fn run_with_retries(files: &Files, job: &DistCpJob<'_>, home: &Store) -> Result<()> {
    let mut attempt = 1;
    loop {
        home.delete(WORK_FOLDER)?;
        home.make_folder(WORK_FOLDER)?;
        let Exit::Failed(error) = run(files, &job.sources, home)? else {
            return Ok(());
        };
        let are_as_listed = files.in_parallel(&job.transfers, |(_, transfer)| {
            files.is_as_listed(transfer.sync.source, transfer.file)
        })?;
        if are_as_listed.contains(&false) {
            return home.delete(WORK_FOLDER);
        }
        if attempt == MAX_TRIES {
            home.delete(WORK_FOLDER)?;
            return Err(error.with_note(format!(
                "it was tried {MAX_TRIES} times; no transaction was committed"
            )));
        }
        tracing::warn!("{error}; trying again");
        files.stop.sleep(Duration::from_millis(250) * attempt)?;
        attempt += 1;
    }
}

/// What became of a file that DistCp was to copy.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Placement {
    Placed,
    /// It is missing or has the wrong size, or its source has changed.
    NotUsable,
}

fn move_into_place(
    files: &Files,
    home: &Store,
    landed: &str,
    transfer: &Transfer<'_>,
) -> Result<Placement> {
    let Transfer { sync, file, to, .. } = transfer;
    let landed = format!("{WORK_FOLDER}/{landed}");
    let copy = home.stat(&landed)?.map(file_of);
    if copy.is_some_and(|copy| copy.size == file.size)
        && let Some(to) = location::within(&sync.target.url(to), &sync.home)
        && files.is_as_listed(sync.source, file)?
    {
        let bytes = file.size.unwrap_or(0);
        files.monitor.update(|now| now.done += bytes);
        if let Some(wanted) = sync.access(&file.access) {
            files.give_access(home, &landed, None, wanted)?;
        }
        home.rename(&landed, &to)?;
        return Ok(Placement::Placed);
    }
    Ok(Placement::NotUsable)
}

/// How DistCp ended, once it had been started.
enum Exit {
    Succeeded,
    Failed(Error),
}

/// Runs DistCp once. No shell is involved, and the sources are passed in a file.
fn run(files: &Files, sources: &[String], home: &Store) -> Result<Exit> {
    const HELP: &str =
        "mend DistCp or --distcp-command, or leave out --distcp-above to copy on this machine";
    let mut list = tempfile::NamedTempFile::new().map_err(failure)?;
    let mut output = tempfile::tempfile().map_err(failure)?;
    let lines = sources.join("\n") + "\n";
    list.write_all(lines.as_bytes()).map_err(failure)?;
    let Some((program, words)) = files.options.distcp_command.split_first() else {
        return Err(Error::usage("--distcp-command is empty"));
    };
    let mut command = Command::new(program);
    command.args(words);
    if home.keeps_times() {
        command.arg("-pt");
    }
    if let Some(rate) = files.limits.max_bytes_per_second {
        // DistCp's limit is for each of its maps, in whole megabytes.
        let megabytes = (rate >> 20).max(1);
        let maps = megabytes.min(20);
        command.args(["-m", &maps.to_string()]);
        command.args(["-bandwidth", &(megabytes / maps).to_string()]);
    }
    command
        .args(["-f", &format!("file://{}", list.path().display())])
        .arg(home.url(WORK_FOLDER))
        .stdin(Stdio::null())
        .stdout(output.try_clone().map_err(failure)?)
        .stderr(output.try_clone().map_err(failure)?);
    let child = command.spawn().map_err(|error| {
        Error::failed(format!("cannot start {program}: {error}")).with_help(HELP)
    })?;
    tracing::info!(
        "DistCp is copying {} files and folders into {}",
        sources.len(),
        home.url("")
    );
    let status = wait_or_kill(child, &files.stop)?;
    if status.success() {
        return Ok(Exit::Succeeded);
    }
    let reason = last_message(&mut output).map_err(failure)?;
    let error = Error::failed(format!("DistCp failed ({status}): {reason}"));
    Ok(Exit::Failed(error.with_help(HELP)))
}

fn wait_or_kill(mut child: Child, stop: &Stop) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait().map_err(failure)? {
            return Ok(status);
        }
        if let Err(stopped) = stop.sleep(Duration::from_millis(50)) {
            if child.kill().is_ok() {
                let _ = child.wait();
            }
            return Err(stopped);
        }
    }
}

/// The last line of the output that is not indented, as the lines of a Java stack trace are.
fn last_message(output: &mut std::fs::File) -> io::Result<String> {
    const TAIL_BYTES: u64 = 16 << 10;
    let length = output.stream_position()?;
    output.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES)))?;
    let mut tail = Vec::new();
    output.read_to_end(&mut tail)?;
    let tail = String::from_utf8_lossy(&tail);
    let line = tail
        .lines()
        .rfind(|line| !line.is_empty() && !line.starts_with(['\t', ' ']));
    Ok(line.unwrap_or_default().to_owned())
}
