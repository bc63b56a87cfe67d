//! The metrics, the alert rules and the dashboard, in a real Prometheus.

use std::fs::{self, File};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use testbed::process::output;

use super::*;

fn program(name: &str) -> Command {
    Command::new(testbed::prometheus::programs().unwrap().join(name))
}

#[test]
fn the_alert_rules_pass_their_tests() {
    let dir = testbed::root().join("monitoring");
    output(program("promtool").args(["check", "rules", "alerts.yml"]).current_dir(&dir)).unwrap();
    output(program("promtool").args(["test", "rules", "alerts.test.yml"]).current_dir(&dir)).unwrap();
}

#[test]
fn prometheus_scrapes_it_and_only_a_real_lag_counts() {
    let (topic, settings) = (Topic::with(2, &[("retention.ms", "86400000")]), "[retry]\ninitial = '1h'\nmax = '1h'");
    let server = Server::start(|call| ok_if(call.body != "0", 500).after(30));
    topic.produce([0, 1, 0, 3]);
    let (ops, member) = (topic.operator(&server, settings), topic.run(&server, settings));
    ops.wait_for_state("waiting");

    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("metrics"), member.get("/metrics")).unwrap();
    let checked = program("promtool")
        .args(["check", "metrics"])
        .stdin(File::open(dir.path().join("metrics")).unwrap())
        .output()
        .unwrap();
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));

    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let config = format!(
        "global: {{ scrape_interval: 500ms, evaluation_interval: 500ms }}\nrule_files: [{:?}]\n\
         scrape_configs: [{{ job_name: resurge, static_configs: [{{ targets: ['{}'] }}] }}]",
        testbed::root().join("monitoring/alerts.yml"),
        member.address()
    );
    fs::write(dir.path().join("prometheus.yml"), config).unwrap();
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", &address];
    let _prometheus = Member::spawn(program("prometheus").args(flags), dir);
    let query = |query: &str| {
        let answer =
            http_get(&address, &format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC)));
        serde_json::from_str::<Value>(&answer.unwrap_or_default()).unwrap_or_default()
    };
    let value = |text: &str| query(text)["data"]["result"][0]["value"][1].as_str().map(|it| it.parse::<f64>().unwrap());
    eventually("it is scraped", || value("sum(resurge_parked)") == Some(2.0));
    let read =
        ["sum(resurge_lag)", "sum(resurge_overdue)", "resurge_call_duration_seconds_count", "count(ALERTS)"].map(value);
    assert_eq!(read, [Some(0.0), Some(0.0), Some(3.0), None]);
    assert_eq!(value("min(resurge_retention_left_seconds)"), Some(86_400.0));

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(testbed::root().join("monitoring/dashboard.json")).unwrap()).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let text = target["expr"].as_str().unwrap().replace("$job", "resurge").replace("$__rate_interval", "1m");
        assert_eq!(query(&text)["status"], "success", "{text}");
    }

    ops.run("pause --execute");
    topic.produce(10..17);
    eventually("the lag shows", || {
        value("sum(resurge_lag)") == Some(7.0) && value("max(resurge_lag_age_seconds)") >= Some(1.0)
    });
    assert!(value("min(resurge_retention_left_seconds)") < Some(86_400.0));
}
