//! The commands that need no broker.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

const BASE: &str = "brokers = \"localhost:9092\"\ngroup = \"billing\"\ntopics = [\"orders\"]\n";

/// The exit code, stdout and stderr.
fn resurge(dir: &TempDir, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_resurge"));
    command.env_clear().env("GROUP", "from-env").env("DATABASE", "hunter22").env("RESURGE_UNKNOWN", "ignored");
    let output = command.args(arguments.split(' ')).current_dir(dir).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn with_file(config: &str, arguments: &str) -> (i32, String, String) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("resurge.toml"), config).unwrap();
    fs::write(dir.path().join("name"), "from-file\r\n").unwrap();
    resurge(&dir, arguments)
}

#[test]
fn the_demo_shows_every_fate() {
    let (code, shown, log) = resurge(&TempDir::new().unwrap(), "demo");
    assert_eq!((code, log.as_str()), (0, ""));
    for expected in [
        "handled on call 1",
        "retrying at once",
        "backing off",
        "invalid (serde_json::Error): dead-lettered",
        "exhausted",
        "parked in orders-billing-retry",
        "an outage",
        "200 orders were handled, with 0 dead letters",
    ] {
        assert!(shown.contains(expected), "{expected} is not in:\n{shown}");
    }
    assert!(shown.find("offset 2  key cy   handled") < shown.find("offset 3  key cy   handled"));
}

#[test]
fn init_writes_a_file_whose_comments_are_the_defaults_and_overwrites_nothing() {
    let dir = TempDir::new().unwrap();
    assert_eq!(resurge(&dir, "init").0, 0);
    let (code, explained, _) = resurge(&dir, "explain");
    assert_eq!(code, 0);
    assert!(resurge(&dir, "init").2.contains("exists, and was left as it is"));

    let starter = fs::read_to_string(dir.path().join("resurge.toml")).unwrap();
    let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=") && !line.starts_with(' ');
    let uncommented: Vec<_> =
        starter.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line)).collect();
    assert!(uncommented.contains(&"multiplier = 2.0"));
    assert_eq!(with_file(&uncommented.join("\n"), "explain").1, explained);
}

#[test]
fn explain_shows_each_verdict_and_rule_as_the_docs_do() {
    let docs = include_str!("../../../docs/failures.md");
    let block = |opening: &str| docs.split(opening).nth(1).unwrap().split("```").next().unwrap();
    let (_, shown, log) = with_file(&format!("{BASE}{}", block("```toml\n")), "explain");
    assert!(shown.starts_with(block("$ resurge explain\n")), "{shown}{log}");
}

#[test]
fn every_configuration_in_the_docs_is_accepted() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let pod = fs::read_to_string(root.join("examples/kubernetes/billing.yaml")).unwrap();
    let mut examples = vec![pod.split("resurge.toml: |").nth(1).unwrap().split("---").next().unwrap().to_owned()];
    for page in fs::read_dir(root.join("docs")).unwrap().filter_map(|it| fs::read_to_string(it.unwrap().path()).ok()) {
        examples.extend(page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()));
    }
    assert!(examples.len() > 10);
    for example in examples {
        let example = example.replace("${KAFKA_PASSWORD}", "secret").replace("${SLACK_WEBHOOK}", "https://hooks.test/");
        let arguments = match (example.starts_with("title"), example.contains("[topic.refunds]")) {
            (true, _) => "simulate resurge.toml",
            (_, true) => "explain --brokers b --group billing --topic refunds",
            _ => "explain --brokers b --group billing --topic orders",
        };
        let (code, _, log) = with_file(&example, arguments);
        assert_eq!(code, 0, "{example}{log}");
    }
}

#[test]
fn a_pasted_space_or_quote_is_named() {
    for config in ["brokers =\u{a0}'b'", "brokers\u{a0}= 'b'", "brokers = “b”"] {
        let log = with_file(config, "explain").2;
        assert!(log.contains("no-break space or a curly quote"), "{log}");
    }
}

