//! S3 and its likes. An upload appears only when it is complete, so no temporary name is needed.
//!
//! A folder exists while it holds something, or has a marker: an empty object whose key ends in
//! `/`, as Hadoop writes them. `object_store` cannot name such a key, so those two requests are
//! made here.

use std::io::{self, ErrorKind, Write};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsAuthorizer};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpRequestBody, ReqwestConnector,
};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{
    ClientConfigKey, ClientOptions, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, RetryConfig,
};
use tokio::task::JoinHandle;
use txferry_core::{Error, Result};

use super::{Download, PATIENCE, runtime, s3_settings, wait};
use crate::{Driver, Entry, Reader, Upload, if_present, join};

/// A part's size doubles after every so many, because an upload can have only 10,000. That allows
/// 496 GB.
const FIRST_PART_BYTES: usize = 8 << 20;
const PARTS_OF_ONE_SIZE: usize = 2000;
/// S3 copies up to 5 GB by itself, and must answer in time.
const MAX_COPY_BYTES: u64 = 1 << 30;
const MAX_DELETES: usize = 1000;

pub(crate) struct S3 {
    bucket: AmazonS3,
    http: HttpClient,
    region: String,
}

impl S3 {
    pub(super) fn from_environment(bucket: &str) -> Result<Self> {
        Self::new(bucket, s3_settings::from_environment(bucket)?)
    }

    pub(crate) fn with_keys(
        bucket: &str,
        endpoint: &str,
        key_id: &str,
        secret: &str,
    ) -> Result<Self> {
        Self::new(
            bucket,
            AmazonS3Builder::new()
                .with_endpoint(endpoint)
                .with_access_key_id(key_id)
                .with_secret_access_key(secret),
        )
    }

    fn new(name: &str, builder: AmazonS3Builder) -> Result<Self> {
        let endpoint = s3_settings::endpoint(&builder);
        let is_url = |text: &String| {
            let mut request = HttpRequest::new(HttpRequestBody::empty());
            text.parse().map(|uri| *request.uri_mut() = uri).is_ok()
                && matches!(request.uri().scheme_str(), Some("http" | "https"))
        };
        if !endpoint.iter().all(is_url) {
            return Err(Error::usage("the S3 endpoint is not a URL")
                .with_help("set AWS_ENDPOINT_URL to https://HOST:PORT"));
        }
        if name.is_empty()
            || !name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        {
            return Err(
                Error::usage(format!("{name:?} is not the name of an S3 bucket"))
                    .with_help("write s3://BUCKET/FOLDER"),
            );
        }
        let mut options = ClientOptions::new()
            .with_timeout_disabled()
            .with_read_timeout(PATIENCE / 3);
        for key in [
            ClientConfigKey::ProxyUrl,
            ClientConfigKey::ProxyCaCertificate,
            ClientConfigKey::ProxyExcludes,
        ] {
            options = builder
                .get_config_value(&Key::Client(key))
                .into_iter()
                .fold(options, |all, it| all.with_config(key, it));
        }
        let options =
            options.with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http:")));
        let retry = RetryConfig {
            max_retries: 4,
            retry_timeout: PATIENCE / 2,
            ..Default::default()
        };
        let region = builder
            .get_config_value(&Key::Region)
            .unwrap_or_else(|| "us-east-1".into());
        let unusable = |error| Error::failed(format!("cannot use s3://{name}: {error}"));
        let http = ReqwestConnector::default()
            .connect(&options)
            .map_err(unusable)?;
        let bucket = builder
            .with_bucket_name(name)
            .with_client_options(options)
            .with_retry(retry)
            .build();
        Ok(Self {
            bucket: bucket.map_err(unusable)?,
            http,
            region,
        })
    }

    fn page(
        &self,
        folder: &str,
        options: PaginatedListOptions,
    ) -> io::Result<(ListResult, Option<String>)> {
        let prefix = (!folder.is_empty()).then(|| format!("{folder}/"));
        let options = PaginatedListOptions {
            delimiter: Some("/".into()),
            ..options
        };
        call(self.bucket.list_paginated(prefix.as_deref(), options))
            .map(|page| (page.result, page.page_token))
    }

    fn is_folder(&self, path: &str) -> io::Result<bool> {
        let (page, _) = self.page(
            path,
            PaginatedListOptions {
                max_keys: Some(1),
                ..Default::default()
            },
        )?;
        Ok(path.is_empty() || !page.objects.is_empty() || !page.common_prefixes.is_empty())
    }

