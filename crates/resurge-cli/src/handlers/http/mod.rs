//! The HTTP handler: one POST for each record, or for each batch.

mod connections;
mod deaths;
mod request;
mod tls;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName};
use hyper::{Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use resurge::plan::TopicPlan;
use resurge::wire::json::{Answer, read_batch_answers};
use resurge::wire::{ANSWER_BYTES_MAX, http as wire};
use resurge::{Failure, Output, Record, Secret, Verdict, settings};
use tower_service::Service;

use super::Fault;
use connections::{Connections, IDLE_TIMEOUT};
use deaths::Coroner;
use request::Template;
pub use request::parse_url;

static VERDICT: HeaderName = HeaderName::from_static("resurge-verdict");
static ERROR: HeaderName = HeaderName::from_static("resurge-error");

const RESET: &str = "ConnectionReset";

/// What servers commonly accept of request headers.
const USUAL_HEADER_BYTES_MAX: usize = 8 * 1024;

enum Transport {
    Http1(Connections),
    /// Where HTTP/2 is set or may be negotiated, calls share a connection, which needs a task of its own.
    Shared(Client<HttpsConnector<HttpConnector>, Full<Bytes>>),
}

pub struct Endpoint {
    transport: Transport,
    template: Template,
    coroner: Coroner,
    /// The statuses that rules name. Any other success needn't go to the rules.
    ruled_statuses: Vec<u16>,
}

pub fn connector(
    handler: &settings::Handler,
    uri: &Uri,
    limit: Duration,
) -> Result<HttpsConnector<HttpConnector>, Fault> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(limit));
    let tls = HttpsConnectorBuilder::new()
        .with_tls_config(tls::config(handler, uri.scheme_str() == Some("https"))?)
        .https_or_http();
    Ok(match handler.http2 {
        None => tls.enable_all_versions().wrap_connector(tcp),
        Some(true) => tls.enable_http2().wrap_connector(tcp),
        Some(false) => tls.enable_http1().wrap_connector(tcp),
    })
}

/// Connects, with the TLS handshake if there is one, and sends no request.
pub(super) async fn reach(url: &Secret, handler: &settings::Handler) -> Result<String, String> {
    let (uri, limit) = (parse_url(url).map_err(|fault| fault.message)?, Duration::from_secs(5));
    let address = uri.authority().map(ToString::to_string).unwrap_or_default();
    let connecting = connector(handler, &uri, limit).map_err(|fault| fault.message)?.call(uri);
    let cause = match tokio::time::timeout(limit, connecting).await {
        Ok(Ok(_)) => return Ok(format!("{address} takes connections")),
        Ok(Err(error)) => broken(&*error, true).message,
        Err(_) => "no answer in 5 s".to_owned(),
    };
    Err(format!("{address} can't be reached: {cause}; check handler.url, and that the service runs"))
}

impl Endpoint {
    pub(super) fn new(url: &Secret, topic: &TopicPlan) -> Result<Self, Fault> {
        let template = Template::new(url, &topic.handler)?;
        // Ahead of the call's own timeout, so that an unreachable host is `unavailable` and uses no attempt.
        let connector = connector(&topic.handler, template.uri(), topic.timeout / 2)?;
        let transport = if topic.handler.http2.unwrap_or(template.uri().scheme_str() == Some("https")) {
            let mut client = Client::builder(TokioExecutor::new());
            client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
            Transport::Shared(client.http2_only(topic.handler.http2.is_some()).build(connector))
        } else {
            Transport::Http1(Connections::new(connector, template.uri()))
        };
        let ruled_statuses = topic.policy.rules.iter().flat_map(|rule| rule.written.status.clone()).collect();
        Ok(Self { transport, coroner: Coroner::new(template.uri()), template, ruled_statuses })
    }

    pub async fn call(self: Arc<Self>, record: Record) -> Result<Vec<Output>, Failure> {
        let (request, header_bytes) = self.template.request(record)?;
        let answer = self.send(request, false).await;
        let result = answer.and_then(|json| {
            if json.is_empty() { Ok(Vec::new()) } else { Answer::parse(&json, Some(Verdict::Ok)).result }
        });
        result.map_err(|mut failure| {
            if header_bytes > USUAL_HEADER_BYTES_MAX {
                let note =
                    format!("the key and headers take {header_bytes} bytes as HTTP headers, which may be too large; ");
                failure.message.insert_str(0, &note);
            }
            failure
        })
    }

