//! The kinds of object that have records. Each has a query in `sql/records/kinds`.

/// Some rows of one catalog, and the query that describes them.
pub(super) struct Kind {
    pub catalog: &'static str,
    /// The condition on the catalog's row `o` under which it is of this kind.
    pub filter: &'static str,
    /// The query's template, by its path in `sql`.
    pub path: &'static str,
    pub source: &'static str,
}

macro_rules! kind {
    ($name:literal, $catalog:literal) => {
        kind!($name, $catalog, "true")
    };
    ($name:literal, $catalog:literal, $filter:literal) => {
        Kind {
            catalog: $catalog,
            filter: $filter,
            path: concat!("records/kinds/", $name, ".sql"),
            source: include_str!(concat!("../../sql/records/kinds/", $name, ".sql")),
        }
    };
}

/// In the order in which records are read. A kind's position is a part of the name of its function
/// on the source, so a new one goes at the end.
pub(super) const KINDS: &[Kind] = &[
    kind!(
        "relation",
        "pg_class",
        "o.relkind in ('r', 'p', 'f', 'v', 'm', 'c')"
    ),
    kind!("sequence", "pg_class", "o.relkind = 'S'"),
    kind!("index", "pg_class", "o.relkind in ('i', 'I')"),
    kind!("check", "pg_constraint", "o.contype = 'c'"),
    kind!("foreign_key", "pg_constraint", "o.contype = 'f'"),
    kind!(
        "trigger",
        "pg_trigger",
        "not o.tgisinternal or o.tgparentid <> 0"
    ),
    kind!("rule", "pg_rewrite", "o.rulename <> '_RETURN'"),
    kind!("policy", "pg_policy"),
    kind!("statistics", "pg_statistic_ext"),
    kind!("schema", "pg_namespace"),
    kind!("extension", "pg_extension"),
    kind!("enum", "pg_type", "o.typtype = 'e'"),
    kind!("domain", "pg_type", "o.typtype = 'd'"),
    kind!("range", "pg_type", "o.typtype = 'r'"),
    kind!(
        "base_type",
        "pg_type",
        "(o.typtype = 'b' and o.typarray <> 0) or not o.typisdefined"
    ),
    kind!("routine", "pg_proc", "o.prokind <> 'a'"),
    kind!("aggregate", "pg_proc", "o.prokind = 'a'"),
    kind!("cast", "pg_cast"),
    kind!("operator", "pg_operator", "o.oprcode <> 0"),
    kind!("operator_family", "pg_opfamily"),
    kind!("operator_class", "pg_opclass"),
    kind!("collation", "pg_collation"),
    kind!("conversion", "pg_conversion"),
    kind!("search_parser", "pg_ts_parser"),
    kind!("search_template", "pg_ts_template"),
    kind!("search_dictionary", "pg_ts_dict"),
    kind!("search_configuration", "pg_ts_config"),
    kind!("foreign_data_wrapper", "pg_foreign_data_wrapper"),
    kind!("foreign_server", "pg_foreign_server"),
    kind!("user_mapping", "pg_user_mapping"),
    kind!("default_privileges", "pg_default_acl"),
    kind!("language", "pg_language"),
    kind!("transform", "pg_transform"),
    kind!("access_method", "pg_am"),
    kind!(
        "event_trigger",
        "pg_event_trigger",
        "o.evtname !~ '^txferry'"
    ),
];

/// The catalogs of all kinds, each once.
pub(super) fn catalogs() -> Vec<&'static str> {
    let mut catalogs = Vec::new();
    for kind in KINDS {
        if !catalogs.contains(&kind.catalog) {
            catalogs.push(kind.catalog);
        }
    }
    catalogs
}
