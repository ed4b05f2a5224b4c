//! Waiting for S3's answers, and saying what its errors mean.

use std::io::{self, ErrorKind};

use object_store::client::HttpError;
use txferry_core::Error;

use crate::remote::{PATIENCE, wait};

/// Waits for a request to end.
pub(super) fn call<T>(request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
    wait(PATIENCE, request)?.map_err(convert)
}

/// Gives an error the kind that says whether to try again, and help where there is some.
///
/// `object_store` shows the HTTP status and S3's error code only in its error's text.
pub(super) fn convert(error: object_store::Error) -> io::Error {
    use object_store::Error as S3Error;
    let text = error.to_string();
    // An answer's body can quote the request, with its session token, so only its code is passed
    // on.
    let (summary, body) = text.split_once('<').unwrap_or((&text, ""));
    let code = code_in(body).unwrap_or_default();
    if code == "NoSuchBucket" {
        return refusal("the bucket does not exist", "create it, or correct the URL");
    }
    match error {
        S3Error::NotFound { .. } => return io::Error::new(ErrorKind::NotFound, "no such object"),
        S3Error::AlreadyExists { .. } | S3Error::Precondition { .. } => {
            return ErrorKind::AlreadyExists.into();
        }
        _ => {}
    }
    if let Some(cause) = network_failure(&error) {
        let message = format!("cannot reach S3: {cause}");
        return io::Error::new(ErrorKind::ConnectionAborted, message);
    }
    let with_code = |words: &str| format!("{} {code}", words.trim_end()).trim_end().to_owned();
    let status_starts_with = |digits| summary.contains(&format!("status code: {digits}"));
    if status_starts_with("5") || status_starts_with("429") {
        return io::Error::new(ErrorKind::ConnectionAborted, with_code(summary));
    }
    if status_starts_with("403") || status_starts_with("401") {
        return refusal(
            &with_code("S3 denied access"),
            "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and the bucket's policy",
        );
    }
    io::Error::other(with_code(summary))
}

/// The content of `<Code>` in the XML of an answer.
fn code_in(body: &str) -> Option<&str> {
    let (_, rest) = body.split_once("Code>")?;
    rest.split('<').next()
}

/// If the request got no answer, the deepest cause of that.
fn network_failure(error: &object_store::Error) -> Option<String> {
    let error: &dyn std::error::Error = error;
    let causes: Vec<_> = std::iter::successors(Some(error), |error| error.source()).collect();
    if !causes.iter().any(|cause| cause.is::<HttpError>()) {
        return None;
    }
    causes.last().map(ToString::to_string)
}

fn refusal(message: &str, help: &str) -> io::Error {
    io::Error::other(Error::failed(message).with_help(help))
}