    /// Makes (`PUT`) or removes (`DELETE`) a folder's marker.
    fn mark(&self, method: &str, folder: &str) -> io::Result<()> {
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = method.parse().map_err(io::Error::other)?;
        let mut url = call(self.bucket.signed_url(
            request.method().clone(),
            &key(folder)?,
            Duration::from_secs(1),
        ))?;
        url.set_query(None);
        *request.uri_mut() = format!("{url}/").parse().map_err(io::Error::other)?;
        request.headers_mut().insert("content-length", 0.into());
        let credential = call(self.bucket.credentials().get_credential())?;
        AwsAuthorizer::new(&credential, "s3", &self.region)
            .try_authorize(&mut request, None)
            .map_err(convert)?;
        let response = wait(PATIENCE, self.http.execute(request))?;
        let status = response
            .map_err(|error| io::Error::new(ErrorKind::ConnectionAborted, error))?
            .status();
        if status.is_success() || (method == "DELETE" && status.as_u16() == 404) {
            return Ok(());
        }
        let kind = if status.is_server_error() {
            ErrorKind::ConnectionAborted
        } else {
            ErrorKind::Other
        };
        Err(io::Error::new(kind, format!("S3 answered {status}")))
    }

    fn copy(&self, from: &str, to: &str, size: u64) -> io::Result<()> {
        if size <= MAX_COPY_BYTES {
            return call(self.bucket.copy(&key(from)?, &key(to)?));
        }
        let mut upload = self.create(to)?;
        io::copy(&mut self.read(from)?, &mut upload)?;
        upload.finish(None)
    }
}

impl Driver for S3 {
    fn keeps_times(&self) -> bool {
        false
    }

    fn stat(&self, path: &str) -> io::Result<Option<Entry>> {
        let object = if path.is_empty() {
            None
        } else {
            if_present(call(self.bucket.head(&key(path)?)))?
        };
        // Some servers answer for a folder as for an empty file.
        if object.as_ref().is_none_or(|object| object.size == 0) && self.is_folder(path)? {
            return Ok(Some(folder(&key(path)?)));
        }
        Ok(object.as_ref().map(file))
    }

    fn list(&self, path: &str) -> io::Result<Vec<Entry>> {
        let (mut entries, mut page_token) = (Vec::new(), None);
        loop {
            let (page, next) = self.page(
                path,
                PaginatedListOptions {
                    page_token,
                    ..Default::default()
                },
            )?;
            entries.extend(
                page.objects
                    .iter()
                    .filter(|object| object.location.as_ref() != path)
                    .map(file),
            );
            entries.extend(
                page.common_prefixes
                    .iter()
                    .filter(|prefix| prefix.as_ref() != path)
                    .map(folder),
            );
            page_token = next.filter(|token| !token.is_empty());
            if page_token.is_none() {
                return Ok(entries);
            }
        }
    }

    fn read(&self, path: &str) -> io::Result<Reader> {
        let object = call(self.bucket.get(&key(path)?))?;
        let size = object.meta.size;
        Ok(Download::reader(
            object.into_stream().map_err(convert).boxed(),
            size,
        ))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn Upload>> {
        let (bucket, key) = (self.bucket.clone(), key(path)?);
        Ok(Box::new(Draft {
            bucket,
            key,
            pending: Vec::new(),
            parts: 0,
            multipart: None,
            in_flight: None,
        }))
    }

    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool> {
        match call(self.bucket.put_opts(
            &key(path)?,
            content.to_vec().into(),
            PutMode::Create.into(),
        )) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            put => put.map(|_| true),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let top = self.stat(from)?.ok_or(ErrorKind::NotFound)?;
        if from == to {
            return Ok(());
        }
        if to
            .strip_prefix(from)
            .is_some_and(|rest| rest.starts_with('/'))
        {
            return Err(io::Error::other("a folder cannot be moved into itself"));
        }
        let below = if top.is_folder {
            self.walk(from)?
        } else {
            Vec::new()
        };
        for entry in [Entry {
            name: String::new(),
            ..top
        }]
        .iter()
        .chain(&below)
        {
            let (from, to) = (join(from, &entry.name), join(to, &entry.name));
            if entry.is_folder {
                self.make_folder(&to)
            } else {
                self.copy(&from, &to, entry.size)
            }?;
        }
        self.delete(from)
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        let Some(top) = self.stat(path)? else {
            return Ok(());
        };
        let below = if top.is_folder {
            self.walk(path)?
        } else {
            Vec::new()
        };
        let entries = [Entry {
            name: String::new(),
            ..top
        }]
        .into_iter()
        .chain(below);
        let (folders, files): (Vec<Entry>, Vec<Entry>) = entries.partition(|entry| entry.is_folder);
        for files in files.chunks(MAX_DELETES) {
            let keys = files
                .iter()
                .map(|file| key(&join(path, &file.name)))
                .collect::<io::Result<Vec<Path>>>()?;
            call(
                self.bucket
                    .delete_stream(stream::iter(keys).map(Ok).boxed())
                    .try_for_each(async |_| Ok(())),
            )?;
        }
        folders
            .iter()
            .rev()
            .try_for_each(|folder| self.mark("DELETE", &join(path, &folder.name)))?;
        // The folder above must not vanish with the last thing in it.
        match path.rsplit_once('/') {
            Some((parent, _)) if !self.is_folder(parent)? => self.make_folder(parent),
            _ => Ok(()),
        }
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        if path.is_empty() {
            Ok(())
        } else {
            self.mark("PUT", path)
        }
    }
}

/// An upload that holds at most two parts: one on its way, and one being filled.
struct Draft {
    bucket: AmazonS3,
    key: Path,
    pending: Vec<u8>,
    parts: usize,
    multipart: Option<Box<dyn MultipartUpload>>,
    in_flight: Option<JoinHandle<object_store::Result<()>>>,
}

impl Draft {
    fn part_bytes(&self) -> usize {
        FIRST_PART_BYTES << (self.parts / PARTS_OF_ONE_SIZE).min(4)
    }

