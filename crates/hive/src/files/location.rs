//! Locations as a metastore writes them: `file:/path` or `scheme://authority/path`, with nothing
//! escaped.

/// The scheme, the authority and the path, such as `("hdfs", "host:8020", "/path")`. What a
/// location lacks is empty.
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

/// The URL of the root of a location's file system.
pub fn root(location: &str) -> String {
    let (scheme, authority, _) = split(location);
    let scheme = if scheme.is_empty() { "file" } else { scheme };
    format!("{scheme}://{authority}/")
}

/// The names in a location's path.
pub fn parts(location: &str) -> impl Iterator<Item = &str> {
    let (_, _, path) = split(location);
    path.split('/').filter(|part| !part.is_empty())
}

/// A location's path from its [`root`].
pub fn path(location: &str) -> String {
    parts(location).collect::<Vec<_>>().join("/")
}

/// The folders that a relative path lies in, from the top: `a` and `a/b` for `a/b/c`.
pub fn parents(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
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

/// The full URL of a location. One without a host is taken to be in the file system of `beside`.
pub fn resolve(location: &str, beside: &str) -> String {
    let (scheme, authority, _) = split(location);
    let (scheme_beside, _, _) = split(beside);
    let lacks_host = scheme.is_empty() || (authority.is_empty() && scheme == scheme_beside);
    let base = if lacks_host { beside } else { location };
    root(base) + &path(location)
}

pub fn join(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}

/// As [`join`], for a path that may be empty. The result never ends in `/`.
pub fn descend(folder: &str, path: &str) -> String {
    join(folder, path).trim_end_matches('/').to_owned()
}

/// The path from `folder` to a location in it, which is empty for the folder itself. Returns `None`
/// for a location elsewhere.
pub fn within(location: &str, folder: &str) -> Option<String> {
    let mut rest = parts(location);
    let is_inside =
        root(location) == root(folder) && parts(folder).all(|part| rest.next() == Some(part));
    let rest: Vec<&str> = rest.collect();
    (is_inside && !rest.contains(&"..")).then(|| rest.join("/"))
}

pub fn is_same(a: &str, b: &str) -> bool {
    within(a, b).is_some_and(|path| path.is_empty())
}

/// Whether a location is in a folder, and is not that folder itself.
pub fn is_below(location: &str, folder: &str) -> bool {
    within(location, folder).is_some_and(|path| !path.is_empty())
}

/// Whether either location is in the other.
pub fn overlap(a: &str, b: &str) -> bool {
    within(a, b).is_some() || within(b, a).is_some()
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
