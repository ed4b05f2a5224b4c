//! Minor releases of PostgreSQL with known faults in logical decoding, from its release notes.

use txferry_job::{Finding, Severity};

const OLDEST_MAJOR: u32 = 14;

struct DecodingFault {
    /// Completes the sentence "logical decoding …".
    effect: &'static str,
    /// For each major version from [`OLDEST_MAJOR`] on, the first minor release without the fault.
    fixed_in: [u32; 5],
}

const FAULTS: [DecodingFault; 3] = [
    DecodingFault {
        effect: "can lose or corrupt changes after DDL that takes a weak lock, or after a slot is \
                 advanced",
        fixed_in: [18, 13, 9, 5, 0],
    },
    DecodingFault {
        effect: "can wait for ever after a crash that left a WAL record half written",
        fixed_in: [19, 14, 10, 6, 0],
    },
    DecodingFault {
        effect: "can crash when a session decodes again after an error",
        fixed_in: [0, 15, 11, 7, 1],
    },
];

/// A warning if the source's release has known faults. `version` is its `server_version_num`.
pub fn known_faults(version: u32) -> Option<Finding> {
    let major = version / 10000;
    let minor = version % 10000;
    let index = major.checked_sub(OLDEST_MAJOR)? as usize;
    let mut effects = Vec::new();
    let mut last_fix = 0;
    for fault in &FAULTS {
        if let Some(&fixed_in) = fault.fixed_in.get(index)
            && minor < fixed_in
        {
            effects.push(fault.effect);
            last_fix = last_fix.max(fixed_in);
        }
    }
    if effects.is_empty() {
        return None;
    }
    let problem = format!(
        "the source is PostgreSQL {major}.{minor}, whose logical decoding {}",
        effects.join(", and ")
    );
    let remedy =
        format!("update the source to {major}.{last_fix} or later, which takes only a restart");
    Some(Finding::new(Severity::Warning, problem, remedy))
}

#[cfg(test)]
mod tests {
    use super::known_faults;

    #[test]
    fn a_release_is_named_until_its_last_fix() {
        let old = known_faults(150_012).unwrap();
        assert!(old.problem.contains("15.12"));
        assert!(old.problem.contains("can lose"));
        assert!(old.remedy.contains("15.15"));
        assert!(!known_faults(150_013).unwrap().problem.contains("can lose"));
        assert!(known_faults(180_000).unwrap().remedy.contains("18.1"));
        for sound in [140_019, 150_015, 160_011, 170_007, 180_001, 190_000] {
            assert_eq!(known_faults(sound), None);
        }
    }
}
