//! `txferry demo`, from start to end and cut short.

use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;
use txferry_test_support::{Background, Version, txferry, wait_for};

/// Gives the demo, and the folder that its servers are in.
fn start() -> (Background, TempDir) {
    let folder = TempDir::new().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o1777)).unwrap();
    let bin = Version::of_this_test().bin();
    let mut command = txferry();
    command
        .arg("demo")
        .env("TMPDIR", folder.path())
        .env("PG_BIN", bin);
    (Background::start(&mut command), folder)
}

fn is_empty(folder: &TempDir) -> bool {
    folder.path().read_dir().unwrap().next().is_none()
}

#[test]
fn it_shows_each_act_and_cleans_up() {
    let (demo, folder) = start();
    let shown = demo.wait().succeeded().stdout;
    let mut rest = shown.as_str();
    for act in [
        "10,000 customers",
        "nullified",
        "4,500 orders",
        "open",
        "aborted",
        "prepared",
        "committed",
        "4,501",
        "equals",
        "refuses writes",
        "every one that was taken",
        "with no new copy",
        "takes writes again",
        "blocked",
    ] {
        let Some((_, after)) = rest.split_once(act) else {
            panic!("{act:?} is not in its place:\n{shown}");
        };
        rest = after;
    }
    assert!(is_empty(&folder));
}

#[test]
fn it_cleans_up_after_ctrl_c_and_after_a_kill() {
    for is_killed in [false, true] {
        let (mut demo, folder) = start();
        wait_for("the first copy starts", || {
            demo.text().contains("a shop") || !demo.is_running()
        });
        assert!(!is_empty(&folder), "{}", demo.text());
        if is_killed {
            drop(demo);
            wait_for("the servers are gone", || is_empty(&folder));
        } else {
            demo.interrupt().names("stopped").exits_with(1);
            assert!(is_empty(&folder));
        }
    }
}
