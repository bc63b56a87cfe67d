//! What the page asks for. Every route needs the token, takes JSON and gives JSON.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Console, jobs, records, watch};

const BODY_BYTES_MAX: usize = 64 << 10;

pub fn routes(console: Arc<Console>) -> Router {
    Router::new()
        .route("/api/plan", call(jobs::plan))
        .route("/api/execute", call(jobs::execute))
        .route("/api/stop", call(jobs::stop))
        .route_layer(middleware::from_fn_with_state(console.clone(), refuse_if_read_only))
        .route("/api/state", call(watch::state))
        .route("/api/letters", call(records::page))
        .route("/api/letter", call(records::letter))
        .route("/api/record", call(records::pending))
        .route("/api/job", call(jobs::show))
        .route_layer(middleware::from_fn_with_state(console.clone(), require_token))
        .with_state(console)
}

fn reply(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

fn failure(status: StatusCode, message: &str) -> Response {
    reply(status, &json!({ "error": message }))
}

async fn require_token(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    if console.token.is_in(request.headers()) {
        return next.run(request).await;
    }
    let message = "the token is missing or wrong; open the address that `resurge console` has printed";
    ([(header::WWW_AUTHENTICATE, "Bearer")], failure(StatusCode::UNAUTHORIZED, message)).into_response()
}

async fn refuse_if_read_only(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    match console.is_read_only {
        true => failure(StatusCode::FORBIDDEN, "this console changes nothing; start one without --read-only"),
        false => next.run(request).await,
    }
}

/// The library's calls block, so each answer is worked out on a thread of its own.
fn call<Input: DeserializeOwned + 'static>(
    answer: fn(&Arc<Console>, Input) -> anyhow::Result<Value>,
) -> MethodRouter<Arc<Console>> {
    post(async move |State(console): State<Arc<Console>>, body: Body| {
        let Ok(body) = to_bytes(body, BODY_BYTES_MAX).await else {
            return failure(StatusCode::PAYLOAD_TOO_LARGE, "the request has over 64 KiB; shorten it");
        };
        let shared = console.clone();
        let work = move || answer(&shared, serde_json::from_slice(&body).context("the request can't be read")?);
        match tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(anyhow!(panic))) {
            Ok(value) => reply(StatusCode::OK, &value),
            Err(error) => {
                let is_kafkas = !matches!(error.downcast_ref(), None | Some(resurge::Error::Refused(_)));
                let status = if is_kafkas { StatusCode::BAD_GATEWAY } else { StatusCode::BAD_REQUEST };
                failure(status, &console.source.explain(error))
            }
        }
    })
}
