//! Which S3 server to ask, and as whom: the `AWS_*` variables first, then `fs.s3a.*` in Hadoop's
//! `core-site.xml`.

use std::collections::BTreeMap;
use std::env;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use txferry_core::{Error, Result};

pub(super) fn from_environment(bucket: &str) -> Result<AmazonS3Builder> {
    let site = crate::site_file("HADOOP_CONF_DIR", "core-site.xml")?;
    let may_ask_instance = !env::var("AWS_EC2_METADATA_DISABLED")
        .is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    complete(AmazonS3Builder::from_env(), bucket, &site, may_ask_instance)
}

pub(super) fn endpoint(builder: &AmazonS3Builder) -> Option<String> {
    builder
        .get_config_value(&Key::S3Endpoint)
        .or_else(|| builder.get_config_value(&Key::Endpoint))
}

fn complete(
    mut builder: AmazonS3Builder,
    bucket: &str,
    site: &BTreeMap<String, String>,
    may_ask_instance: bool,
) -> Result<AmazonS3Builder> {
    let hadoop = |name: &str| {
        let names = [
            format!("fs.s3a.bucket.{bucket}.{name}"),
            format!("fs.s3a.{name}"),
        ];
        names
            .iter()
            .find_map(|name| site.get(name))
            .filter(|value| !value.is_empty())
    };
    let has = |builder: &AmazonS3Builder, key| builder.get_config_value(&key).is_some();
    if let Some(host) = hadoop("endpoint").filter(|_| endpoint(&builder).is_none()) {
        let scheme = if hadoop("connection.ssl.enabled").is_some_and(|on| on == "false") {
            "http"
        } else {
            "https"
        };
        builder = builder.with_endpoint(if host.contains("://") {
            host.clone()
        } else {
            format!("{scheme}://{host}")
        });
    }
    let mut fallbacks = vec![(Key::Region, "endpoint.region")];
    if !has(&builder, Key::AccessKeyId) {
        fallbacks.extend([
            (Key::AccessKeyId, "access.key"),
            (Key::SecretAccessKey, "secret.key"),
        ]);
        fallbacks.push((Key::Token, "session.token"));
    }
    for (key, name) in fallbacks {
        if let Some(value) = hadoop(name).filter(|_| !has(&builder, key)) {
            builder = builder.with_config(key, value);
        }
    }

    // With no other source of keys the client asks the machine's role, which means something only
    // to Amazon's S3.
    let is_given = has(&builder, Key::AccessKeyId)
        || has(&builder, Key::ContainerCredentialsRelativeUri)
        || (has(&builder, Key::WebIdentityTokenFile) && has(&builder, Key::RoleArn))
        || (has(&builder, Key::ContainerCredentialsFullUri)
            && has(&builder, Key::ContainerAuthorizationTokenFile))
        || builder
            .get_config_value(&Key::SkipSignature)
            .is_some_and(|skip| skip == "true");
    let is_amazon = endpoint(&builder).is_none_or(|endpoint| endpoint.contains(".amazonaws.com"));
    if is_given || (is_amazon && may_ask_instance) {
        return Ok(builder);
    }
    Err(
        Error::failed(format!("there are no credentials for s3://{bucket}"))
            .with_help("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    )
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
        let builder = complete(AmazonS3Builder::new(), "sales", &site, false).unwrap();
        assert_eq!(endpoint(&builder).unwrap(), "http://127.0.0.1:1");
        assert_eq!(builder.get_config_value(&Key::AccessKeyId).unwrap(), "site");

        let builder = complete(
            AmazonS3Builder::new().with_access_key_id("mine"),
            "sales",
            &site,
            false,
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
            true,
        )
        .err()
        .unwrap();
        assert!(error.to_string().contains("no credentials"), "{error}");
    }
}
