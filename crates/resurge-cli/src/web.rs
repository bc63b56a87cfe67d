//! What the playground's and the console's servers share: they answer only their own pages, under their own names.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use tokio::net::TcpListener;

/// A port that is bound, and not yet served.
pub struct Site(TcpListener);

impl Site {
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).await;
        Ok(Self(listener.with_context(|| format!("can't listen on {address}; choose another with --bind"))?))
    }

    /// The address to open, with no final slash.
    pub fn url(&self) -> anyhow::Result<String> {
        Ok(format!("http://{}", self.0.local_addr()?))
    }

    /// Serves until the process ends.
    pub async fn serve(self, routes: Router) -> anyhow::Result<()> {
        Ok(axum::serve(self.0, routes.layer(middleware::from_fn(guard))).await?)
    }
}

/// Any other name may be a stranger's that resolves to this machine, whose pages would then count as ours.
fn is_own_host(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

fn refusal(method: &Method, path: &str, headers: &HeaderMap) -> Option<&'static str> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let Some(host) = text("host").filter(|host| is_own_host(host)) else {
        return Some("this Host is refused; open the address that resurge has printed, or localhost\n");
    };
    let is_own_origin = text("origin").is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
    let is_own_site = text("sec-fetch-site").is_none_or(|site| ["same-origin", "none"].contains(&site));
    // A link or a frame may lead to the page, which holds no data.
    let is_visit = method == Method::GET && path == "/" && text("sec-fetch-mode") == Some("navigate");
    (!(is_own_origin && (is_own_site || is_visit))).then_some("requests from other sites are refused\n")
}

async fn guard(request: Request, next: Next) -> Response {
    let mut response = match refusal(request.method(), request.uri().path(), request.headers()) {
        Some(text) => (StatusCode::FORBIDDEN, text).into_response(),
        None => next.run(request).await,
    };
    let fixed = [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
