//! The demo's last acts: a cutover while orders come in, a write on the new server, and the way back.

use std::time::Duration;

use txferry_core::{Error, Result, Stop};
use txferry_job::workers;
use txferry_pgwire::sqlstate::READ_ONLY_SQL_TRANSACTION;
use txferry_pgwire::{Conn, ConnInfo, Options};
use txferry_postgres::{CutoverTerms, Postgres};

use super::script::{act, grouped, line};
use super::{Demo, ORDERS, PATIENCE, count};

const ORDER: &str = "insert into orders (customer, item) values (3, 3) returning id";

impl Demo<'_> {
    pub(super) fn there_and_back(&mut self) -> Result<()> {
        self.while_following(Self::cut_over_under_load)?;
        self.write_on_new_server()?;
        self.go_back()
    }

    fn cut_over_under_load(&mut self) -> Result<()> {
        act(
            6,
            "A cutover while orders come in, which leaves a way back",
            &self.job.stop,
        )?;
        let before = count(&mut self.source, ORDERS)?;
        let shopping = self.job.stop.child();
        let (blocked, placed) = std::thread::scope(|scope| {
            let shopper = scope.spawn(|| shop_until_refused(self.from, &shopping));
            let blocked = self.cut_over(self.from, self.to, true);
            let blocked = workers::stop_on_error(&shopping, blocked);
            (blocked, workers::joined(shopper.join()))
        });
        let (blocked, placed) = (blocked?, placed?);
        let text = format!(
            "takes {} more orders, and then refuses writes",
            grouped(placed)
        );
        line("source", text)?;
        line(
            "txferry",
            format!("the target was ready {} ms later", blocked.as_millis()),
        )?;
        let held = count(&mut self.target, ORDERS)?;
        if held != before + placed {
            let message = format!("the target has {held} orders, and not {}", before + placed);
            return Err(Error::failed(message));
        }
        line(
            "target",
            format!("{} orders: every one that was taken", grouped(held)),
        )
    }

    fn write_on_new_server(&mut self) -> Result<()> {
        act(
            7,
            "A write on the new server reaches the old one",
            &self.job.stop,
        )?;
        let id = grouped(count(&mut self.target, ORDER)?);
        line("target", format!("takes order {id}"))?;
        self.backend.run(&self.job, self.to, self.from)?;
        let last = grouped(count(&mut self.source, "select max(id) from orders")?);
        line("source", format!("has order {last}, with no new copy"))
    }

    fn go_back(&mut self) -> Result<()> {
        act(8, "The way back", &self.job.stop)?;
        let blocked = self.cut_over(self.to, self.from, false)?;
        line(
            "txferry",
            format!(
                "a cutover in the other direction, in {} ms",
                blocked.as_millis()
            ),
        )?;
        let id = grouped(count(&mut self.source, ORDER)?);
        line("source", format!("takes writes again: order {id}"))?;
        match self.target.execute(ORDER) {
            Ok(()) => Err(Error::failed("the new server still takes writes")),
            Err(error) => line("target", error),
        }
    }

    /// Returns for how long writes were blocked.
    fn cut_over(&self, from: &str, to: &str, reverse: bool) -> Result<Duration> {
        let terms = CutoverTerms {
            timeout: PATIENCE,
            reverse,
            ..CutoverTerms::default()
        };
        let report = Postgres::default().cutover(&self.job, from, to, &terms)?;
        Ok(report.unwrap_or_default().blocked)
    }
}

/// Places one order after another. Returns how many the server has taken.
fn shop_until_refused(url: &str, stop: &Stop) -> Result<u64> {
    let mut conn = Conn::connect(&ConnInfo::parse(url)?, &Options::default())?;
    let mut placed = 0;
    loop {
        match conn.execute(ORDER) {
            Err(error) if error.code() == Some(READ_ONLY_SQL_TRANSACTION) => return Ok(placed),
            outcome => outcome?,
        }
        placed += 1;
        stop.sleep(Duration::from_millis(2))?;
    }
}
