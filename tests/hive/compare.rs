//! What a database holds, read through HiveQL and the metastore's own tables, and never through
//! txferry.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::kit::Session;
use crate::trial::Database;

/// The prefixes of the properties that may differ: statistics, times, each version's defaults,
/// where an Avro schema or Spark's files are kept, and replicators' own properties.
const UNCOMPARED: &str = "numFiles numPartitions numRows rawDataSize totalSize \
    COLUMN_STATS_ACCURATE transient_lastDdlTime last_modified_ EXTERNAL TRANSLATED_TO_EXTERNAL \
    external.table.purge discover.partitions avro.schema. serialization.format bucketing_version \
    repl. txferry path";

/// All that a database held at one moment.
#[derive(Debug, Default)]
pub struct DatabaseFacts {
    /// Lines that must be the same at both ends.
    pub facts: BTreeSet<String>,
    /// Every definition whole, with its locations and properties.
    pub definitions: String,
}

fn json(session: &mut Session, statement: &str) -> Result<Value, String> {
    let rows = session.try_sql(&format!("SET hive.ddl.output.format=json; {statement}"))?;
    serde_json::from_str(&rows.concat()).map_err(|error| format!("{statement}: {error}"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl DatabaseFacts {
    pub fn of(db: &Database) -> Result<Self, String> {
        let name = &db.name;
        let mut session = db.warehouse.session();
        let mut all = Self::default();
        let databases = json(&mut session, "SHOW DATABASES")?;
        if !items(&databases["databases"]).any(|other| other == name) {
            return Ok(all);
        }
        session.try_sql("SET mapreduce.input.fileinputformat.input.dir.recursive=true")?;
        let describe = format!("USE {name}; DESCRIBE DATABASE EXTENDED {name}");
        let info = json(&mut session, &describe)?;
        all.definitions += &info.to_string();
        let comment = info["comment"].as_str().unwrap_or_default();
        all.facts.insert(format!("comment {comment:?}"));
        all.properties("database", &info["params"]);
        let tables = json(&mut session, "SHOW TABLES")?;
        for table in items(&tables["tables"]).filter_map(Value::as_str) {
            all.table(&mut session, table)?;
        }
        let of_db = format!("JOIN DBS d ON d.DB_ID = x.DB_ID WHERE d.NAME = '{name}'");
        let functions = format!("SELECT FUNC_NAME, CLASS_NAME FROM FUNCS x {of_db}");
        let constraints = format!(
            "SELECT TBL_NAME, CONSTRAINT_NAME, CONSTRAINT_TYPE, PARENT_INTEGER_IDX, \
             ENABLE_VALIDATE_RELY, DEFAULT_VALUE \
             FROM KEY_CONSTRAINTS JOIN TBLS x ON x.TBL_ID = PARENT_TBL_ID {of_db}"
        );
        let rows = session.try_sql(&format!("!metastore {functions}; !metastore {constraints}"))?;
        all.facts.extend(rows);
        Ok(all)
    }

    fn properties(&mut self, owner: &str, properties: &Value) {
        let Some(properties) = properties.as_object() else {
            return;
        };
        for (key, value) in properties {
            if !UNCOMPARED.split(' ').any(|prefix| key.starts_with(prefix)) {
                self.facts.insert(format!("{owner}: {key}={value}"));
            }
        }
    }

    fn table(&mut self, session: &mut Session, name: &str) -> Result<(), String> {
        let info = json(session, &format!("DESCRIBE EXTENDED `{name}`"))?["tableInfo"].take();
        let keys: Vec<_> = items(&info["partitionKeys"])
            .map(|key| (&key["name"], &key["type"]))
            .collect();
        let kind = if info["parameters"]["external.table.purge"] == "TRUE" {
            &"MANAGED_TABLE".into()
        } else {
            &info["tableType"]
        };
        self.facts.insert(format!(
            "{name}: {kind} by {keys:?} as {}",
            info["viewOriginalText"]
        ));
        self.storage(name, &info, &keys);
        let partitions = if keys.is_empty() {
            Value::Null
        } else {
            json(session, &format!("SHOW PARTITIONS `{name}`"))?
        };
        for partition in items(&partitions["partitions"]) {
            let spec = items(&partition["values"]).map(|it| {
                format!(
                    "`{}` = {}",
                    it["columnName"].as_str().unwrap(),
                    it["columnValue"]
                )
            });
            let spec = spec.collect::<Vec<_>>().join(", ");
            let found = json(
                session,
                &format!("DESCRIBE EXTENDED `{name}` PARTITION ({spec})"),
            )?;
            self.storage(&format!("{name} ({spec})"), &found["partitionInfo"], &keys);
        }
        let mut rows = session.try_sql(&format!("SELECT * FROM `{name}`"))?;
        rows.sort();
        self.facts.insert(format!("{name}: rows {rows:?}"));
        Ok(())
    }

    /// Hive 3 describes partition keys among the columns, and Hive 4 does not.
    fn storage(&mut self, owner: &str, info: &Value, keys: &[(&Value, &Value)]) {
        // A view has no files, so its statistics answer nothing.
        let ignored = if info["tableType"] == "VIRTUAL_VIEW" {
            "BASIC_STATS"
        } else {
            ""
        };
        self.definitions += &info.to_string().replace(ignored, "");
        let storage = &info["sd"];
        let columns = items(&storage["cols"])
            .filter(|column| keys.iter().all(|key| *key.0 != column["name"]));
        let columns = columns.map(|it| {
            ["name", "type", "comment"].map(|part| it[part].as_str().unwrap_or_default())
        });
        let serde = &storage["serdeInfo"];
        let buckets = (&storage["numBuckets"], &storage["bucketCols"]);
        self.facts.insert(format!(
            "{owner}: columns {:?}",
            columns.collect::<Vec<_>>()
        ));
        self.facts.insert(format!(
            "{owner}: {} {} {buckets:?}",
            serde["serializationLib"], storage["inputFormat"]
        ));
        self.properties(owner, &serde["parameters"]);
        self.properties(owner, &info["parameters"]);
    }

    /// How a target differs from these facts of the source. Its definitions may also name no file
    /// of the source, and may not let queries be answered from statistics.
    pub fn differences(&self, source: &Database, target: &Database) -> Vec<String> {
        let on_target = match DatabaseFacts::of(target) {
            Ok(on_target) => on_target,
            Err(error) => return vec![error],
        };
        let missing = self
            .facts
            .difference(&on_target.facts)
            .map(|fact| format!("- {fact}"));
        let extra = on_target
            .facts
            .difference(&self.facts)
            .map(|fact| format!("+ {fact}"));
        let source_files = source.warehouse.files.trim_start_matches("file://");
        let forbidden = [source_files, "BASIC_STATS"]
            .into_iter()
            .filter(|text| on_target.definitions.contains(text));
        missing
            .chain(extra)
            .chain(forbidden.map(|text| format!("the target's definitions hold {text}")))
            .collect()
    }
}
