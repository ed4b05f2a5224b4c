//! S3 and its likes. An upload appears only when it is complete, so no temporary name is needed.
//!
//! A folder exists while it holds something, or has a marker: an empty object whose key ends in
//! `/`, as Hadoop writes them. `object_store` cannot name such a key, so those two requests are
//! made here.

mod error;
mod settings;
mod upload;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsAuthorizer};
use object_store::client::{
    HttpClient, HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector,
};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{
    ClientConfigKey, ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use txferry_core::{Error, Result};

use self::error::{call, convert};
use self::upload::S3Upload;
use super::{Download, PATIENCE, wait};
use crate::access::Access;
use crate::driver::{Driver, Entry, Reader, Upload, join};
use crate::error::if_present;

/// A larger object is copied through this process. S3 would copy up to 5 GB by itself, but might
/// not answer in time.
const MAX_COPY_BYTES: u64 = 1 << 30;
/// How many objects S3 deletes in one request.
const MAX_DELETES: usize = 1000;

/// The driver for one bucket.
pub(crate) struct S3 {
    bucket: AmazonS3,
    /// With `region`, this serves the requests for folders' markers.
    http: HttpClient,
    region: String,
    /// The headers that ask for server-side encryption, which a bucket's policy may demand of
    /// markers too.
    encryption: Vec<(&'static str, String)>,
}

impl S3 {
    pub(super) fn from_environment(bucket: &str) -> Result<Self> {
        Self::new(bucket, settings::from_environment(bucket)?)
    }

    pub(crate) fn with_keys(
        bucket: &str,
        endpoint: &str,
        key_id: &str,
        secret: &str,
    ) -> Result<Self> {
        let builder = AmazonS3Builder::new()
            .with_endpoint(endpoint)
            .with_access_key_id(key_id)
            .with_secret_access_key(secret);
        Self::new(bucket, builder)
    }

    fn new(name: &str, builder: AmazonS3Builder) -> Result<Self> {
        if settings::endpoint(&builder).is_some_and(|endpoint| !is_http_url(&endpoint)) {
            return Err(Error::usage("the S3 endpoint is not a URL")
                .with_help("set AWS_ENDPOINT_URL to https://HOST:PORT"));
        }
        if !is_bucket_name(name) {
            let message = format!("{name:?} is not the name of an S3 bucket");
            return Err(Error::usage(message).with_help("write s3://BUCKET/FOLDER"));
        }
        let options = client_options(&builder);
        let retry = RetryConfig {
            max_retries: 4,
            retry_timeout: PATIENCE / 2,
            ..Default::default()
        };
        let region = builder
            .get_config_value(&Key::Region)
            .unwrap_or_else(|| "us-east-1".into());
        let encryption = settings::encryption_headers(&builder);
        let unusable = |error| Error::failed(format!("cannot use s3://{name}: {error}"));
        let http = ReqwestConnector::default()
            .connect(&options)
            .map_err(unusable)?;
        let bucket = builder
            .with_bucket_name(name)
            .with_client_options(options)
            .with_retry(retry)
            .build()
            .map_err(unusable)?;
        Ok(Self {
            bucket,
            http,
            region,
            encryption,
        })
    }

    /// One page of what lies directly in a folder.
    fn page(&self, folder: &str, options: PaginatedListOptions) -> io::Result<PaginatedListResult> {
        let prefix = (!folder.is_empty()).then(|| format!("{folder}/"));
        let options = PaginatedListOptions {
            delimiter: Some("/".into()),
            ..options
        };
        call(self.bucket.list_paginated(prefix.as_deref(), options))
    }

    fn is_folder(&self, path: &str) -> io::Result<bool> {
        let options = PaginatedListOptions {
            max_keys: Some(1),
            ..Default::default()
        };
        let page = self.page(path, options)?.result;
        Ok(path.is_empty() || !page.objects.is_empty() || !page.common_prefixes.is_empty())
    }

    /// `top`, which is at `path`, and all that lies in it. Their names are relative to `path`, and
    /// every folder comes before what it holds.
    fn tree(&self, path: &str, top: Entry) -> io::Result<Vec<Entry>> {
        let mut entries = vec![Entry {
            name: String::new(),
            ..top
        }];
        if entries[0].is_folder {
            entries.extend(self.walk(path)?);
        }
        Ok(entries)
    }

    /// Makes (`PUT`) or removes (`DELETE`) a folder's marker.
    fn change_marker(&self, method: &str, folder: &str) -> io::Result<()> {
        let request = self.marker_request(method, folder)?;
        let response = wait(PATIENCE, self.http.execute(request))?
            .map_err(|error| io::Error::new(ErrorKind::ConnectionAborted, error))?;
        let status = response.status();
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

    /// A signed request for the folder's key with a `/` after it.
    fn marker_request(&self, method: &str, folder: &str) -> io::Result<HttpRequest> {
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = method.parse().map_err(io::Error::other)?;
        // Only a signed URL reveals where the client would send a key. Its signature is dropped.
        let mut url = call(self.bucket.signed_url(
            request.method().clone(),
            &key(folder)?,
            Duration::from_secs(1),
        ))?;
        url.set_query(None);
        *request.uri_mut() = format!("{url}/").parse().map_err(io::Error::other)?;
        request.headers_mut().insert("content-length", 0.into());
        for (name, value) in self.encryption.iter().filter(|_| method == "PUT") {
            let value = value.parse().map_err(io::Error::other)?;
            request.headers_mut().insert(*name, value);
        }
        let credential = call(self.bucket.credentials().get_credential())?;
        AwsAuthorizer::new(&credential, "s3", &self.region)
            .try_authorize(&mut request, None)
            .map_err(convert)?;
        Ok(request)
    }

    fn copy(&self, from: &str, to: &str, size: u64) -> io::Result<()> {
        if size <= MAX_COPY_BYTES {
            return call(self.bucket.copy(&key(from)?, &key(to)?));
        }
        let mut upload = self.create(to, None)?;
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
            return Ok(Some(folder_entry(&key(path)?)));
        }
        Ok(object.as_ref().map(file_entry))
    }

    fn list(&self, path: &str) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut page_token = None;
        loop {
            let options = PaginatedListOptions {
                page_token,
                ..Default::default()
            };
            let page = self.page(path, options)?;
            // The folder's own marker is listed too, and is left out here.
            for object in &page.result.objects {
                if object.location.as_ref() != path {
                    entries.push(file_entry(object));
                }
            }
            for prefix in &page.result.common_prefixes {
                if prefix.as_ref() != path {
                    entries.push(folder_entry(prefix));
                }
            }
            page_token = page.page_token.filter(|token| !token.is_empty());
            if page_token.is_none() {
                return Ok(entries);
            }
        }
    }

    fn read(&self, path: &str) -> io::Result<Reader> {
        let object = call(self.bucket.get(&key(path)?))?;
        let size = object.meta.size;
        let pieces = object.into_stream().map_err(convert).boxed();
        Ok(Download::reader(pieces, size))
    }

    fn create(&self, path: &str, _: Option<Arc<Access>>) -> io::Result<Box<dyn Upload>> {
        Ok(Box::new(S3Upload::new(self.bucket.clone(), key(path)?)))
    }

    fn put_new(&self, path: &str, content: &[u8]) -> io::Result<bool> {
        let key = key(path)?;
        let content = content.to_vec().into();
        match call(self.bucket.put_opts(&key, content, PutMode::Create.into())) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let top = self.stat(from)?.ok_or(ErrorKind::NotFound)?;
        if from == to {
            return Ok(());
        }
        if to.starts_with(&format!("{from}/")) {
            return Err(io::Error::other("a folder cannot be moved into itself"));
        }
        for entry in self.tree(from, top)? {
            let new_path = join(to, &entry.name);
            if entry.is_folder {
                self.make_folder(&new_path)?;
            } else {
                self.copy(&join(from, &entry.name), &new_path, entry.size)?;
            }
        }
        self.delete(from)
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        let Some(top) = self.stat(path)? else {
            return Ok(());
        };
        let entries = self.tree(path, top)?.into_iter();
        let (folders, files): (Vec<Entry>, Vec<Entry>) = entries.partition(|entry| entry.is_folder);
        for files in files.chunks(MAX_DELETES) {
            let keys = files
                .iter()
                .map(|file| key(&join(path, &file.name)))
                .collect::<io::Result<Vec<Path>>>()?;
            let keys = stream::iter(keys).map(Ok).boxed();
            let deletions = self.bucket.delete_stream(keys);
            call(deletions.try_for_each(async |_| Ok(())))?;
        }
        for folder in folders.iter().rev() {
            self.change_marker("DELETE", &join(path, &folder.name))?;
        }
        // The folder above must not vanish with the last thing in it.
        if let Some((parent, _)) = path.rsplit_once('/')
            && !self.is_folder(parent)?
        {
            self.make_folder(parent)?;
        }
        Ok(())
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        if path.is_empty() {
            return Ok(());
        }
        self.change_marker("PUT", path)
    }
}

/// Whether the HTTP client would take this for an `http` or `https` URL.
fn is_http_url(text: &str) -> bool {
    let Ok(uri) = text.parse() else {
        return false;
    };
    // `object_store` does not export the type of a URI, so a request stands in for its name.
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.uri_mut() = uri;
    matches!(request.uri().scheme_str(), Some("http" | "https"))
}

fn is_bucket_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    !name.is_empty() && name.chars().all(is_allowed)
}