#[test]
fn flags_the_environment_files_and_topic_tables_all_reach_the_plan() {
    let config = "brokers = 'b'\ngroup = '${GROUP}'\ntopics = ['a', 'b']\n[retry]\nattempts = 7\njitter = 0.0\n\
                  [topic.b]\nretry = { attempts = 2 }\ndead_letter.topic = '{topic}.${file:name}'";
    let report: serde_json::Value = serde_json::from_str(&with_file(config, "explain --json --attempts 3").1).unwrap();
    let retry = |topic: usize| &report["topics"][topic]["verdicts"][2];
    assert_eq!((&retry(0)["calls"], &retry(0)["dead_letter_topic"]), (&3.into(), &"a-from-env-dlt".into()));
    assert_eq!((&retry(1)["calls"], &retry(1)["dead_letter_topic"]), (&2.into(), &"b.from-file".into()));
    assert_eq!(retry(1)["waits"], serde_json::json!([{"min_ms": 1000, "max_ms": 1000, "times": 1, "parked": "never"}]));
    assert_eq!(resurge(&TempDir::new().unwrap(), "explain --brokers b --group g --topic t").0, 0);
}

#[test]
fn explain_counts_deliveries_where_the_broker_does_the_retrying() {
    let config =
        format!("{BASE}group_type = 'share'\nordering = 'none'\n[share]\ndelivery_limit = 3\n[retry]\nlayout = 'none'");
    let report: serde_json::Value = serde_json::from_str(&with_file(&config, "explain --json").1).unwrap();
    let topic = &report["topics"][0];
    assert_eq!([2, 3].map(|verdict| &topic["verdicts"][verdict]["calls"]), [3, 3]);
    assert_eq!(topic["timeout_ms"], 15_000);
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let config = format!("{BASE}\n[retry]\nattempts = 3\n");
    let (code, shown, _) = with_file(&format!("\u{feff}{}", config.replace('\n', "\r\n")), "explain");
    assert_eq!((code, shown), (0, with_file(&config, "explain").1));
}

