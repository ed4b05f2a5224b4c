//! Which S3 server to ask, and as whom: the `AWS_*` variables first, then `fs.s3a.*` in Hadoop's
//! `core-site.xml`.

use std::collections::BTreeMap;
use std::env;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use txferry_core::{Error, Result};

use crate::site::site_file;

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
    let builder = HadoopSettings { site, bucket }.fill_in(builder);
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
        let own = format!("fs.s3a.bucket.{}.{name}", self.bucket);
        let general = format!("fs.s3a.{name}");
        let value = self.site.get(&own).or(self.site.get(&general))?;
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
        builder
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
