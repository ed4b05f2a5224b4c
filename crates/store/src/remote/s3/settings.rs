//! Which S3 server to ask, and as whom: the `AWS_*` variables first, then `fs.s3a.*` in Hadoop's
//! `core-site.xml`.

use std::collections::BTreeMap;
use std::env;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use txferry_core::{Error, Result};

use crate::site::site_file;

const ENCRYPTION: &str = "aws_server_side_encryption";
const KMS_KEY: &str = "aws_sse_kms_key_id";
const CUSTOMER_KEY: &str = "aws_sse_customer_key_base64";

pub(super) fn from_environment(bucket: &str) -> Result<AmazonS3Builder> {
    let site = site_file("HADOOP_CONF_DIR", "core-site.xml")?;
    let instance_role = match env::var("AWS_EC2_METADATA_DISABLED") {
        Ok(value) if value.eq_ignore_ascii_case("true") => InstanceRole::Disabled,
        _ => InstanceRole::Allowed,
    };
    complete(AmazonS3Builder::from_env(), bucket, &site, instance_role)
}

pub(super) fn endpoint(builder: &AmazonS3Builder) -> Option<String> {
    builder
        .get_config_value(&Key::S3Endpoint)
        .or_else(|| builder.get_config_value(&Key::Endpoint))
}

/// The headers of a `PUT` that ask for the encryption of these settings. A marker has no content,
/// so it needs no customer's key.
pub(super) fn encryption_headers(builder: &AmazonS3Builder) -> Vec<(&'static str, String)> {
    let value = |name| builder.get_config_value(&encryption_key(name));
    let mut headers = Vec::new();
    if let Some(kind) = value(ENCRYPTION).filter(|kind| kind != "sse-c") {
        headers.push(("x-amz-server-side-encryption", kind));
        headers
            .extend(value(KMS_KEY).map(|id| ("x-amz-server-side-encryption-aws-kms-key-id", id)));
    }
    headers
}

/// `object_store` gives these keys only by their names.
fn encryption_key(name: &str) -> Key {
    name.parse().expect("each constant above names a key")
}

/// The region in the name of one of Amazon's endpoints, such as `s3.eu-west-1.amazonaws.com` or
/// `bucket.vpce-1a2b.s3.us-west-2.vpce.amazonaws.com`.
fn region_in(endpoint: &str) -> Option<&str> {
    let (host, _) = endpoint.split_once(".amazonaws.com")?;
    let label = host.trim_end_matches(".vpce").rsplit(['.', '/']).next()?;
    let region = label.trim_start_matches("s3-").trim_start_matches("fips-");
    let is_region = region.matches('-').count() >= 2 && region.ends_with(char::is_numeric);
    is_region.then_some(region)
}

/// Whether the client may ask the machine's metadata service for keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InstanceRole {
    Allowed,
    Disabled,
}

/// Adds Hadoop's settings to those of the environment, and refuses the result if it has no keys.
fn complete(
    builder: AmazonS3Builder,
    bucket: &str,
    site: &BTreeMap<String, String>,
    instance_role: InstanceRole,
) -> Result<AmazonS3Builder> {
    let hadoop = HadoopSettings { site, bucket };
    let builder = hadoop.encrypt(hadoop.fill_in(builder))?;
    // With no other source of keys the client asks for those of the machine's role, which mean
    // something only to Amazon's S3.
    let is_amazon = endpoint(&builder).is_none_or(|endpoint| endpoint.contains(".amazonaws.com"));
    if has_credentials(&builder) || (is_amazon && instance_role == InstanceRole::Allowed) {
        return Ok(builder);
    }
    let message = format!("there are no credentials for s3://{bucket}");
    Err(Error::failed(message).with_help("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))
}

fn is_set(builder: &AmazonS3Builder, key: Key) -> bool {
    builder.get_config_value(&key).is_some()
}

/// Whether the settings name a source of keys, or say that none is needed.
fn has_credentials(builder: &AmazonS3Builder) -> bool {
    let has = |key| is_set(builder, key);
    has(Key::AccessKeyId)
        || has(Key::ContainerCredentialsRelativeUri)
        || (has(Key::WebIdentityTokenFile) && has(Key::RoleArn))
        || (has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile))
        || builder.get_config_value(&Key::SkipSignature).as_deref() == Some("true")
}

/// The `fs.s3a.*` properties, as they apply to one bucket.
struct HadoopSettings<'a> {
    site: &'a BTreeMap<String, String>,
    bucket: &'a str,
}

