//! One contract for every kind of store, held against a real folder and a real S3 server.

mod contract;
mod dumps;

use txferry_store::Store;
use txferry_test_support::S3Server;

fn bucket(name: &str) -> Store {
    let server = S3Server::shared();
    Store::open_s3(
        &server.bucket(name),
        &server.endpoint(),
        S3Server::KEY_ID,
        S3Server::SECRET,
    )
    .unwrap()
}
