//! From a record to its request. Record data travels only in the body and, percent-encoded, in our own headers.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Uri};
use resurge::wire::http as wire;
use resurge::wire::json::write_batch;
use resurge::{Failure, Record, Secret, Verdict, settings};

use crate::handlers::Fault;

const TOPIC: HeaderName = HeaderName::from_static("resurge-topic");
const PARTITION: HeaderName = HeaderName::from_static("resurge-partition");
const OFFSET: HeaderName = HeaderName::from_static("resurge-offset");
const TIMESTAMP: HeaderName = HeaderName::from_static("resurge-timestamp");
const ATTEMPT: HeaderName = HeaderName::from_static("resurge-attempt");
const REDRIVES: HeaderName = HeaderName::from_static("resurge-redrives");
const DELIVERY_COUNT: HeaderName = HeaderName::from_static("resurge-delivery-count");
const KEY: HeaderName = HeaderName::from_static("resurge-key");
const HEADER: HeaderName = HeaderName::from_static("resurge-header");
const TOMBSTONE: HeaderName = HeaderName::from_static("resurge-tombstone");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The HTTP library has room for about 24,000, and no server takes that many.
const RECORD_HEADERS_MAX: usize = 10_000;

/// What all of an endpoint's requests have in common.
pub(super) struct Template {
    uri: Uri,
    headers: HeaderMap,
    content_type: HeaderValue,
}

pub fn parse_url(url: &Secret) -> Result<Uri, Fault> {
    let uri = url.expose().trim().parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri = uri.filter(|uri| uri.host().is_some_and(|host| !host.is_empty()));
    let uri =
        uri.ok_or_else(|| Fault::new("url", "not an HTTP URL", r#"write one such as "http://127.0.0.1:8080/orders""#))?;
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    if authority.contains('@') {
        return Err(Fault::new(
            "url",
            "credentials in a URL are not sent",
            r#"use headers = { Authorization = "Basic ..." }"#,
        ));
    }
    if uri.port().is_none() && authority.len() > uri.host().map_or(0, str::len) {
        return Err(Fault::new("url", "its port is not a number up to 65535", "correct the port"));
    }
    Ok(uri)
}

impl Template {
    pub fn new(url: &Secret, handler: &settings::Handler) -> Result<Self, Fault> {
        let uri = parse_url(url)?;
        let mut headers = HeaderMap::new();
        for (name, value) in handler.headers.iter().flatten() {
            let fault = |message, help| Fault::new("headers", format!("{name:?} {message}"), help);
            let name =
                HeaderName::try_from(name).map_err(|_| fault("is not a header name", "use letters, digits and `-`"))?;
            let ours = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONTENT_TYPE, IDEMPOTENCY_KEY];
            if ours.contains(&name) || name.as_str().starts_with("resurge-") {
                return Err(fault("is set by resurge", "remove it; for Content-Type, set handler.content_type"));
            }
            let mut value = HeaderValue::try_from(value.expose())
                .map_err(|_| fault("has a line break or a control character in its value", "remove that"))?;
            value.set_sensitive(true);
            headers.append(name, value);
        }

        let content_type = handler.content_type.as_deref().unwrap_or("application/octet-stream");
        let content_type =
            HeaderValue::try_from(content_type).ok().filter(|value| wire::is_content_type(value.as_bytes()));
        let content_type = content_type
            .ok_or_else(|| Fault::new("content_type", "not a media type", r#"write one such as "application/json""#))?;
        Ok(Self { uri, headers, content_type })
    }

    pub fn uri(&self) -> &Uri {
        &self.uri
    }

    /// The headers of every request for records of this one's partition.
    fn headers_for(&self, record: &Record) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 12);
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        headers.append(TOPIC, safe(record.topic().into()));
        headers.append(PARTITION, record.partition().into());
        headers
    }

    fn post(&self, mut headers: HeaderMap, content_type: HeaderValue, body: Bytes) -> Request<Full<Bytes>> {
        headers.append(header::CONTENT_TYPE, content_type);
        // hyper leaves it out for an empty body, which some servers answer with 411.
        headers.append(header::CONTENT_LENGTH, body.len().into());
        let mut request = Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (Method::POST, self.uri.clone(), headers);
        request
    }

    pub fn batch_request(&self, records: &[Record]) -> Request<Full<Bytes>> {
        let body = write_batch(records.iter().map(Record::delivery));
        let mut headers = self.headers_for(&records[0]);
        if records.iter().any(|record| record.partition() != records[0].partition()) {
            headers.remove(PARTITION);
        }
        self.post(headers, HeaderValue::from_static("application/json"), body.into())
    }

    /// The request, and the bytes that the record's key and headers take in it.
    pub fn request(&self, record: Record) -> Result<(Request<Full<Bytes>>, usize), Failure> {
        let count = record.headers().count();
        if count > RECORD_HEADERS_MAX {
            let message =
                format!("the record has {count} headers, and an HTTP request takes {RECORD_HEADERS_MAX} at most");
            return Err(Failure::new("TooManyHeaders", message).fallback(Verdict::Invalid));
        }
        let mut headers = self.headers_for(&record);
        headers.append(OFFSET, record.offset().into());
        headers.append(TIMESTAMP, record.timestamp().into());
        headers.append(ATTEMPT, record.attempt().into());
        headers.extend((record.redrives() > 0).then(|| (REDRIVES, record.redrives().into())));
        headers.extend(record.delivery_count().map(|count| (DELIVERY_COUNT, count.into())));
        headers.append(IDEMPOTENCY_KEY, safe(record.idempotency_key().into()));
        if record.bytes().is_none() {
            headers.append(TOMBSTONE, HeaderValue::from_static("true"));
        }

        let mut size = 0;
        if let Some(key) = record.key() {
            let mut encoded = Vec::with_capacity(key.len());
            wire::encode(key, &mut encoded);
            size += encoded.len();
            headers.append(KEY, safe(encoded));
        }
        let mut content_type = None;
        for record_header in record.headers() {
            let mut encoded = Vec::new();
            wire::encode_header(record_header, &mut encoded);
            size += encoded.len() + "resurge-header: \r\n".len();
            headers.append(HEADER, safe(encoded));
            let is_named = |name: &HeaderName| record_header.name.eq_ignore_ascii_case(name.as_ref());
            match record_header.value {
                Some(value) if is_named(&header::CONTENT_TYPE) && wire::is_content_type(value) => {
                    content_type = Some(safe(value.into()))
                }
                Some(value) if is_named(&TRACEPARENT) && wire::is_traceparent(value) => {
                    drop(headers.insert(TRACEPARENT, safe(value.into())))
                }
                _ => {}
            }
        }
        let content_type = content_type.unwrap_or_else(|| self.content_type.clone());
        Ok((self.post(headers, content_type, Bytes::from_owner(Body(record))), size))
    }
}

fn safe(bytes: Vec<u8>) -> HeaderValue {
    HeaderValue::from_maybe_shared(Bytes::from(bytes)).expect("it is printable ASCII")
}

/// Lends a record's value to the request without a copy.
struct Body(Record);

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes().unwrap_or_default()
    }
}
