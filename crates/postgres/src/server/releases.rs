//! Minor releases of PostgreSQL with known faults in logical decoding, from its release notes.

use txferry_job::{Finding, Severity};

/// What can happen, and for each major version from 14 on the first minor release that is rid of
/// it.
const FAULTS: [(&str, [u32; 5]); 3] = [
    (
        "can lose or corrupt changes after DDL that takes a weak lock, or after a slot is advanced",
        [18, 13, 9, 5, 0],
    ),
    (
        "can wait for ever after a crash that left a WAL record half written",
        [19, 14, 10, 6, 0],
    ),
    (
        "can crash when a session decodes again after an error",
        [0, 15, 11, 7, 1],
    ),
];

/// `version` is the source's `server_version_num`.
pub fn known_faults(version: u32) -> Option<Finding> {
    let (major, minor) = (version / 10000, version % 10000);
    let place = major.checked_sub(14)? as usize;
    let fixed = FAULTS
        .iter()
        .filter_map(|(fault, fixed_in)| Some((*fault, *fixed_in.get(place)?)));
    let (faults, fixed_in): (Vec<&str>, Vec<u32>) =
        fixed.filter(|(_, fixed_in)| minor < *fixed_in).unzip();
    let remedy = format!(
        "update the source to {major}.{} or later, which takes only a restart",
        fixed_in.iter().max()?
    );
    let problem = format!(
        "the source is PostgreSQL {major}.{minor}, whose logical decoding {}",
        faults.join(", and ")
    );
    Some(Finding::new(Severity::Warning, problem, remedy))
}

#[cfg(test)]
mod tests {
    use super::known_faults;

    #[test]
    fn a_release_is_named_until_its_last_fix() {
        let old = known_faults(150_012).unwrap();
        assert!(
            old.problem.contains("15.12")
                && old.problem.contains("can lose")
                && old.remedy.contains("15.15")
        );
        assert!(!known_faults(150_013).unwrap().problem.contains("can lose"));
        assert!(known_faults(180_000).unwrap().remedy.contains("18.1"));
        for sound in [140_019, 150_015, 160_011, 170_007, 180_001, 190_000] {
            assert_eq!(known_faults(sound), None);
        }
    }
}
