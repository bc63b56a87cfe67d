//! `resurge simulate` and the playground.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use resurge_sim::scenario::BUILT_IN;
use serde_json::{Value, json};
use tempfile::TempDir;

const MINIMAL: &str = "title = 'T'\nlength = '5s'\n[[records]]\n";

/// Text that would run as script if it were ever taken for HTML.
const HOSTILE: &str = r#"</script><img src=x onerror="alert(1)"><!--"#;

fn resurge(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_resurge"));
    command.env_clear().env("TOKEN", "hunter22").current_dir(dir);
    command
}

/// The exit code, stdout and stderr, in a directory with these files.
fn simulate(files: &[(&str, &str)], arguments: &str) -> (i32, String, String) {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    let output = resurge(dir.path()).arg("simulate").args(arguments.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn film(files: &[(&str, &str)], arguments: &str) -> Value {
    let (code, stdout, stderr) = simulate(files, &format!("{arguments} --json"));
    assert_eq!(code, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

fn count(run: &Value, field: &str, value: impl Into<Value>) -> usize {
    let value = value.into();
    run["fates"].as_array().unwrap().iter().filter(|fate| fate[field] == value).count()
}

fn times(run: &Value, words: &str) -> Vec<u64> {
    let events =
        run["events"].as_array().unwrap().iter().filter(|event| event["text"].as_str().unwrap().contains(words));
    events.map(|event| event["at_ms"].as_u64().unwrap()).collect()
}

#[test]
fn each_built_in_scenario_has_its_frozen_trace() {
    let listed = film(&[], "--list");
    assert_eq!(listed.as_array().unwrap().len(), BUILT_IN.len());
    for (name, source) in BUILT_IN {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/traces/{name}.txt"));
        let (frozen, hint) =
            (fs::read_to_string(&path).unwrap(), format!("if it is meant, run: resurge simulate {name} > {path:?}"));
        assert_eq!(simulate(&[], name), (0, frozen, String::new()), "{hint}");
        assert_eq!(simulate(&[], &format!("{name} --source")).1, *source);
    }
}

#[test]
fn the_poison_pills_steps_come_out_of_the_model() {
    let pill = film(&[], "share-poison-pill");
    let steps = pill["steps"].as_array().unwrap().iter().map(|step| {
        let records = &step["runs"][0]["records"];
        json!([step["at_ms"], records[0]["deliveries"], records[0]["state"], records[1]["state"], records[2]["state"]])
    });
    let (running, done) = ("running", "acknowledged");
    let expected = json!([
        [0, null, null, null, null],
        [1300, 2, running, done, done],
        [2300, 3, running, done, done],
        [3800, 3, "archived", done, done]
    ]);
    assert_eq!(Value::from_iter(steps), expected);

    let changed =
        BUILT_IN[0].1.replace("lock = \"1s\"", "lock = \"1500ms\"").replace("delivery_limit = 3", "delivery_limit = 2");
    let run = &film(&[("own.toml", &changed)], "own.toml")["runs"][0];
    assert_eq!((times(run, "redelivered"), times(run, "archived")), (vec![1800], vec![3300]));
}

#[test]
fn each_built_in_scenario_shows_what_its_takeaway_says() {
    let both = |name, measure: &dyn Fn(&Value) -> usize| {
        Vec::from_iter(film(&[], name)["runs"].as_array().unwrap().iter().map(measure))
    };
    let state = |state: &'static str| move |run: &Value| count(run, "state", state);
    assert_eq!(both("share-poison-pill-protected", &state("archived")), [1, 0]);
    assert_eq!(both("share-poison-pill-protected", &state("dead-lettered")), [0, 1]);
    assert_eq!(both("blip", &|run| times(run, "at once").len()), [1]);
    assert_eq!(both("jitter", &|run| std::collections::BTreeSet::from_iter(times(run, "attempt 2")).len()), [1, 8]);
    assert_eq!(both("blocking-backoff", &|run| times(run, "evicted").len().min(2)), [2, 0]);
    assert_eq!(both("poison-for-ever", &state("handled")), [2, 17]);
    assert_eq!(both("retry-topics-reorder", &|run| count(run, "is_out_of_order", true)), [1, 0]);
    assert_eq!(both("outage", &|run| state("dead-lettered")(run).min(40)), [40, 0]);
    assert_eq!(both("crash-loop", &state("handled")), [2, 15]);
    for (name, kind, records) in [
        ("fenced-producer", "invalid-epoch", 10),
        ("expired-transactional-id", "expired-id", 5),
        ("commit-timeout", "commit-timeout", 10),
    ] {
        let run = &film(&[], name)["runs"][0];
        assert_eq!([times(run, kind).len(), count(run, "calls", 1), count(run, "outputs", 1)], [1, records, records]);
    }
    assert_eq!(both("precondition", &|run| count(run, "attempt", 1) + times(run, "ahead of").len()), [5]);
    assert_eq!(both("redrive", &|run| times(run, "is redriven").len() + state("handled")(run)), [3 + 11]);
}

#[test]
fn a_users_own_policy_is_rehearsed_to_its_end_and_no_secret_shows() {
    let config = "brokers = 'secret-host:9092'\ngroup = 'g'\ntopics = ['payments']\n[handler]\nurl = 'http://u:${TOKEN}@h/'\n\
                  [retry]\nattempts = 3\ninitial = '1m'\njitter = 0.0\n[topic.payments]\nhandler.headers = { A = '${TOKEN}' }\n\
                  retry.multiplier = 3.0\n[kafka]\n'sasl.password' = '${TOKEN}'\n";
    let rehearsed = film(&[("own.toml", config)], "poison-for-ever --config own.toml");
    let run = &rehearsed["runs"][1];
    assert_eq!(
        (times(run, "0@2 is called"), &run["topics"]["dead_letter"]),
        (vec![1200, 61_300, 241_400], &json!("payments-g-dlt"))
    );
    assert!(["hunter22", "secret-host"].iter().all(|secret| !rehearsed.to_string().contains(secret)));

    let rule = "brokers = 'b'\ngroup = 'g'\ntopics = ['t']\n[[rule]]\nerror = 'Unknown*'\nverdict = 'invalid'";
    assert_eq!(film(&[("own.toml", rule)], "poison-for-ever --config own.toml")["runs"][1]["fates"][2]["calls"], 1);
}

#[test]
fn a_rehearsal_takes_the_variables_and_needs_no_secret_and_tells_no_story() {
    let dir = TempDir::new().unwrap();
    let config = "brokers = '${UNSET}'\nadmin.listen = '${UNSET}'\n[kafka]\n'sasl.password' = '${file:missing}'";
    fs::write(dir.path().join("own.toml"), config).unwrap();
    let variables = [
        ("RESURGE_ATTEMPTS", "1"),
        ("RESURGE_MEMORY", "64MiB"),
        ("RESURGE_TIMEOUT", "2s"),
        ("RESURGE_ORDERING", "none"),
    ];
    let mut command = resurge(dir.path());
    command.envs(variables).args(["simulate", "blip", "--json", "--config", "own.toml"]);
    let rehearsed: Value = serde_json::from_str(&testbed::process::output(&mut command).unwrap()).unwrap();
    assert_eq!(count(&rehearsed["runs"][0], "state", "dead-lettered"), 1);
    assert_eq!((&rehearsed["steps"], &rehearsed["takeaway"]), (&json!([]), &json!("")));

    let (code, _, stderr) = simulate(&[("own.toml", "[retyr]\nattempts = 1")], "blip --config own.toml");
    assert!(code == 2 && stderr.contains("unknown key `retyr`"), "{stderr}");
}

#[test]
fn records_that_never_end_are_followed_only_so_far() {
    for (records, most) in [("answers = ['stop']", 300), ("count = 100\nanswers = ['later']\nafter = '2s'", 22_000)] {
        let run = &film(&[("own.toml", &format!("{MINIMAL}{records}"))], "own.toml")["runs"][0];
        assert!(run["events"].as_array().unwrap().len() < most && run["fates"][0]["ended_ms"].is_null(), "{records}");
    }
}

#[test]
fn every_fault_can_meet_every_kind_of_consumer() {
    let consumers = [
        "model = 'share'",
        "model = 'blocking'\nattempts = 3\nbackoff = '1s'",
        "config = 'guarantee = \"exactly-once\"'",
        "config = \"ordering = 'none'\\ngroup_type = 'share'\"",
        "config = \"ordering = 'none'\\nretry.layout = 'spring'\\nhandler.batch = 5\"",
        "config = 'retry = { layout = \"none\", give_up = \"hold\" }'",
    ];
    let lasting = ["outage", "brokers-down", "freeze"].map(|kind| format!("kind = '{kind}'\nlasts = '4s'"));
    let others = ["kill", "restart", "fence", "expire-id", "commit-timeout", "fix", "redrive"]
        .map(|kind| format!("kind = '{kind}'"));
    let faults = String::from_iter(
        lasting.iter().chain(&others).zip(1..).map(|(fault, at)| format!("[[fault]]\nat = '{}s'\n{fault}\n", 3 * at)),
    );
    for consumer in consumers {
        let scenario = format!(
            "title = 'T'\nlength = '90s'\ncluster = {{ partitions = 3, latency = '5ms', session_timeout = '3s' }}\nmembers.names = ['a', 'b']\n\
             [[records]]\ncount = 100\nevery = '400ms'\nemits = true\n[[records]]\ncount = 5\nanswers = ['retry', 'later', 'invalid']\n\
             {faults}[[consumer]]\n{consumer}"
        );
        let run = &film(&[("own.toml", &scenario)], "own.toml")["runs"][0];
        assert!(
            run["fates"].as_array().unwrap().iter().filter(|fate| !fate["ended_ms"].is_null()).count() >= 100,
            "{consumer}"
        );
    }
}

#[test]
fn a_scenario_past_its_limits_or_mistyped_is_refused_at_its_line() {
    for (text, words) in [
        (format!("{MINIMAL}count = 1000000000000"), "a scenario has 1 to 2000"),
        (format!("{MINIMAL}count = 3\nevery = '100000d'"), "raise `length`"),
        (MINIMAL.replace("5s", "7h"), "own.toml:2:10"),
        (format!("{MINIMAL}takes = '0ms'"), "own.toml:4:9"),
        (format!("{MINIMAL}answers = ['maybe']"), "unknown value `maybe`"),
        (format!("{MINIMAL}[cluster]\npartitions = 17"), "1 to 16"),
        (format!("{MINIMAL}[members]\nnames = []"), "1 to 8"),
        (format!("{MINIMAL}[[fault]]\nat = '1s'\nkind = 'outage'"), "need it"),
        (format!("{MINIMAL}[[fault]]\nat = '1s'\nkind = 'kill'\nmember = 'w9'"), "no such member"),
        (format!("{MINIMAL}[[consumer]]\nconfig = 'retry.atempts = 1'"), "unknown key `atempts`"),
        (format!("{MINIMAL}[[consumer]]\nconfig = 'retry.topic = \"${{TOKEN}}\"'"), "\"${TOKEN}\" is not a topic name"),
        (format!("{MINIMAL}{}", "[[consumer]]\n".repeat(3)), "1 to 2"),
        (
            format!(
                "{MINIMAL}takes = '1ms'\nanswers = ['retry']\n[[consumer]]\nconfig = 'retry = {{ attempts = 999999, initial = \"0s\" }}'"
            )
            .replace("5s", "5m"),
            "over 100000 events",
        ),
        (format!("{MINIMAL}# {}", "x".repeat(1 << 20)), "larger than 1 MiB"),
    ] {
        let (code, _, stderr) = simulate(&[("own.toml", &text)], "own.toml");
        assert!(code == 2 && stderr.contains(words), "{words}: {stderr}");
    }
    assert!(simulate(&[], "poison-pil").2.contains("--list"));
}

struct Served(Child);

impl Drop for Served {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[test]
fn in_a_browser_it_plays_links_embeds_reruns_and_shows_text_as_text() {
    let dir = TempDir::new().unwrap();
    let hostile = "title = X\nsummary = X\ntakeaway = X\nlength = '3s'\nmembers.names = [X]\n[[records]]\nkeys = [X]\nerror = X\n\
                   answers = ['invalid']\n[[consumer]]\ntitle = X\n[[step]]\nat = '2s'\ntitle = X\ntext = X";
    fs::write(dir.path().join("hostile.toml"), hostile.replace('X', &format!("'{HOSTILE}'"))).unwrap();
    for (scenario, page) in [("share-poison-pill", "pill.html"), ("hostile.toml", "hostile.html")] {
        testbed::process::output(resurge(dir.path()).args(["simulate", scenario, "--html", page])).unwrap();
    }
    let arguments = ["playground", "hostile.toml", "--bind", "127.0.0.1:0"];
    let mut served = Served(resurge(dir.path()).args(arguments).stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(served.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let mut node = testbed::browser::node().unwrap();
    testbed::process::output(node.args(["playground.mjs", line.rsplit(' ').next().unwrap(), HOSTILE]).arg(dir.path()))
        .unwrap();
}
