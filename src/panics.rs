//! A panic on any thread ends the process, which is as safe as any crash. Otherwise the other
//! threads would wait for that one for ever.

pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !txferry_job::panics::is_contained() {
            report(panic);
            std::process::exit(1);
        }
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    #[test]
    fn a_panic_on_another_thread_ends_the_process_with_code_1() {
        const CHILD: &str = "TEST_PANICS";
        if std::env::var_os(CHILD).is_some() {
            super::exit_on_panic();
            std::thread::spawn(|| panic!("planted"));
            std::thread::sleep(Duration::from_secs(30));
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["panics::tests", "--nocapture"])
            .env(CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("planted"));
    }
}