/// Our own timeouts, with the user's proxy settings.
fn client_options(builder: &AmazonS3Builder) -> ClientOptions {
    let mut options = ClientOptions::new()
        .with_timeout_disabled()
        .with_read_timeout(PATIENCE / 3);
    for key in [
        ClientConfigKey::ProxyUrl,
        ClientConfigKey::ProxyCaCertificate,
        ClientConfigKey::ProxyExcludes,
    ] {
        if let Some(value) = builder.get_config_value(&Key::Client(key)) {
            options = options.with_config(key, value);
        }
    }
    let is_plain_http = settings::endpoint(builder).is_some_and(|url| url.starts_with("http:"));
    options.with_allow_http(is_plain_http)
}

fn key(path: &str) -> io::Result<Path> {
    Path::parse(path).map_err(io::Error::other)
}

fn file_entry(object: &ObjectMeta) -> Entry {
    Entry {
        name: object.location.filename().unwrap_or_default().to_owned(),
        is_folder: false,
        size: object.size,
        modified: object.last_modified.into(),
        access: None,
    }
}

fn folder_entry(path: &Path) -> Entry {
    Entry {
        name: path.filename().unwrap_or_default().to_owned(),
        is_folder: true,
        size: 0,
        modified: SystemTime::UNIX_EPOCH,
        access: None,
    }
}
