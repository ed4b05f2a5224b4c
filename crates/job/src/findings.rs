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

/// The findings so far, in the order in which they were made.
#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, severity: Severity, problem: impl Into<String>, remedy: &str) {
        self.0.push(Finding::new(severity, problem, remedy));
    }

    /// Runs a check. If it fails, its error becomes a finding and `None` is returned. `remedy`
    /// serves for an error that has no help of its own.
    pub fn attempt<T>(
        &mut self,
        remedy: &str,
        check: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        match check(self) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == ErrorKind::Stopped => Err(error),
            Err(error) => {
                let remedy = error.help().unwrap_or(remedy);
                self.add(Severity::Error, error.to_string(), remedy);
                Ok(None)
            }
        }
    }

    /// Adds what a check has found, or else its failure.
    pub fn check(&mut self, remedy: &str, outcome: Result<Vec<Finding>>) -> Result<()> {
        if let Some(findings) = self.attempt(remedy, |_| outcome)? {
            self.0.extend(findings);
        }
        Ok(())
    }
}