    fn send_part(&mut self) -> io::Result<()> {
        self.land_part()?;
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            none => none.insert(call(self.bucket.put_multipart(&self.key))?),
        };
        self.in_flight =
            Some(runtime()?.spawn(multipart.put_part(std::mem::take(&mut self.pending).into())));
        self.parts += 1;
        Ok(())
    }

    fn land_part(&mut self) -> io::Result<()> {
        self.in_flight
            .take()
            .map_or(Ok(()), |part| wait(PATIENCE, part)??.map_err(convert))
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == self.part_bytes() && !bytes.is_empty() {
            self.send_part()?;
        }
        let taken = bytes.len().min(self.part_bytes() - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Draft {
    fn finish(mut self: Box<Self>, _: Option<SystemTime>) -> io::Result<()> {
        if self.parts == 0 {
            return call(
                self.bucket
                    .put(&self.key, std::mem::take(&mut self.pending).into()),
            )
            .map(drop);
        }
        self.send_part()?;
        self.land_part()?;
        self.multipart
            .iter_mut()
            .try_for_each(|multipart| call(multipart.complete()).map(drop))?;
        self.multipart = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if let Some(multipart) = &mut self.multipart {
            let _ = call(multipart.abort());
        }
    }
}

fn key(path: &str) -> io::Result<Path> {
    Path::parse(path).map_err(io::Error::other)
}

fn file(object: &ObjectMeta) -> Entry {
    Entry {
        is_folder: false,
        size: object.size,
        modified: object.last_modified.into(),
        ..folder(&object.location)
    }
}

fn folder(path: &Path) -> Entry {
    Entry {
        name: path.filename().unwrap_or_default().to_owned(),
        is_folder: true,
        size: 0,
        modified: SystemTime::UNIX_EPOCH,
    }
}

fn call<T>(request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
    wait(PATIENCE, request)?.map_err(convert)
}

fn convert(error: object_store::Error) -> io::Error {
    use object_store::Error as S3Error;
    let causes: Vec<&(dyn std::error::Error + 'static)> =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
            error.source()
        })
        .collect();
    let text = error.to_string();
    // An answer's body can quote the request, with its session token, so only its code is passed
    // on.
    let (summary, body) = text.split_once('<').unwrap_or((&text, ""));
    let code = body
        .split_once("Code>")
        .and_then(|(_, rest)| rest.split('<').next())
        .unwrap_or_default();
    let message = format!("{} {code}", summary.trim_end())
        .trim_end()
        .to_owned();
    let refusal = |message: String, help| io::Error::other(Error::failed(message).with_help(help));
    match error {
        _ if code == "NoSuchBucket" => refusal(
            "the bucket does not exist".into(),
            "create it, or correct the URL",
        ),
        S3Error::NotFound { .. } => io::Error::new(ErrorKind::NotFound, "no such object"),
        S3Error::AlreadyExists { .. } | S3Error::Precondition { .. } => {
            ErrorKind::AlreadyExists.into()
        }
        _ if causes.iter().any(|cause| cause.is::<HttpError>()) => io::Error::new(
            ErrorKind::ConnectionAborted,
            format!("cannot reach S3: {}", causes[causes.len() - 1]),
        ),
        _ if summary.contains("status code: 5") || summary.contains("status code: 429") => {
            io::Error::new(ErrorKind::ConnectionAborted, message)
        }
        _ if summary.contains("status code: 403") || summary.contains("status code: 401") => {
            refusal(
                format!("S3 denied access {code}").trim_end().to_owned(),
                "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and the bucket's policy",
            )
        }
        _ => io::Error::other(message),
    }
}