impl HadoopSettings<'_> {
    /// The bucket's own value, or else the general one.
    fn get(&self, name: &str) -> Option<&str> {
        self.get_any(&[name])
    }

    /// As [`HadoopSettings::get`], for a setting that has had several names.
    fn get_any(&self, names: &[&str]) -> Option<&str> {
        let own = format!("fs.s3a.bucket.{}.", self.bucket);
        let under = |prefix: &str| {
            let mut names = names.iter();
            names.find_map(|name| self.site.get(&format!("{prefix}{name}")))
        };
        let value = under(&own).or(under("fs.s3a."))?;
        (!value.is_empty()).then_some(value)
    }

    fn endpoint(&self) -> Option<String> {
        let host = self.get("endpoint")?;
        if host.contains("://") {
            return Some(host.to_owned());
        }
        let scheme = match self.get("connection.ssl.enabled") {
            Some("false") => "http",
            _ => "https",
        };
        Some(format!("{scheme}://{host}"))
    }

    /// Sets what the builder does not have yet.
    fn fill_in(&self, mut builder: AmazonS3Builder) -> AmazonS3Builder {
        if endpoint(&builder).is_none()
            && let Some(endpoint) = self.endpoint()
        {
            builder = builder.with_endpoint(endpoint);
        }
        let mut fallbacks = vec![(Key::Region, "endpoint.region")];
        // A key id from the environment must not be joined with Hadoop's secret.
        if !is_set(&builder, Key::AccessKeyId) {
            fallbacks.extend([
                (Key::AccessKeyId, "access.key"),
                (Key::SecretAccessKey, "secret.key"),
                (Key::Token, "session.token"),
            ]);
        }
        for (key, name) in fallbacks {
            if !is_set(&builder, key)
                && let Some(value) = self.get(name)
            {
                builder = builder.with_config(key, value);
            }
        }
        if !is_set(&builder, Key::Region)
            && let Some(region) = endpoint(&builder).as_deref().and_then(region_in)
        {
            builder = builder.with_region(region);
        }
        builder
    }

    /// Sets the server-side encryption, unless the builder has one.
    fn encrypt(&self, builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        let algorithm = self.get_any(&["encryption.algorithm", "server-side-encryption-algorithm"]);
        let is_chosen = is_set(&builder, encryption_key(ENCRYPTION));
        let Some(algorithm) = algorithm.filter(|_| !is_chosen) else {
            return Ok(builder);
        };
        let (kind, key_name) = match algorithm.to_ascii_uppercase().as_str() {
            "AES256" => ("AES256", None),
            "SSE-KMS" => ("aws:kms", Some(KMS_KEY)),
            "DSSE-KMS" => ("aws:kms:dsse", Some(KMS_KEY)),
            "SSE-C" => ("sse-c", Some(CUSTOMER_KEY)),
            _ => {
                return Err(Error::failed(format!(
                    "core-site.xml has s3://{} encrypted by {algorithm}, which txferry cannot do",
                    self.bucket
                ))
                .with_help("use AES256, SSE-KMS, DSSE-KMS or SSE-C"));
            }
        };
        let builder = builder.with_config(encryption_key(ENCRYPTION), kind);
        let key = self.get_any(&["encryption.key", "server-side-encryption.key"]);
        Ok(match key_name.zip(key) {
            Some((name, key)) => builder.with_config(encryption_key(name), key),
            None => builder,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::properties;

    const SITE: &str = "<configuration>
        <property><name>fs.s3a.endpoint</name><value>127.0.0.1:1</value></property>
        <property><name>fs.s3a.connection.ssl.enabled</name><value>false</value></property>
        <property><name>fs.s3a.bucket.sales.access.key</name><value> site </value></property>
        <property><name>fs.s3a.bucket.sales.secret.key</name><value>hush</value></property>
    </configuration>";

    #[test]
    fn hadoops_settings_fill_in_for_the_environment() {
        let site = properties(SITE).unwrap();
        let builder = complete(
            AmazonS3Builder::new(),
            "sales",
            &site,
            InstanceRole::Disabled,
        )
        .unwrap();
        assert_eq!(endpoint(&builder).unwrap(), "http://127.0.0.1:1");
        assert_eq!(builder.get_config_value(&Key::AccessKeyId).unwrap(), "site");

        let builder = complete(
            AmazonS3Builder::new().with_access_key_id("mine"),
            "sales",
            &site,
            InstanceRole::Disabled,
        )
        .unwrap();
        assert_eq!(builder.get_config_value(&Key::AccessKeyId).unwrap(), "mine");
        assert_eq!(builder.get_config_value(&Key::SecretAccessKey), None);
    }

    #[test]
    fn the_region_is_read_from_amazons_endpoints_alone() {
        for (endpoint, region) in [
            ("https://s3.eu-west-1.amazonaws.com", Some("eu-west-1")),
            (
                "https://s3-us-gov-west-1.amazonaws.com",
                Some("us-gov-west-1"),
            ),
            (
                "https://s3.dualstack.cn-north-1.amazonaws.com.cn",
                Some("cn-north-1"),
            ),
            (
                "https://bucket.vpce-1a.s3.us-west-2.vpce.amazonaws.com",
                Some("us-west-2"),
            ),
            ("https://s3.amazonaws.com", None),
            ("https://s3-external-1.amazonaws.com", None),
            ("http://127.0.0.1:1", None),
        ] {
            assert_eq!(region_in(endpoint), region, "{endpoint}");
        }
    }

    #[test]
    fn encryption_is_taken_under_its_old_and_new_names() {
        let encrypted = |settings: &[(&str, &str)]| {
            let mut site = properties(SITE).unwrap();
            for (name, value) in settings {
                site.insert(format!("fs.s3a.{name}"), (*value).to_owned());
            }
            let builder = complete(
                AmazonS3Builder::new(),
                "sales",
                &site,
                InstanceRole::Disabled,
            )?;
            Ok::<_, Error>(Vec::from_iter(
                encryption_headers(&builder).into_iter().map(|it| it.1),
            ))
        };
        let general = ("encryption.algorithm", "AES256");
        assert_eq!(encrypted(&[general]).unwrap(), ["AES256"]);
        let own = ("bucket.sales.server-side-encryption-algorithm", "SSE-KMS");
        let key = ("encryption.key", "alias/lake");
        assert_eq!(
            encrypted(&[general, own, key]).unwrap(),
            ["aws:kms", "alias/lake"]
        );
        let error = encrypted(&[("encryption.algorithm", "CSE-KMS")]).unwrap_err();
        assert!(error.to_string().contains("CSE-KMS"), "{error}");
    }

    #[test]
    fn a_server_of_ones_own_needs_keys() {
        let error = complete(
            AmazonS3Builder::new(),
            "other",
            &properties(SITE).unwrap(),
            InstanceRole::Allowed,
        )
        .err()
        .unwrap();
        assert!(error.to_string().contains("no credentials"), "{error}");
    }
}