    pub async fn call_batch(
        self: Arc<Self>,
        records: Vec<Record>,
    ) -> Result<Vec<Result<Vec<Output>, Failure>>, Failure> {
        let (request, count) = (self.template.batch_request(&records), records.len());
        drop(records);
        match self.send(request, true).await?.trim_ascii() {
            [] => Ok(vec![Ok(Vec::new()); count]),
            json => read_batch_answers(json, count),
        }
    }

    /// Gives a success's answer in JSON, which is empty if it has none.
    async fn send(&self, request: Request<Full<Bytes>>, is_batch: bool) -> Result<Vec<u8>, Failure> {
        let read = |response| self.read(response, is_batch);
        let result = match &self.transport {
            Transport::Http1(connections) => connections.exchange(request, read).await,
            Transport::Shared(client) => match client.request(request).await {
                Ok(response) => read(response).await,
                Err(error) => Err(broken(&error, error.is_connect())),
            },
        };
        match result {
            // Boxed, so that its timers and sockets don't weigh on every call.
            Err(failure) if failure.status.is_none() && failure.error == RESET => {
                Err(if Box::pin(self.coroner.has_died()).await { failure.death() } else { failure })
            }
            result => result,
        }
    }

    async fn read(&self, response: hyper::Response<Incoming>, is_batch: bool) -> Result<Vec<u8>, Failure> {
        self.coroner.note_answer();
        let (head, mut body) = response.into_parts();
        let (status, verdict) = (head.status.as_u16(), text(&head.headers, &VERDICT));
        let is_success = match &verdict {
            Some(stated) => stated.parse() == Ok(Verdict::Ok),
            None => head.status.is_success(),
        };
        let media_type = text(&head.headers, &header::CONTENT_TYPE).unwrap_or_default();
        let is_answer =
            media_type.split(';').next().is_some_and(|name| name.trim().eq_ignore_ascii_case(wire::ANSWER_TYPE));
        let is_answer = (is_answer || is_batch) && is_success;

        let (mut kept, limit) = (Vec::new(), if is_answer { ANSWER_BYTES_MAX + 1 } else { wire::MESSAGE_BYTES_READ });
        while let Some(frame) = body.frame().await {
            match frame {
                Ok(frame) => kept.extend(frame.data_ref().into_iter().flatten().take(limit - kept.len())),
                // A success counts only once it has arrived whole.
                Err(error) if is_success => return Err(broken(&error, false)),
                Err(_) => break,
            }
            if kept.len() == limit && (is_answer || !is_success) {
                break;
            }
        }

        if !is_success
            || (verdict.is_none() && (!is_answer || kept.is_empty()) && self.ruled_statuses.contains(&status))
        {
            let (error, retry_after) = (text(&head.headers, &ERROR), text(&head.headers, &header::RETRY_AFTER));
            let (verdict, error, retry_after) = (verdict.as_deref(), error.as_deref(), retry_after.as_deref());
            let now = resurge::operate::now();
            return Err(wire::Response { status, verdict, error, retry_after, body: &kept }.failure(now));
        }
        if kept.len() > ANSWER_BYTES_MAX {
            return Err(resurge::wire::too_large());
        }
        Ok(if is_answer { kept } else { Vec::new() })
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<std::borrow::Cow<'a, str>> {
    Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()))
}

/// A call that got no whole answer.
pub fn broken(error: &(dyn Error + 'static), is_connect: bool) -> Failure {
    let causes: Vec<_> = resurge::causes(error).collect();
    let message = causes.iter().map(ToString::to_string).collect::<Vec<_>>().join(": ");
    // Under TLS 1.3, a refused client certificate shows only after connecting.
    let (name, verdict) = if causes.iter().any(|cause| cause.is::<rustls::Error>()) {
        ("TlsFailed", Verdict::Unavailable)
    } else if is_connect {
        ("ConnectFailed", Verdict::Unavailable)
    } else if causes.iter().filter_map(|cause| cause.downcast_ref()).any(hyper::Error::is_parse) {
        ("NotHttp", Verdict::Unavailable)
    } else {
        (RESET, Verdict::Transient)
    };
    Failure::new(name, message).fallback(verdict)
}
