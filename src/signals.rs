//! The first SIGTERM or Ctrl-C asks for a clean stop. A second ends the process, which is as safe
//! as any crash.

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use txferry_core::{Error, Result, Stop};

/// The stop that the first signal requests.
pub fn stop_on_signal() -> Result<Stop> {
    let failed = |error| Error::failed(format!("cannot listen for signals: {error}"));
    let stop = Stop::default();
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
    let requested = stop.clone();
    let listen = move || {
        for signal in signals.forever() {
            if requested.is_requested() {
                std::process::exit(128 + signal);
            }
            requested.request();
        }
    };
    std::thread::Builder::new()
        .name("signals".to_owned())
        .spawn(listen)
        .map_err(failed)?;
    Ok(stop)
}
