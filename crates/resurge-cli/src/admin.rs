//! `[admin] listen`: metrics, status and health over HTTP.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use resurge::Handle;

use crate::metrics;

/// Binds `address`, and serves in the background from then on.
pub async fn serve(address: SocketAddr, consumer: Handle) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("can't listen on {address}; choose another admin.listen"))?;
    tracing::info!(address = %listener.local_addr()?, "serving /metrics, /status, /healthz and /readyz");
    let routes = Router::new()
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .route("/status", get(status))
        .route("/metrics", get(metrics));
    tokio::spawn(axum::serve(listener, routes.with_state(consumer)).into_future());
    Ok(())
}

const NOT_RUNNING: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n");

/// A consume loop that dies ends the process, so only one that hangs can fail this.
async fn liveness(State(consumer): State<Handle>) -> impl IntoResponse {
    let answer = tokio::time::timeout(Duration::from_secs(10), consumer.status()).await;
    answer.map(|_| "ok\n").map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "the consume loop doesn't answer\n"))
}

async fn readiness(State(consumer): State<Handle>) -> impl IntoResponse {
    consumer.status().await.filter(|status| !status.stopping).map(|_| "ok\n").ok_or(NOT_RUNNING)
}

async fn status(State(consumer): State<Handle>) -> impl IntoResponse {
    let json = consumer.status().await.and_then(|status| serde_json::to_string_pretty(&status).ok());
    json.map(|json| ([(header::CONTENT_TYPE, "application/json")], json + "\n")).ok_or(NOT_RUNNING)
}

async fn metrics(State(consumer): State<Handle>) -> impl IntoResponse {
    let text = metrics::render(consumer.status().await.unwrap_or_default());
    ([(header::CONTENT_TYPE, prometheus_client::encoding::prometheus_text::CONTENT_TYPE)], text)
}
