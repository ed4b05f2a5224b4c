//! ICU locales, which PostgreSQL 16 and later store as language tags: `de@collation=phonebook` is
//! `de-u-co-phonebk`.

const KEYS: [(&str, &str); 11] = [
    ("collation", "co"),
    ("colalternate", "ka"),
    ("colbackwards", "kb"),
    ("colcaselevel", "kc"),
    ("colcasefirst", "kf"),
    ("colhiraganaquaternary", "kh"),
    ("colnormalization", "kk"),
    ("colnumeric", "kn"),
    ("colreorder", "kr"),
    ("colstrength", "ks"),
    ("variabletop", "vt"),
];

const VALUES: [(&str, &str); 12] = [
    ("yes", "true"),
    ("no", "false"),
    ("primary", "level1"),
    ("secondary", "level2"),
    ("tertiary", "level3"),
    ("quaternary", "level4"),
    ("identical", "identic"),
    ("non-ignorable", "noignore"),
    ("phonebook", "phonebk"),
    ("traditional", "trad"),
    ("dictionary", "dict"),
    ("gb2312han", "gb2312"),
];

/// A collation's definition, with its ICU locale in a form that is the same for every way of
/// writing it.
pub(super) fn with_canonical_locale(sql: &str) -> String {
    let parts = sql
        .split_once("(PROVIDER = icu")
        .and_then(|_| sql.split_once(", LOCALE = '"));
    match parts.and_then(|(head, rest)| Some((head, rest.split_once('\'')?))) {
        Some((head, (locale, tail))) => format!("{head}, LOCALE = '{}'{tail}", canonical(locale)),
        None => sql.to_owned(),
    }
}

fn canonical(locale: &str) -> String {
    let locale = locale.to_lowercase().replace('_', "-");
    let (language, keywords) = locale.split_once('@').unwrap_or((&locale, ""));
    let language = language.split('.').next().unwrap_or_default();
    let (language, extension) = language.split_once("-u-").unwrap_or((language, ""));
    let rename = |word: &str, names: &[(&str, &str)]| {
        names
            .iter()
            .find(|(old, _)| *old == word)
            .map_or(word, |(_, new)| new)
            .to_owned()
    };
    let mut settings: Vec<String> = Vec::new();
    for (key, value) in keywords
        .split(';')
        .filter_map(|keyword| keyword.split_once('='))
    {
        settings.push(format!(
            "{}-{}",
            rename(key.trim(), &KEYS),
            rename(value.trim(), &VALUES)
        ));
    }
    // In a tag, each key has two letters and each value more.
    for word in extension.split('-').filter(|word| !word.is_empty()) {
        match settings.last_mut().filter(|_| word.len() > 2) {
            Some(setting) => *setting += &format!("-{word}"),
            None => settings.push(word.to_owned()),
        }
    }
    let mut settings: Vec<&str> = settings
        .iter()
        .map(|setting| setting.trim_end_matches("-true"))
        .collect();
    settings.sort_unstable();
    let language = if matches!(language, "" | "root") {
        "und"
    } else {
        language
    };
    if settings.is_empty() {
        language.to_owned()
    } else {
        format!("{language}-u-{}", settings.join("-"))
    }
}

#[cfg(test)]
mod tests {
    use super::canonical;

    #[test]
    fn a_locale_equals_its_language_tag_and_no_other() {
        for (old, tag) in [
            ("@colNumeric=yes", "und-u-kn"),
            ("en-u-kn-true", "en-u-kn"),
            ("de_DE@collation=phonebook", "de-DE-u-co-phonebk"),
            (
                "@colStrength=primary;colCaseLevel=yes",
                "und-u-kc-ks-level1",
            ),
            ("en_US.utf8", "en-US"),
        ] {
            assert_eq!(canonical(old), canonical(tag));
        }
        assert_ne!(canonical("@colNumeric=no"), canonical("und-u-kn"));
        assert_ne!(
            canonical("@colStrength=primary"),
            canonical("und-u-ks-level2")
        );
    }
}
