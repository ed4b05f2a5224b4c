//! How the two databases themselves differ, whatever is in them.

use txferry_core::Result;
use txferry_job::Finding;
use txferry_pgschema::Roles;
use txferry_pgwire::Conn;

use super::{note, warning};

/// What belongs to a database itself or to its server, and so is not carried.
struct DatabaseProperties {
    encoding: String,
    locale: String,
    owner: String,
    privileges: String,
    can_prepare: bool,
    /// Whether an ordinary role other than txferry's owns anything there.
    has_users_objects: bool,
    version: u32,
}

impl DatabaseProperties {
    fn read(conn: &mut Conn) -> Result<Self> {
        // Going through JSON serves for the columns that only some versions have.
        let sql = "
            select pg_encoding_to_char(encoding),
                   concat_ws(' ', datcollate, nullif(datctype, datcollate),
                             to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale'),
                   pg_get_userbyid(datdba),
                   coalesce(datacl::text, 'the default'),
                   current_setting('max_prepared_transactions')::int > 0,
                   exists (select from pg_shdepend join pg_roles r on r.oid = refobjid
                           where dbid = d.oid and deptype = 'o' and not rolsuper
                             and rolname <> current_user)
            from pg_database d where datname = current_database()";
        let row = conn.query_one(sql, &[])?;
        Ok(Self {
            encoding: row.text(0)?.to_owned(),
            locale: row.text(1)?.to_owned(),
            owner: row.text(2)?.to_owned(),
            privileges: row.text(3)?.to_owned(),
            can_prepare: row.bool(4)?,
            has_users_objects: row.bool(5)?,
            version: conn.version(),
        })
    }
}

/// Names the [`DatabaseProperties`] that differ in a way that matters. With `is_aligned`, txferry
/// gives the target the source's owner and privileges.
pub(super) fn differences(
    source: &mut Conn,
    target: &mut Conn,
    roles: &Roles,
    is_aligned: bool,
) -> Result<Vec<Finding>> {
    let source = DatabaseProperties::read(source)?;
    let target = DatabaseProperties::read(target)?;
    let mut findings = Vec::new();
    let mut compare = |what: &str, expected: &str, actual: &str, remedy: &str| {
        if expected != actual {
            let problem = format!(
                "the database's {what} is {expected} on the source and {actual} on the target"
            );
            findings.push(warning(problem, remedy));
        }
    };
    // UTF8 can hold the text of any other encoding, but not the arbitrary bytes of SQL_ASCII.
    if target.encoding != "UTF8" || source.encoding == "SQL_ASCII" {
        let remedy =
            "text that the target cannot hold stops the load: create it with the same encoding";
        compare("encoding", &source.encoding, &target.encoding, remedy);
    }
    let remedy =
        "text will sort differently: if that matters, create the target with the same locale";
    compare("locale", &source.locale, &target.locale, remedy);
    if !roles.no_owner && !is_aligned {
        let expected = roles.on_target(&source.owner);
        let remedy = "run on the target: ALTER DATABASE … OWNER TO …";
        compare("owner", expected, &target.owner, remedy);
    }
    if *roles == Roles::default() && !is_aligned {
        let what = "list of privileges";
        let remedy = "repeat GRANT and REVOKE … ON DATABASE on the target";
        compare(what, &source.privileges, &target.privileges, remedy);
    }
    if roles.no_owner && source.has_users_objects {
        findings.push(warning(
            "with --no-owner, the functions and checks of the source's users run with the rights of txferry's role on the target",
            "trust those users with that role, or use --map-role to a role without rights",
        ));
    }
    if source.can_prepare && !target.can_prepare {
        findings.push(note(
            "the target cannot prepare transactions, so prepared ones will arrive at their commit",
            "nothing, or raise max_prepared_transactions on the target",
        ));
    }
    if target.version < source.version {
        let problem = format!(
            "the target, PostgreSQL {}, is older than the source, {}",
            target.version, source.version
        );
        let remedy = "use no feature that the target lacks, or upgrade it";
        findings.push(warning(problem, remedy));
    }
    Ok(findings)
}
