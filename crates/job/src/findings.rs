//! What `doctor` collects. A check that fails is a finding, and the others go on.

use txferry_core::{ErrorKind, Result};

use crate::{Finding, Severity};

impl Finding {
    pub fn new(severity: Severity, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            severity,
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, severity: Severity, problem: impl Into<String>, remedy: &str) {
        self.0.push(Finding::new(severity, problem, remedy));
    }

    /// `remedy` serves for an error that has no help of its own.
    pub fn attempt<T>(
        &mut self,
        remedy: &str,
        check: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        match check(self) {
            Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
            Err(error) => self.add(
                Severity::Error,
                error.to_string(),
                error.help().unwrap_or(remedy),
            ),
            Ok(value) => return Ok(Some(value)),
        }
        Ok(None)
    }

    /// Adds what a check has found, or else its failure.
    pub fn check(&mut self, remedy: &str, outcome: Result<Vec<Finding>>) -> Result<()> {
        self.attempt(remedy, |all| outcome.map(|findings| all.0.extend(findings)))
            .map(drop)
    }
}
