//! Whom the HTTP handler trusts, and how it proves who it is.

use std::path::Path;

use resurge::settings;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::handlers::Fault;

pub(super) fn config(handler: &settings::Handler, is_https: bool) -> Result<ClientConfig, Fault> {
    let mut roots = RootCertStore::empty();
    match &handler.ca_file {
        Some(path) => {
            let add = |certificate| roots.add(certificate).map_err(|error| unreadable("ca_file", path, error));
            certificates("ca_file", path)?.into_iter().try_for_each(add)?;
        }
        None if is_https => drop(roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)),
        None => {}
    }
    if is_https && roots.is_empty() {
        return Err(Fault::new(
            "url",
            "this system has no trusted certificates",
            "install them, or set handler.ca_file",
        ));
    }
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions().expect("the provider has them").with_root_certificates(roots);
    match (&handler.cert_file, &handler.key_file) {
        (None, None) => Ok(config.with_no_client_auth()),
        (Some(_), None) => Err(Fault::new("cert_file", "a certificate needs its key", "set key_file too")),
        (None, Some(_)) => Err(Fault::new("key_file", "a key needs its certificate", "set cert_file too")),
        (Some(certificate), Some(key_path)) => {
            // The parser's own error may quote a line of the key.
            let key = read("key_file", key_path, PrivateKeyDer::from_pem_slice, "it holds no unencrypted private key")?;
            let config = config.with_client_auth_cert(certificates("cert_file", certificate)?, key);
            config.map_err(|error| unreadable("key_file", key_path, error))
        }
    }
}

fn certificates(key: &'static str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let parse = |text: &[u8]| {
        let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
        if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) }
    };
    read(key, path, parse, "it holds no certificate")
}

fn read<T>(
    key: &'static str,
    path: &Path,
    parse: impl Fn(&[u8]) -> Result<T, pem::Error>,
    otherwise: &str,
) -> Result<T, Fault> {
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(key, path, error))?;
    parse(text.trim_start_matches('\u{feff}').as_bytes()).map_err(|_| unreadable(key, path, otherwise))
}

fn unreadable(key: &'static str, path: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::new(key, format!("can't use {}: {cause}", path.display()), "name a PEM file")
}
