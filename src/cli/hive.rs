//! The flags that only Hive has, beside `--target-db`.

use clap::Args;
use txferry_core::{Error, Result};
use txferry_hive::Hive;

use super::values;

#[derive(Args, Clone, Default, PartialEq)]
pub struct HiveCopy {
    /// Start again from a bootstrap, which replaces every table that was copied
    #[arg(long, help_heading = "Hive")]
    bootstrap: bool,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct HiveLoad {
    #[command(flatten)]
    copy: HiveCopy,
    /// Put external data that lies under OLD under the URL NEW; can be repeated, and is remembered
    #[arg(long, value_name = "OLD=NEW", value_parser = values::location_pair, help_heading = "Hive")]
    map_location: Vec<(String, String)>,
    /// Leave modes, owners, ACLs and grants to the target; remembered
    #[arg(long, help_heading = "Hive")]
    no_permissions: bool,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct HiveRun {
    #[command(flatten)]
    load: HiveLoad,
    /// Hand a table's files to Hadoop's DistCp when they come to more than this (10GB)
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Hive")]
    distcp_above: Option<u64>,
    /// DistCp's program and first arguments, split at spaces [default: hadoop distcp]
    #[arg(
        long,
        value_name = "WORDS",
        allow_hyphen_values = true,
        help_heading = "Hive"
    )]
    distcp_command: Option<String>,
}

/// The Hive flags of one command.
pub trait HiveFlags: Default + PartialEq {
    /// Gives the back end the settings that these flags hold.
    fn apply(&self, hive: &mut Hive);

    /// Fails if any of the flags was given.
    fn expect_none(&self) -> Result<()> {
        if *self != Self::default() {
            return Err(Error::usage("a flag that is only for Hive was given")
                .with_help("--help lists them under Hive"));
        }
        Ok(())
    }
}

impl HiveFlags for () {
    fn apply(&self, _: &mut Hive) {}
}

impl HiveFlags for HiveCopy {
    fn apply(&self, hive: &mut Hive) {
        hive.bootstrap = self.bootstrap;
    }
}

impl HiveFlags for HiveLoad {
    fn apply(&self, hive: &mut Hive) {
        self.copy.apply(hive);
        hive.locations.clone_from(&self.map_location);
        hive.no_permissions = self.no_permissions;
    }
}

impl HiveFlags for HiveRun {
    fn apply(&self, hive: &mut Hive) {
        self.load.apply(hive);
        hive.copy.distcp_above_bytes = self.distcp_above;
        if let Some(words) = &self.distcp_command {
            hive.copy.distcp_command = words.split_whitespace().map(str::to_owned).collect();
        }
    }
}
