//! The flags that only Hive has, beside `--target-db`.

use clap::Args;
use txferry_core::{Error, Result};
use txferry_hive::Hive;

#[derive(Args, Clone, Default, PartialEq)]
pub struct HiveCopy {
    /// Start again from a bootstrap, which replaces every table that was copied
    #[arg(long, help_heading = "Hive")]
    bootstrap: bool,
    /// How many files to copy at once [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256), help_heading = "Hive")]
    copy_threads: Option<u16>,
    /// Copy at most so much a second (500kB, 20MB, 1GiB)
    #[arg(long, value_name = "SIZE", value_parser = rate, help_heading = "Hive")]
    max_bandwidth: Option<u64>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct HiveRun {
    #[command(flatten)]
    copy: HiveCopy,
    /// Hand a table's files to Hadoop's DistCp when they come to more than this (10GB)
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Hive")]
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
    fn apply(&self, hive: &mut Hive);

    fn expect_none(&self) -> Result<()> {
        let refusal = || {
            Error::usage("a flag that is only for Hive was given")
                .with_help("--help lists them under Hive")
        };
        (*self == Self::default()).then_some(()).ok_or_else(refusal)
    }
}

impl HiveFlags for () {
    fn apply(&self, _: &mut Hive) {}
}

impl HiveFlags for HiveCopy {
    fn apply(&self, hive: &mut Hive) {
        (hive.bootstrap, hive.copy.max_bytes_per_second) = (self.bootstrap, self.max_bandwidth);
        hive.copy.threads = self.copy_threads.map_or(hive.copy.threads, usize::from);
    }
}

impl HiveFlags for HiveRun {
    fn apply(&self, hive: &mut Hive) {
        self.copy.apply(hive);
        hive.copy.distcp_above_bytes = self.distcp_above;
        if let Some(words) = &self.distcp_command {
            hive.copy.distcp_command = words.split_whitespace().map(str::to_owned).collect();
        }
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = unit
        .strip_suffix('i')
        .map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|other| *other == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|bytes| (0.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("write a size such as 500kB, 20MB or 1GiB")
}

fn rate(text: &str) -> Result<u64, &'static str> {
    size(text.strip_suffix("/s").unwrap_or(text))
        .and_then(|bytes| (bytes > 0).then_some(bytes).ok_or("write more than 0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(
            ["7", "1.5kB", "2 MiB", "1g"].map(size),
            [7, 1500, 2 << 20, 1_000_000_000].map(Ok)
        );
        assert_eq!(rate("3MB/s"), Ok(3_000_000));
        assert!(
            ["", "-1", "0", "5 parsecs", "inf", "1e30"]
                .map(rate)
                .iter()
                .all(Result::is_err)
        );
    }
}
