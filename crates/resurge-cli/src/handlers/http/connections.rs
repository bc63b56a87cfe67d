//! HTTP/1.1 connections that run inside their calls. hyper's own pool gives each a task, and the trips between the two
//! are much of what a quick call costs.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use resurge::Failure;
use tower_service::Service;

use super::broken;
use crate::sync::lock;

/// Below the few seconds after which many servers close an idle connection, since a call that meets that close
/// uses an attempt.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

type Connector = HttpsConnector<HttpConnector>;

pub(super) struct Connections {
    connector: Connector,
    uri: Uri,
    path: Uri,
    host: HeaderValue,
    idle: Arc<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    /// Each with when it was last used, the latest last.
    connections: Vec<(Instant, Box<Connection>)>,
    is_watched: bool,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    /// `None` once it has closed. Dropping it is what fails a request that it never took.
    io: Option<http1::Connection<<Connector as Service<Uri>>::Response, Full<Bytes>>>,
}

impl Connection {
    fn drive(&mut self, context: &mut Context<'_>) {
        // Its errors reach the request or the body.
        self.io.take_if(|io| Pin::new(io).poll(context).is_ready());
    }

    async fn drive_through<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.drive(context);
            work.as_mut().poll(context)
        })
        .await
    }

    async fn is_reusable(&mut self) -> bool {
        poll_fn(|context| {
            if !self.sender.is_ready() {
                self.drive(context);
            }
            Poll::Ready(self.sender.is_ready())
        })
        .await
    }
}

impl Connections {
    pub fn new(connector: Connector, uri: &Uri) -> Self {
        let usual_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
        let port = uri.port_u16().filter(|&port| port != usual_port).map(|port| format!(":{port}"));
        let host = format!("{}{}", uri.host().unwrap_or_default(), port.unwrap_or_default());
        Self {
            connector,
            path: uri.path_and_query().cloned().map(Uri::from).unwrap_or_default(),
            host: host.try_into().expect("it is part of a URL"),
            uri: uri.clone(),
            idle: Arc::default(),
        }
    }

    /// Sends a request, and has `read` take its response.
    pub async fn exchange<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        mut request: Request<Full<Bytes>>,
        read: impl FnOnce(Response<Incoming>) -> F,
    ) -> Result<T, Failure> {
        *request.uri_mut() = self.path.clone();
        request.headers_mut().entry(header::HOST).or_insert_with(|| self.host.clone());
        loop {
            let idle = lock(&self.idle).connections.pop().filter(|(used, _)| used.elapsed() < IDLE_TIMEOUT);
            let (is_new, mut connection) = match idle {
                Some((_, connection)) => (false, connection),
                // Boxed, so that its timers and its handshake don't weigh on every call.
                None => (true, Box::pin(self.connect()).await?),
            };
            let sent = connection.sender.try_send_request(request);
            let mut error = match connection.drive_through(sent).await {
                Ok(response) => {
                    let result = connection.drive_through(read(response)).await;
                    if connection.is_reusable().await {
                        self.keep(connection);
                    }
                    return result;
                }
                Err(error) => error,
            };
            // The server closed it while it was idle, and has seen nothing of this request.
            request = error.take_message().filter(|_| !is_new).ok_or_else(|| broken(&error.into_error(), false))?;
        }
    }

    async fn connect(&self) -> Result<Box<Connection>, Failure> {
        let stream = self.connector.clone().call(self.uri.clone()).await.map_err(|error| broken(&*error, true))?;
        let (sender, io) = http1::handshake(stream).await.map_err(|error| broken(&error, true))?;
        Ok(Box::new(Connection { sender, io: Some(io) }))
    }

    fn keep(&self, connection: Box<Connection>) {
        let mut idle = lock(&self.idle);
        idle.connections.push((Instant::now(), connection));
        if !std::mem::replace(&mut idle.is_watched, true) {
            tokio::spawn(close_stale(self.idle.clone()));
        }
    }
}

async fn close_stale(idle: Arc<Mutex<Idle>>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT).await;
        let mut idle = lock(&idle);
        idle.connections.retain(|(used, _)| used.elapsed() < IDLE_TIMEOUT);
        if idle.connections.is_empty() {
            return idle.is_watched = false;
        }
    }
}
