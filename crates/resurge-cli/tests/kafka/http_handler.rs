//! The HTTP handler.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::SystemTime;

use hyper::Version;
use percent_encoding::percent_decode_str;
use rdkafka::Message;
use resurge_core::record::{Headers, Payload};
use rustls::pki_types::PrivateKeyDer;

use crate::support::*;

#[test]
fn each_answer_gets_its_verdict_and_only_a_success_is_acknowledged() {
    let topic = Topic::new(1);
    let answers = [
        reply(200).header("content-type", "text/html").body("<html>Welcome</html>"),
        reply(204),
        reply(302).header("location", "/login"),
        reply(400),
        reply(401),
        reply(404),
        reply(413),
        reply(500),
        reply(200).broken_off(),
        reply(200).header("resurge-verdict", "Invalid"),
        reply(200).header("resurge-verdict", "fine"),
        reply(500).header("resurge-error", "java.lang.NullPointerException"),
        reply(409),
        reply(202),
        reply(409).header("resurge-verdict", "retry"),
    ];
    topic.produce(0..answers.len());
    let server = Server::start(move |call| answers[call.offset as usize].clone());
    let rules = "[[rule]]\nstatus = [409, 202]\nverdict = 'invalid'";
    let member = topic.run(&server, &format!("[retry]\nattempts = 3\ndeadline = '2s'\n{QUICK}\n{rules}"));
    let expected = [
        "2 expired 1",
        "3 invalid 1",
        "4 expired 1",
        "5 expired 1",
        "6 invalid 1",
        "7 exhausted 3",
        "8 exhausted 3",
        "9 invalid 1",
        "10 exhausted 3",
        "11 invalid 1",
        "12 invalid 1",
        "13 invalid 1",
        "14 exhausted 3",
    ];
    assert_eq!(summaries(&topic.assert_no_loss(0, || vec![(0, 0), (0, 1)])), expected);
    assert_eq!((&member.status()["handled"], &member.status()["calls"]["transient"]), (&2.into(), &3.into()));
    assert!(server.calls().iter().all(|call| call.uri == "/"), "a redirect was followed");
}

