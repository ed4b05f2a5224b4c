//! The flags of the commands that end a replication, or a part of one. The doc comments on flags are
//! the help that users read.

use std::time::Duration;

use clap::Args;

use super::args::{DatabaseArg, Identity, Mapping, ServerArgs, SourceArg, TargetArg};
use super::values;

#[derive(Args)]
pub struct SkipArgs {
    /// A table or any other object, as the error names it
    pub object: String,
    /// The source, which a target that is fed by a dump does not need
    #[arg(long, value_name = "URL")]
    pub from: Option<String>,
    #[command(flatten)]
    pub target: TargetArg,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    #[command(flatten)]
    pub server: ServerArgs,
    #[command(flatten)]
    pub database: DatabaseArg,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct CutoverArgs {
    #[command(flatten)]
    pub source: SourceArg,
    /// The target; without it, --undo leaves comparing the target to the next run
    #[arg(long, value_name = "URL", required_unless_present = "undo")]
    pub to: Option<String>,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    #[command(flatten)]
    pub server: ServerArgs,
    /// Give up, and let the source take writes again, if the whole cutover takes longer than this
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = values::duration)]
    pub timeout: Duration,
    /// Go ahead although some objects are skipped
    #[arg(long)]
    pub allow_skipped: bool,
    /// Leave a replication of the same name from the target to the source, as a way back
    #[arg(long)]
    pub reverse: bool,
    /// A shell command to run just before writes are blocked, such as a pooler's PAUSE
    #[arg(long, value_name = "COMMAND")]
    pub before_block: Option<String>,
    /// A shell command to run once the target is ready
    #[arg(long, value_name = "COMMAND")]
    pub on_success: Option<String>,
    /// A shell command to run after a failure, once the source takes writes again
    #[arg(long, value_name = "COMMAND")]
    pub on_failure: Option<String>,
    /// Say what would be done, and estimate the block; change nothing
    #[arg(long, conflicts_with = "undo")]
    pub dry_run: bool,
    /// Let the source take writes again
    #[arg(long)]
    pub undo: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct DropArgs {
    /// The source; leave it out to tidy the target alone
    #[arg(long, value_name = "URL", required_unless_present = "to")]
    pub from: Option<String>,
    /// The target; leave it out to tidy the source alone
    #[arg(long, value_name = "URL")]
    pub to: Option<String>,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub mapping: Mapping,
    #[command(flatten)]
    pub server: ServerArgs,
    #[command(flatten)]
    pub database: DatabaseArg,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
}
