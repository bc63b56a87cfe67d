//! TLS and SCRAM to the broker, and secrets.

use rdkafka::Message;
use rdkafka::message::Headers;
use testbed::{PASSWORD, USER};

use crate::support::*;

pub fn secure(user: &str, password: &str) -> String {
    format!(
        "[retry]\nattempts = 3\n{QUICK}\n[kafka]\nsecurity.protocol = 'SASL_SSL'\nsasl.mechanism = 'SCRAM-SHA-256'\n\
         sasl.username = '{user}'\nsasl.password = '{password}'\nssl.ca.location = {:?}",
        shared_cluster().certificate()
    )
}

pub fn run_as(topic: &Topic, user: &str, password: &str, handler: &str) -> Member {
    topic.run_at(&shared_cluster().secure_brokers(), &secure(user, password), handler)
}

#[test]
fn over_tls_and_scram_it_works_and_no_secret_or_payload_shows() {
    let topic = Topic::new(1);
    topic.produce_with(&[], ["good", "secret-in-payload"].map(|value| (0, "secret-in-key".to_owned(), value.into())));
    let gate = Gate::default();
    let second_call = gate.clone();
    let server = Server::start(move |call| {
        let echo =
            reply(500).body(format!("{} {:?} {PASSWORD} {:?}", call.uri, call.body, call.header("authorization")));
        match (call.offset, call.attempt) {
            (0, _) => reply(200),
            (_, 1) => echo,
            _ => echo.behind(&second_call),
        }
    });
    let handler = format!(
        "url = '{}?token=secret-in-query'\nheaders = {{ Authorization = 'Bearer secret-in-header' }}",
        server.url
    );
    let mut member = run_as(&topic, USER, PASSWORD, &handler);
    eventually("status shows the failure", || member.get("/status").contains("HTTP 500"));
    let status = member.get("/status");
    gate.open();
    let letter = topic.assert_no_loss(0, || server.handled()).remove(0);
    let metrics = member.get("/metrics");
    member.stop();

    assert_eq!(server.calls()[0].header("authorization"), Some("Bearer secret-in-header"));
    assert_eq!(letter.get("message"), r#"/?token=[secret] b"secret-in-payload" [secret] Some("[secret]")"#);
    let added: String = letter
        .0
        .headers()
        .unwrap()
        .iter()
        .map(|header| String::from_utf8_lossy(header.value.unwrap()).into_owned())
        .collect();
    for text in [member.log(), status, metrics, added.replace("secret-in-payload", "")] {
        assert!(!text.contains("secret-in") && !text.contains(PASSWORD), "{text}");
    }
}

#[test]
fn a_wrong_password_an_untrusted_broker_and_a_denied_topic_are_clear_errors() {
    let (topic, handler) = (Topic::new(1), "url = 'http://127.0.0.1:1/'");
    let untrusting = secure(USER, PASSWORD).replace("ssl.ca.location", "# ");
    let cases = [
        (run_as(&topic, USER, "wrong-password", handler), "refused our credentials"),
        (topic.run_at(&shared_cluster().secure_brokers(), &untrusting, handler), "failed the TLS handshake"),
        (run_as(&topic, "guest", PASSWORD, handler), "grant this user Read on it"),
        (topic.run_at(&shared_cluster().secure_brokers(), "", handler), "security.protocol"),
    ];
    for (mut member, expected) in cases {
        assert_eq!(member.exit_code(), 1);
        assert!(member.log().contains(expected) && !member.log().contains("wrong-password"), "{expected}");
    }
}

#[test]
fn an_unreachable_broker_is_a_clear_error() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut member = Topic::new(1).run_at(&closed.to_string(), "", &format!("url = 'http://{closed}/'"));
    assert_eq!(member.exit_code(), 1);
    assert!(
        member.log().contains(&format!("Kafka at {closed} can't be reached"))
            && member.log().contains("Connection refused")
    );
}

#[test]
fn it_exits_cleanly_while_its_tls_clients_are_still_closing() {
    let (topic, handler) = (Topic::new(1), "url = 'http://127.0.0.1:1/'");
    let settings = format!("guarantee = 'exactly-once'\n{}", secure(USER, PASSWORD));
    for _ in 0..8 {
        let mut member = topic.run_at(&shared_cluster().secure_brokers(), &settings, handler);
        member.wait_for_log("starting a transactional producer");
        member.stop();
    }
}