#[test]
fn a_mistake_is_shown_at_its_line_with_what_to_write() {
    let expected = "\
error: retry.attempts: out of range
 --> resurge.toml:5:12
  |
5 | attempts = 0
  |            ^
  |
  = help: it counts the first call too: write 1 (no retries) to 1000000
";
    assert_eq!(with_file(&format!("{BASE}[retry]\nattempts = 0"), "run"), (2, String::new(), expected.to_owned()));

    let cases = [
        ("[retry]\natempts = 3", 5, "expected one of `layout`, `topic`"),
        ("[dead_letter]\nlimit = '50'", 5, "a percentage"),
        ("[retry]\ntopic = 'orders'", 5, "also a source topic"),
        ("[retry]\ntopic = 'orders-billing-dlt'", 5, "also a dead-letter topic"),
        ("[topic.orders.retry]\nmax_parked = 5", 5, "set it under [retry]"),
        ("[handler]\ncommand = ['cat']\nbatch = 5", 6, "write batch = 1"),
        ("ordering = 'partition'\n[handler]\nbatch = 5", 6, "ordering = \"key\""),
        ("[retry]\ninitial = 5", 5, "a duration with its unit"),
        ("[retry]\ninitial = '10m'", 5, "raise `max`"),
        ("ordering = 'keys'", 4, "expected one of `key`, `partition`, `none`"),
        ("transactional_id = 'a'", 4, "guarantee = \"exactly-once\""),
        ("guarantee = 'exactly-once'\ntransactional_id = ''", 5, "{group}-{random}"),
        ("guarantee = 'exactly-once'\ncommit_interval = '6s'", 5, "raise transaction.timeout.ms"),
        ("guarantee = 'exactly-once'\n[kafka]\n'isolation.level' = 'read_uncommitted'", 6, "repeat its outputs"),
        ("guarantee = 'exactly-once'\n[kafka]\n'transaction.timeout.ms' = '5s'", 6, "1000 or more milliseconds"),
        ("guarantee = 'exactly-once'\ntransactional_id = 'a-{rand}'", 5, "{group} and {random}"),
        ("guarantee = 'exactly-once'\n[kafka]\n'delivery.timeout.ms' = 120000", 6, "can't outlast its transaction"),
        ("group_type = 'share'\nordering = 'key'", 5, "ordering = \"none\""),
        ("group_type = 'share'\nordering = 'none'\nguarantee = 'exactly-once'", 6, "can't join a transaction"),
        ("group_type = 'share'\nordering = 'none'\n[share]\nlock = '10ms'", 7, "\"1s\" to \"1h\""),
        ("group_type = 'share'\nordering = 'none'\n[share]\ndelivery_limit = 1", 7, "2 to 25"),
        (
            "group_type = 'share'\nordering = 'none'\n[retry]\nlayout = 'none'\ngive_up = 'hold'",
            8,
            "needs a retry topic",
        ),
        ("group_type = 'share'\nordering = 'none'\n[kafka]\n'isolation.level' = 'x'", 7, "set share.isolation"),
        ("[share]\nlock = '30s'", 4, "group_type = \"share\""),
        ("memory = '12'", 4, "\"4MiB\" or more"),
        ("[handler]\nconcurrency = 3", 5, "above the first [table]"),
        ("[handler]\nurl = 'localhost:80'", 5, "http://127.0.0.1:8080"),
        ("[handler]\nurl = 'http://h'\ncommand = ['x']", 6, "not both"),
        ("[handler]\ncommand = ['no such program']", 5, "each argument as its own string"),
        ("[handler]\nurl = 'http://h'\nschema = 'missing.json'", 6, "can't use missing.json"),
        ("[handler]\nurl = 'http://h'\nheaders = { Resurge-Key = 'x' }", 6, "is set by resurge"),
        ("[topic.orders.handler]\nurl = 'ftp://h'", 5, "not an HTTP URL"),
        ("[[rule]]\nverdict = 'invalid'", 4, "add status = [409]"),
        ("[[rule]]\nstatus = 409", 5, "in brackets"),
        ("[dead_letter]\ntopic = '{topic}'", 5, "also a source topic"),
        ("[topic.order]", 4, "not one of `topics`"),
        ("[kafka]\n'enable.auto.commit' = true", 5, "not finished"),
        ("[kafka]\nssl.truststore.location = 5", 5, "differ from the Java client's"),
        ("[dead_letter]\ntopic = '${MISSING}'", 5, "no variable MISSING"),
        ("[retry\n", 4, "expected `]`"),
    ];
    for (addition, line, help) in cases {
        let (code, _, error) = with_file(&format!("{BASE}{addition}"), "run");
        assert!(
            code == 2 && error.contains(&format!("resurge.toml:{line}:")) && error.contains(help),
            "{addition}\n{error}"
        );
    }
    assert!(with_file(BASE, "run").2.contains("a handler is required"));
    assert!(with_file(BASE, "run --concurrency 0").2.starts_with("error: --concurrency or RESURGE_CONCURRENCY"));
    assert!(resurge(&TempDir::new().unwrap(), "run").2.contains("resurge init"));
    assert!(with_file(&"#".repeat(2 << 20), "run").2.contains("larger than 1 MiB"));
}

#[test]
fn a_mistake_on_a_line_with_a_secret_does_not_show_it() {
    let additions = [
        "[kafka]\n'sasl.password' = 'hunter22",
        "[kafka]\n'sasl.passwrd' = 'hunter22'",
        "[kafka]\n'sasl.jaas.config' = 'module required password=hunter22;'",
        "[handler]\nurl = 'htp://host/?key=hunter22'",
        "[handler]\nurl = 'host/?key=hunter22'",
        "[handler]\nurl = 'http://user:hunter22@host/'",
        "[handler]\nheaders = 'Bearer hunter22'",
        "[handler]\nurl = 'http://host'\n[handler.headers]\n'Bad Name' = 'hunter22'",
        "[handler]\ncommand = 'run --token hunter22'",
        "[kafka]\n'sasl.password' = '${PASSWORD:hunter22}'",
        "[handler]\ncommand = 'run --db postgres://user:${DATABASE}@host'",
        "[dead_letter]\ntopic = '${DATABASE} '",
    ];
    for addition in additions {
        let (code, _, error) = with_file(&format!("{BASE}{addition}"), "run");
        assert!(code == 2 && !error.contains("hunter22"), "{addition}\n{error}");
    }
}
