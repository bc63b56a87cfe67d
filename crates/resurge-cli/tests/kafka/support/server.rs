use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{HeaderMap, Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::*;

/// A request, as the handler saw it.
#[derive(Clone, Debug)]
pub struct Call {
    pub partition: i32,
    pub offset: i64,
    pub attempt: u32,
    pub at: Instant,
    pub uri: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// When it was answered, and with what status.
    pub answered: Option<(Instant, u16)>,
}

impl Call {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
    delay: Duration,
    gate: Option<Gate>,
    breaks_off: bool,
}

pub fn reply(status: u16) -> Reply {
    Reply { status, ..Reply::default() }
}

pub fn ok_if(holds: bool, otherwise: u16) -> Reply {
    reply(if holds { 200 } else { otherwise })
}

impl Reply {
    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn body(self, body: impl ToString) -> Self {
        Self { body: body.to_string(), ..self }
    }

    /// Emits records, each as its topic, key and value.
    pub fn emitting(self, outputs: &[[&str; 3]]) -> Self {
        let emit =
            outputs.iter().map(|[topic, key, value]| serde_json::json!({ "topic": topic, "key": key, "value": value }));
        let verdict = if self.status == 200 { "ok" } else { "retry" };
        let answer = serde_json::json!({ "verdict": verdict, "emit": emit.collect::<Vec<_>>() });
        self.header("content-type", "application/vnd.resurge+json").body(answer)
    }

    pub fn after(self, delay_ms: u64) -> Self {
        Self { delay: millis(delay_ms), ..self }
    }

    pub fn never(self) -> Self {
        self.behind(&Gate::default())
    }

    pub fn behind(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }

    /// The connection is closed in the middle of the body.
    pub fn broken_off(self) -> Self {
        Self { breaks_off: true, ..self }
    }
}

/// Shut until it is opened.
#[derive(Clone, Default)]
pub struct Gate(tokio::sync::watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub async fn opened(&self) {
        self.0.subscribe().wait_for(|&is_open| is_open).await.unwrap();
    }

    pub fn is_open(&self) -> bool {
        *self.0.borrow()
    }
}

/// An HTTP handler. Dropping it closes its connections.
pub struct Server {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
    task: JoinHandle<()>,
}

type Script = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;

impl Server {
    pub fn start(script: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> Self {
        Self::with(None, true, script)
    }

    /// Without `records`, it keeps no calls.
    pub fn with(
        tls: Option<TlsAcceptor>,
        records: bool,
        script: impl Fn(&Call) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Self::at("127.0.0.1:0", tls, records, script)
    }

    pub fn at(
        address: &str,
        tls: Option<TlsAcceptor>,
        records: bool,
        script: impl Fn(&Call) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind(address)).unwrap();
        let url = format!("{}://{}/", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let (script, calls): (Script, Arc<Mutex<Vec<Call>>>) = (Arc::new(script), Arc::default());
        let log = records.then(|| calls.clone());
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (script, log, tls) = (script.clone(), log.clone(), tls.clone());
                let service = hyper::service::service_fn(move |request| serve(request, script.clone(), log.clone()));
                connections.spawn(async move {
                    let builder = auto::Builder::new(TokioExecutor::new());
                    match tls {
                        Some(tls) => {
                            builder.serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service).await.ok()
                        }
                        None => builder.serve_connection(TokioIo::new(stream), service).await.ok(),
                    }
                });
            }
        });
        Self { url, calls, task }
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.calls.lock().unwrap().len()
    }

    pub fn calls_for(&self, offset: i64) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.offset == offset).cloned().collect()
    }

    pub fn attempts_for(&self, offset: i64) -> Vec<u32> {
        self.calls_for(offset).iter().map(|call| call.attempt).collect()
    }

    /// The positions that got a success, once for each.
    pub fn handled(&self) -> Vec<(i32, i64)> {
        let calls = self.calls.lock().unwrap();
        calls
            .iter()
            .filter(|call| matches!(call.answered, Some((_, 200..=299))))
            .map(|call| (call.partition, call.offset))
            .collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(
    request: Request<Incoming>,
    script: Script,
    log: Option<Arc<Mutex<Vec<Call>>>>,
) -> hyper::Result<Response<BoxBody<Bytes, &'static str>>> {
    let (head, body) = request.into_parts();
    // A batch has no offset or attempt.
    let number = |name| head.headers.get(name).map_or(-1, |value| value.to_str().unwrap().parse::<i64>().unwrap());
    let call = Call {
        partition: number("resurge-partition") as i32,
        offset: number("resurge-offset"),
        attempt: number("resurge-attempt") as u32,
        at: Instant::now(),
        uri: head.uri.to_string(),
        version: head.version,
        body: body.collect().await?.to_bytes(),
        headers: head.headers,
        answered: None,
    };
    let reply = script(&call);
    let index = log.as_ref().map(|log| {
        let mut log = log.lock().unwrap();
        log.push(call);
        log.len() - 1
    });
    if let Some(gate) = &reply.gate {
        gate.opened().await;
    }
    if !reply.delay.is_zero() {
        tokio::time::sleep(reply.delay).await;
    }
    let body = if reply.breaks_off {
        let start = futures_util::stream::iter([Ok(Frame::data(Bytes::from("the start")))]);
        let end = futures_util::stream::once(async {
            tokio::time::sleep(millis(20)).await;
            Err("broken off")
        });
        BoxBody::new(StreamBody::new(futures_util::StreamExt::chain(start, end)))
    } else {
        if let Some((log, index)) = log.zip(index) {
            log.lock().unwrap()[index].answered = Some((Instant::now(), reply.status));
        }
        Full::new(Bytes::from(reply.body)).map_err(|never| match never {}).boxed()
    };
    let response =
        reply.headers.iter().fold(Response::builder(), |response, (name, value)| response.header(*name, value));
    Ok(response.status(reply.status).body(body).unwrap())
}
