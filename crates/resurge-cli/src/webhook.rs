//! `[alert] webhook`: POSTs each alert in a form that Slack accepts. The consumer never waits for it.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, StatusCode, Uri, header};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use resurge::plan::Plan;
use resurge::settings::{self, Problem};
use resurge::{Alert, Consumer, Secrets};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::handlers::Fault;
use crate::handlers::http::{broken, connector, parse_url};

/// Alerts beyond this many are dropped while the webhook doesn't answer.
const QUEUE_LENGTH: usize = 64;

const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// The waits before each try.
const TRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

/// How long alerts that are on their way get once the consumer has ended.
const LAST_CALL: Duration = Duration::from_millis(500);

fn endpoint(plan: &Plan) -> Result<Option<(Uri, HttpsConnector<HttpConnector>)>, Problem> {
    let Some(url) = &plan.settings.alert.webhook else { return Ok(None) };
    let made = parse_url(url).and_then(|uri| Ok((connector(&settings::Handler::default(), &uri, REQUEST_LIMIT)?, uri)));
    let help = r#"write a URL such as "https://hooks.slack.com/services/...", with no user or password"#;
    let (connector, uri) = made.map_err(|Fault { message, .. }| Problem::new(&["alert"], "webhook", message, help))?;
    Ok(Some((uri, connector)))
}

pub fn check(plan: &Plan) -> Result<(), Problem> {
    endpoint(plan).map(drop)
}

/// Sends a consumer's alerts in the background.
pub struct Webhook(Option<JoinHandle<()>>);

impl Webhook {
    pub fn attach(consumer: Consumer, plan: &Plan) -> Result<(Consumer, Self), Problem> {
        let Some((uri, connector)) = endpoint(plan)? else { return Ok((consumer, Self(None))) };
        let (sender, mut bodies) = mpsc::channel(QUEUE_LENGTH);
        let (client, secrets) =
            (Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector), plan.secrets.clone());
        let task = tokio::spawn(async move {
            while let Some(body) = bodies.recv().await {
                deliver(&client, &uri, body, &secrets).await;
            }
        });
        let group = plan.settings.group.clone();
        let hook = move |alert: &Alert| {
            if sender.try_send(body(&group, alert)).is_err() {
                tracing::warn!("the alert webhook is too far behind, so an alert is dropped");
            }
        };
        Ok((consumer.on_alert(hook), Self(Some(task))))
    }

    pub async fn stop(self) {
        if let Some(task) = self.0 {
            tokio::time::timeout(LAST_CALL, task).await.ok();
        }
    }
}

fn body(group: &str, Alert { kind, topic, text, count, .. }: &Alert) -> Bytes {
    // Slack takes what is in angle brackets for a link or a mention, whether or not `mrkdwn` is off.
    let text =
        format!("resurge {group}, {topic}: {text}").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let body = serde_json::json!({
        "text": text, "mrkdwn": false, "unfurl_links": false, "kind": kind, "group": group, "topic": topic, "count": count,
    });
    body.to_string().into()
}

async fn deliver(
    client: &Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    uri: &Uri,
    body: Bytes,
    secrets: &Secrets,
) {
    let mut error = String::new();
    for wait in TRIES {
        tokio::time::sleep(wait).await;
        let request = Request::post(uri).header(header::CONTENT_TYPE, "application/json").body(Full::new(body.clone()));
        match tokio::time::timeout(REQUEST_LIMIT, client.request(request.expect("its parts are well-formed"))).await {
            Ok(Ok(response)) if response.status().is_success() => return,
            Ok(Ok(response)) => {
                error = format!("it answers {}", response.status());
                if !response.status().is_server_error() && response.status() != StatusCode::TOO_MANY_REQUESTS {
                    break;
                }
            }
            Ok(Err(cause)) => error = broken(&cause, true).message,
            Err(_) => error = "no answer in 10 s".to_owned(),
        }
    }
    secrets.clean(&mut error, 1024);
    tracing::warn!(%error, "an alert can't be sent, and is dropped; check alert.webhook");
}
