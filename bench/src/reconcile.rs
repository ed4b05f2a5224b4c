//! What `--reconcile` costs beside a first copy of the same rows.

use txferry_test_support::{Ferry, Proxy};

use crate::rig::{self, timed};
use crate::{Figures, Options, table_of_medians};

pub fn run(options: &Options) {
    let rows = options.sized(2_000_000);
    let title = format!("Reconciling {rows} rows");
    let columns = "Work | Seconds | To and from the source, MB";
    table_of_medians(options, (&title, columns), &[1, 1], || round(rows));
}

fn round(rows: u64) -> Vec<Figures> {
    let clusters = [rig::cluster("off"), rig::cluster("off")];
    let [source, target] = clusters.each_ref().map(|end| end.create("reconcile", ""));
    source.sql(&format!(
        "create table t (id int8 primary key, email text, note text, n int);
         insert into t select g, md5(g::text), repeat(md5(g::text), 2), g % 1000
         from generate_series(1, {rows}) g;
         vacuum analyze; checkpoint"
    ));
    // The proxy counts what the source sends and is sent.
    let proxy = Proxy::to(clusters[0].port());
    let ferry = Ferry::new(&proxy.url(&source.url), &target.url);
    let digest = "select count(*), sum(hashtextextended(t::text, 0)) from t";
    let measure = |work: &str, flags: &[&str]| {
        let before = proxy.bytes_passed();
        let (seconds, _) = timed(ferry.command("run", flags).arg("--until-caught-up"));
        let megabytes = (proxy.bytes_passed() - before) as f64 / 1e6;
        assert_eq!(source.sql(digest), target.sql(digest));
        target.sql("vacuum; checkpoint");
        (work.to_owned(), vec![seconds, megabytes])
    };

    let mut table = vec![
        measure("first copy", &[]),
        measure("reconcile, all rows equal", &["--reconcile"]),
    ];
    for (share, every) in [("0.01%", 10_000), ("1%", 100)] {
        target.sql(&format!("update t set n = -1 where id % {every} = 0"));
        table.push(measure(
            &format!("reconcile, {share} differ"),
            &["--reconcile"],
        ));
    }
    table
}
