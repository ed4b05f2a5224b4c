//! Hashing rows alike on two servers.

use txferry_core::Result;
use txferry_job::workers;
use txferry_pgwire::Conn;

use super::both_ends::BothEnds;
use super::generated;
use super::session::End;

#[derive(Clone, Copy)]
pub enum HashFunction {
    /// The server's own, whose result depends on its encoding and byte order.
    Quick,
    /// A slower one that gives the same result on any server.
    Portable,
}

impl HashFunction {
    /// The quick function serves if both servers have the same encoding and byte order.
    pub fn choose(source: &mut Conn, target: &mut Conn) -> Result<Self> {
        let probe = "
            select pg_catalog.current_setting('server_encoding'),
                   pg_catalog.hashtextextended('the order of bytes'::pg_catalog.text,
                                               0::pg_catalog.int8)";
        if source.query_one(probe, &[])? == target.query_one(probe, &[])? {
            Ok(Self::Quick)
        } else {
            Ok(Self::Portable)
        }
    }

    /// An SQL expression that hashes the expression `text`.
    pub fn of(self, text: &str) -> String {
        match self {
            Self::Quick => format!("pg_catalog.hashtextextended({text} collate \"C\", 0)"),
            Self::Portable => generated::portable_hash(text),
        }
    }
}

/// Runs `work` on the source and on the target at the same time.
pub fn at_both_ends<T: Send>(
    source: &mut Conn,
    target: &mut Conn,
    work: impl Fn(End, &mut Conn) -> Result<T> + Sync,
) -> Result<BothEnds<T>> {
    std::thread::scope(|scope| {
        let target_thread = scope.spawn(|| work(End::Target, target));
        let on_source = work(End::Source, source);
        let on_target = workers::joined(target_thread.join());
        Ok(BothEnds {
            source: on_source.map_err(|error| error.context("source"))?,
            target: on_target.map_err(|error| error.context("target"))?,
        })
    })
}
