//! The command handler.

use rdkafka::Message;

use crate::support::*;

#[test]
fn an_unruly_child_causes_no_deadlock_and_no_answer_goes_to_the_wrong_record() {
    let topic = Topic::new(1);
    let out = format!("{}-out", topic.name);
    topic.create(&out, 1, &[]);
    let script = testbed::root().join("crates/resurge-cli/tests/kafka/unruly_child.py");
    let mut member =
        topic.run_with(&format!("[retry]\n{QUICK}"), &format!("command = ['python3', {script:?}]\ntimeout = '5s'"));
    let keys = ["floods", "prints", "twice", "late", "after", "dies", "bystander"];
    topic.produce(&keys[..5]);
    topic.wait_for_lag_0();
    topic.produce(&keys[5..]);

    let emitted = || {
        let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
        let mut emitted: Vec<(i64, _)> =
            topic.read(&out).iter().map(|it| (text(it.key()).parse().unwrap(), text(it.payload()))).collect();
        emitted.sort();
        emitted
    };
    assert!(topic.assert_no_loss(0, || emitted().iter().map(|(offset, _)| (0, *offset)).collect()).is_empty());
    assert_eq!(emitted(), (0..).zip(keys.map(str::to_owned)).collect::<Vec<_>>());
    member.stop();
    let log = member.log();
    let report = log.lines().find(|line| line.contains("the handler ended")).unwrap();
    assert!(report.contains("exit status: 7") && report.ends_with("my last words"), "{report}");
    assert!(
        log.contains("restarting the handler")
            && log.contains("write debug output to stderr")
            && log.contains("has timed out")
    );
    assert!(!log.contains("debug: got a record"));
}

#[test]
fn a_child_that_hangs_is_replaced_and_only_that_record_pays() {
    let topic = Topic::new(1);
    topic.produce(["fine", "hangs", "behind", "behind"]);
    let script = "import sys, json, time\n\
        for line in sys.stdin:\n record = json.loads(line)\n time.sleep(600 if record['key'] == 'hangs' else 0)\n \
        print(json.dumps({'id': record['id'], 'verdict': 'ok' if record['attempt'] == 1 else 'invalid'}), flush=True)";
    let handler = format!("command = ['python3', '-c', {script:?}]\ntimeout = '3s'");
    let member = topic.run_with(&format!("[retry]\nattempts = 2\n{QUICK}"), &handler);
    assert_eq!(summaries(&topic.assert_no_loss(0, || vec![(0, 0), (0, 2), (0, 3)])), ["1 exhausted 2"]);
    assert_eq!(member.status()["handled"], 3);
}

#[test]
fn an_answer_over_the_limit_fails_its_call_at_once() {
    let topic = Topic::new(1);
    topic.produce(["large", "small"]);
    let script = "import sys, json\n\
        for line in sys.stdin:\n record = json.loads(line)\n message = 'x' * (65 << 20 if record['key'] == 'large' else 1)\n \
        print(json.dumps({'verdict': 'ok', 'id': record['id'], 'message': message}), flush=True)";
    let _member = topic.run_with("[retry]\nattempts = 1", &format!("command = ['python3', '-c', {script:?}]"));
    let letters = topic.assert_no_loss(0, || vec![(0, 1)]);
    assert_eq!(summaries(&letters), ["0 exhausted 1"]);
    assert!(letters[0].get("message").contains("larger than 64 MiB"));
}

#[test]
fn a_child_that_never_works_is_restarted_with_backoff_and_dead_letters_nothing() {
    let topic = Topic::new(1);
    topic.produce(0..3);
    let member = topic.run_with(
        &format!("[retry]\nattempts = 2\n{QUICK}"),
        "command = ['sh', '-c', 'read line; echo $((6 * 7))nd >&2; exit 3']",
    );
    member.wait_for_log("restarting the handler after=1.6s");
    assert_eq!((topic.committed(), topic.dead_letters().len()), (vec![0], 0));
    member.wait_for_log("(exit status: 3); its stderr ended with: 42nd");
    let status = member.get("/status");
    assert!(status.contains("HandlerExited") && !status.contains("42nd"), "{status}");
}

#[test]
fn a_former_owners_child_starts_no_call() {
    let (topic, calls) = (Topic::new(2), tempfile::NamedTempFile::new().unwrap());
    topic.produce(0..40);
    let script = "import sys, json, time\n\
        for line in sys.stdin:\n record = json.loads(line)\n \
        print(record['partition'], sys.argv[2], file=open(sys.argv[1], 'a'), flush=True)\n time.sleep(0.3)\n \
        print(json.dumps({'id': record['id'], 'verdict': 'ok'}), flush=True)";
    let settings = format!("shutdown_timeout = '500ms'\n{SHORT_SESSION}");
    let run = |name| {
        topic.run_with(&settings, &format!("command = ['python3', '-c', {script:?}, {:?}, '{name}']", calls.path()))
    };
    let started = || std::fs::read_to_string(&calls).unwrap();
    let first = run("first");
    eventually("its child has every line", || {
        first.status()["partitions"]
            .as_array()
            .is_some_and(|all| all.len() == 2 && all.iter().all(|it| it["unfinished"].as_u64() > Some(0)))
    });
    let _second = run("second");
    topic.wait_for_lag_0();
    let started = started();
    let (before, after) = started.split_once(" second").unwrap();
    assert!(!after.contains(&format!("{} first", &before[before.len() - 1..])), "{started}");
    assert!(topic.dead_letters().is_empty());
}

pub fn assert_example_works(handler: &str) -> String {
    let topic = Topic::new(1);
    let values = [r#"{"cents": 5}"#, r#"{"cents": 500000}"#, "{}", "not JSON"];
    topic.produce_with(&[], values.map(|value| (0, value.to_owned(), value.into())));
    let mut member = topic.run_with(&format!("[retry]\nattempts = 2\n{QUICK}"), handler);
    let letters = topic.assert_no_loss(0, || vec![(0, 0)]);
    assert_eq!(summaries(&letters), ["1 exhausted 2", "2 invalid 1", "3 invalid 1"]);
    assert_eq!(letters[0].get("message"), "the bank declined");
    member.stop();
    member.log()
}

#[test]
fn the_python_example_handles_retries_and_rejects() {
    let handler = format!("command = ['python3', {:?}]", testbed::root().join("examples/handler.py"));
    assert!(assert_example_works(&handler).contains("handler: charged 5 cents"));
}
