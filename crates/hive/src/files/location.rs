//! Locations as a metastore writes them: `file:/path` or `scheme://authority/path`, with nothing
//! escaped.

/// `("hdfs", "host:8020", "/path")`. A bare path has no scheme.
fn split(location: &str) -> (&str, &str, &str) {
    let is_scheme = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')
    };
    let Some((scheme, rest)) = location.split_once(':').filter(|(word, _)| is_scheme(word)) else {
        return ("", "", location);
    };
    let Some(rest) = rest.strip_prefix("//") else {
        return (scheme, "", rest);
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    (scheme, authority, path)
}

/// The URL of its file system's root.
pub fn root(location: &str) -> String {
    let (scheme, authority, _) = split(location);
    format!(
        "{}://{authority}/",
        if scheme.is_empty() { "file" } else { scheme }
    )
}

pub fn parts(location: &str) -> impl Iterator<Item = &str> {
    split(location).2.split('/').filter(|part| !part.is_empty())
}

/// Whether it is in a file system, and not on the web or in a Maven repository.
pub fn is_file(location: &str) -> bool {
    !["http", "https", "ivy"].contains(&split(location).0)
}

/// Whether it is on the machine that reads it.
pub fn is_local(location: &str) -> bool {
    let scheme = split(location).0;
    !location.is_empty() && (scheme.is_empty() || scheme.eq_ignore_ascii_case("file"))
}

/// A path without a host is taken to be in the file system of `beside`.
pub fn resolve(location: &str, beside: &str) -> String {
    let ((scheme, authority, _), (usual, ..)) = (split(location), split(beside));
    let base = if scheme.is_empty() || (authority.is_empty() && scheme == usual) {
        beside
    } else {
        location
    };
    root(base) + &parts(location).collect::<Vec<_>>().join("/")
}

pub fn join(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}

/// The path from `folder` to what is in it. It is empty for the folder itself.
pub fn within(location: &str, folder: &str) -> Option<String> {
    let mut rest = parts(location);
    let is_inside =
        root(location) == root(folder) && parts(folder).all(|part| rest.next() == Some(part));
    let rest: Vec<&str> = rest.collect();
    (is_inside && !rest.contains(&"..")).then(|| rest.join("/"))
}

pub fn overlap(a: &str, b: &str) -> bool {
    within(a, b).or(within(b, a)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_in_a_folder_is_within_it() {
        assert_eq!(
            within("file:/w/d.db/t/k=a%2Fb", "file:///w/d.db/").as_deref(),
            Some("t/k=a%2Fb")
        );
        for outside in [
            "file:/w/d.db2/t",
            "file:/w/d.db/../e.db",
            "hdfs://a/w/d.db/t",
            "file:/w",
        ] {
            assert_eq!(within(outside, "file:/w/d.db"), None, "{outside}");
        }
    }

    #[test]
    fn a_bare_path_is_in_the_tables_file_system() {
        assert_eq!(
            resolve("/a/b.avsc", "hdfs://n:1/w/t"),
            "hdfs://n:1/a/b.avsc"
        );
        assert_eq!(resolve("hdfs:///a", "hdfs://n:1/w/t"), "hdfs://n:1/a");
        assert_eq!(resolve("file:/a", "hdfs://n:1/w/t"), "file:///a");
    }
}
