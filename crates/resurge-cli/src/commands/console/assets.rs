//! The page's files, which hold no data and need no token.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Only the console's own files run or load, nothing can be turned into markup, and no other page can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($path:literal),* $(,)?) => { [$((concat!("/", $path), include_str!(concat!("../../../web/", $path)))),*] };
}

const FILES: &[(&str, &str)] = &embed![
    "common/base.css",
    "common/chart.js",
    "common/dom.js",
    "console/action.js",
    "console/api.js",
    "console/causes.js",
    "console/console.css",
    "console/format.js",
    "console/icon.svg",
    "console/letters.js",
    "console/main.js",
    "console/parts.js",
    "console/record.js",
    "console/status.js",
];

pub fn routes() -> Router {
    let page = ("/", include_str!("../../../web/console/index.html"));
    FILES.iter().chain([&page]).fold(Router::new(), |routes, &(path, text)| {
        let kind = match path.rsplit_once('.') {
            Some((_, "css")) => "text/css; charset=utf-8",
            Some((_, "js")) => "text/javascript; charset=utf-8",
            Some((_, "svg")) => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)];
        routes.route(path, get(async move || (headers, text)))
    })
}
