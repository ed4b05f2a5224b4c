//! Certificates, keys and revocation lists in PEM files.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use txferry_core::{Error, Result};

/// The items of one type in a file, of which there must be at least one. `parameter` is the
/// connection parameter that named the file.
pub(super) fn read_pem<T: PemObject>(parameter: &str, path: &Path) -> Result<Vec<T>> {
    let failed = |why: &str| {
        let path = path.display();
        Error::failed(format!("cannot read the {parameter} file {path}: {why}"))
    };
    let bytes = std::fs::read(path).map_err(|error| failed(&error.to_string()))?;
    let byte_order_mark = "\u{feff}".as_bytes();
    let text = bytes.strip_prefix(byte_order_mark).unwrap_or(&bytes);
    match T::pem_slice_iter(text).collect::<Result<Vec<T>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        _ => Err(failed("it holds no such certificate or key in PEM form")),
    }
}