#[test]
fn a_connection_is_used_again_until_either_side_closes_it_and_that_costs_no_attempt() {
    let (topic, listener) = (Topic::new(1), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    let member = topic.run_with("ordering = 'partition'", &format!("url = 'http://{address}?a=b'"));
    let accept = || BufReader::new(listener.accept().unwrap().0);
    let answer = |connection: &mut BufReader<TcpStream>, body: &str| {
        connection.get_ref().set_read_timeout(Some(PATIENCE)).unwrap();
        let head = Vec::from_iter(connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
        connection.read_exact(&mut [0]).unwrap();
        write!(connection.get_mut(), "HTTP/1.1 200 OK\r\n{body}").unwrap();
        let expected = ["POST /?a=b HTTP/1.1", &format!("host: {address}"), "resurge-attempt: 1"];
        assert!(expected.iter().all(|line| head.iter().any(|it| it == line)), "{head:?}");
    };
    let empty = "content-length: 0\r\n\r\n";
    topic.produce(0..4);
    let mut first = accept();
    for body in [empty, "content-length: 2\r\n\r\nok", "transfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", empty]
    {
        answer(&mut first, body);
    }
    eventually("they are handled", || member.status()["handled"] == 4);
    drop(first);
    topic.produce(0..1);
    let mut second = accept();
    answer(&mut second, empty);
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
}

#[test]
fn retry_after_sets_the_least_wait_up_to_the_cap() {
    let topic = Topic::new(1);
    topic.produce(0..4);
    let server = Server::start(|call| {
        let in_three_seconds = jiff::Timestamp::try_from(SystemTime::now() + millis(3000)).unwrap();
        let date = jiff::fmt::rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&in_three_seconds).unwrap();
        reply(429).header("retry-after", ["2", &date, "junk", "999999999"][call.offset as usize])
    });
    let member = topic.run(&server, "[retry]\ninitial = '100ms'\nmax = '4s'\njitter = 0.0\ndeadline = '6s'");
    assert_eq!(topic.assert_no_loss(0, Vec::new).len(), 4);
    let log = member.log();
    // A date has whole seconds.
    for (offset, least, logged) in
        [(0, 2000, "wait=2s"), (1, 2000, "wait="), (2, 100, "wait=100ms"), (3, 4000, "wait=4s")]
    {
        let calls = server.calls_for(offset);
        assert!(calls[1].at - calls[0].at >= millis(least), "offset {offset}");
        assert!(
            log.lines().find(|line| line.contains(&format!("/0@{offset} "))).unwrap().contains(logged),
            "offset {offset}"
        );
    }
}

#[test]
fn record_data_arrives_reversibly_and_never_as_a_transport_header() {
    let topic = Topic::new(1);
    let long = "text ".repeat(13_000);
    let names: [&[u8]; 8] = [
        b"Host",
        b"Content-Length",
        b"Authorization",
        b"a\0b",
        b"a\r\nEvil: 1",
        b"\xff\xfe=",
        b"Content-Type",
        b"traceparent",
    ];
    let texts: [Option<&[u8]>; 6] =
        [Some(b"nul\0"), Some(b"x\r\nEvil: 1"), Some(b"\xc3\x28%41"), Some(long.as_bytes()), Some(b""), None];
    let payloads = texts.map(|text| {
        let mut headers = Headers::default();
        names.iter().take(if text == Some(long.as_bytes()) { 1 } else { 8 }).for_each(|name| headers.push(name, text));
        Payload::new(text, text, &headers)
    });
    topic.produce_exactly(&payloads);
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, "");
    assert!(topic.assert_no_loss(0, || server.handled()).is_empty());

    let decode = |text: &str| percent_decode_str(text).collect::<Vec<u8>>();
    for (offset, payload) in (0..).zip(&payloads) {
        let call = server.calls_for(offset).remove(0);
        let mut headers = Headers::default();
        for header in call.headers.get_all("resurge-header") {
            let mut parts = header.to_str().unwrap().splitn(2, '=').map(decode);
            headers.push(&parts.next().unwrap(), parts.next().as_deref());
        }
        let value = Some(&call.body[..]).filter(|_| call.header("resurge-tombstone") != Some("true"));
        assert!(
            Payload::new(call.header("resurge-key").map(decode).as_deref(), value, &headers) == *payload,
            "offset {offset}"
        );
        let mut transport: Vec<_> =
            call.headers.keys().map(|name| name.as_str()).filter(|name| !name.starts_with("resurge-")).collect();
        transport.sort();
        assert_eq!(transport, ["content-length", "content-type", "host", "idempotency-key"]);
        assert!(server.url.contains(call.header("host").unwrap()));
        assert_eq!(call.header("content-type"), Some("application/octet-stream"));
    }
}

#[test]
fn headers_too_large_for_the_server_are_dead_lettered_with_that_reason() {
    let topic = Topic::new(1);
    topic.produce_exactly(&[Payload::new(Some(&noise(400_000)), None, &Headers::default())]);
    let server = Server::start(|_| reply(200));
    let _member = topic.run(&server, &format!("[retry]\nattempts = 2\n{QUICK}"));
    assert!(topic.assert_no_loss(0, Vec::new)[0].get("message").contains("as HTTP headers, which may be too large"));
}

#[test]
fn tls_with_a_client_certificate_negotiates_http2_and_sends_custom_headers() {
    let (topic, dir) = (Topic::new(1), tempfile::tempdir().unwrap());
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let mut headers = Headers::default();
    headers.push(b"content-type", Some(b"application/json"));
    headers.push(b"traceparent", Some(trace.as_bytes()));
    topic.produce_exactly(&[Payload::new(None, Some(b"{}"), &headers)]);

    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (dir.path().join("cert.pem"), dir.path().join("key.pem"));
    std::fs::write(&certificate, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier =
        rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let private = PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let mut tls =
        tls.with_client_cert_verifier(verifier).with_single_cert(vec![identity.cert.der().clone()], private).unwrap();
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let server = Server::with(Some(Arc::new(tls).into()), true, |_| reply(200));

    let stranger = dir.path().join("stranger.pem");
    std::fs::write(&stranger, rcgen::generate_simple_self_signed(["other".to_owned()]).unwrap().cert.pem()).unwrap();
    let trusting = |path: &std::path::Path| format!("url = '{}'\nca_file = {path:?}", server.url);
    let mut member = topic.run_with("", &trusting(&stranger));
    member.wait_for_log("verdict=unavailable");
    member.stop();
    assert!(member.log().contains("TlsFailed"));

    let handler = format!(
        "{}\ncert_file = {certificate:?}\nkey_file = {key:?}\nheaders = {{ X-Tenant = 'blue' }}",
        trusting(&certificate)
    );
    let _member = topic.run_with("", &handler);
    topic.assert_no_loss(0, || server.handled());
    let call = &server.calls()[0];
    assert_eq!((call.version, call.attempt), (Version::HTTP_2, 1));
    assert_eq!(
        ["x-tenant", "content-type", "traceparent"].map(|name| call.header(name).unwrap()),
        ["blue", "application/json", trace]
    );
}

#[test]
fn a_schema_violation_is_invalid_without_a_call_over_plain_http2() {
    let (topic, schema) = (Topic::new(1), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&schema, r#"{"properties": {"cents": {"type": "integer"}}, "required": ["cents"]}"#).unwrap();
    let values = [r#"{"cents": 5}"#, r#"{"cents": "five"}"#, "not JSON"];
    topic.produce_with(&[], values.map(|value| (0, value.to_owned(), value.into())));
    let server = Server::start(|_| reply(200));
    let _member = topic.run_with("", &format!("url = '{}'\nhttp2 = true\nschema = {:?}", server.url, schema.path()));
    let letters = topic.assert_no_loss(0, || server.handled());
    assert_eq!(summaries(&letters), ["1 invalid 1", "2 invalid 1"]);
    assert_eq!(letters[0].get("message"), r#"at "/cents": value is not of type "integer""#);
    assert_eq!(server.calls().iter().map(|call| call.version).collect::<Vec<_>>(), [Version::HTTP_2]);
}

#[test]
fn the_rate_is_for_the_whole_group_and_counts_retries() {
    let topic = Topic::new(4);
    let server = Server::start(|call| ok_if(call.attempt > 1, 408));
    let members = [(); 2].map(|()| topic.run_with(SHORT_SESSION, &format!("url = '{}'\nrate = '40/s'", server.url)));
    eventually("each has half", || members.iter().all(|member| member.owned() == 2));
    let start = Instant::now();
    topic.produce(0..60);
    topic.assert_no_loss(0, || server.handled());
    assert_eq!(server.count(), 120);
    assert!(server.calls()[119].at - start >= millis(2900));
}

#[test]
fn an_answer_object_emits_records_partitioned_as_java_would() {
    let topic = Topic::new(1);
    let invoices = format!("{}-invoices", topic.name);
    topic.create(&invoices, 10, &[]);
    topic.produce(["a"]);
    let emit = serde_json::json!({"emit": [
        {"topic": invoices, "key": "21", "value_base64": "/w==", "headers": [{"name": "h", "value": null}]},
        {"topic": invoices, "key": "foobar", "value": null},
    ]});
    let server = Server::start(move |_| reply(200).header("content-type", "application/vnd.resurge+json").body(&emit));
    let _member = topic.run(&server, "");
    topic.assert_no_loss(0, || server.handled());
    let emitted = topic.read(&invoices);
    // Java's murmur2 of these keys is -973932308 and -790332482.
    let partitions = [-973_932_308, -790_332_482].map(|hash: i32| (hash & i32::MAX) % 10);
    assert_eq!(
        emitted.iter().map(|it| (it.partition(), it.payload())).collect::<Vec<_>>(),
        [(partitions[0], Some(&[0xff][..])), (partitions[1], None)]
    );
}

#[test]
fn the_node_example_handles_retries_and_rejects() {
    use std::io::BufRead;
    let mut node = std::process::Command::new("node");
    node.arg(testbed::root().join("examples/handler.mjs")).env("PORT", "0").stdout(std::process::Stdio::piped());
    let mut node = KillOnDrop(node.spawn().unwrap());
    let mut lines = std::io::BufReader::new(node.0.stdout.take().unwrap()).lines();
    let address: serde_json::Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
    crate::command_handler::assert_example_works(&format!("url = 'http://127.0.0.1:{}/'", address["port"]));
    assert_eq!(lines.next().unwrap().unwrap(), "charged 5 cents");
}

struct KillOnDrop(std::process::Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
