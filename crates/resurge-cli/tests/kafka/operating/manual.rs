//! The shell examples of the README and the manual, as they are written but for the names in them.

use std::path::Path;

use super::*;

/// The commands in the shell blocks of a page, under one heading.
fn examples(page: &str, heading: &str) -> Vec<String> {
    let page = std::fs::read_to_string(testbed::root().join(page)).unwrap();
    let section = page.split_once(heading).unwrap().1.split("\n## ").next().unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let lines = blocks.flat_map(str::lines).map(str::trim);
    let lines = Vec::from_iter(lines.filter(|line| line.starts_with("resurge ") || line.starts_with("jq ")));
    assert!(!lines.is_empty(), "{heading}");
    lines.into_iter().map(str::to_owned).collect()
}

fn shell(line: &str, names: &[(&str, &str)]) -> Command {
    let line = names.iter().fold(line.to_owned(), |line, (written, real)| line.replace(written, real));
    let binaries = Path::new(env!("CARGO_BIN_EXE_resurge")).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec {line}")]);
    shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    shell
}

fn follow(ops: &Operator, lines: &[String], names: &[(&str, &str)]) -> String {
    lines.iter().map(|line| testbed::process::output(shell(line, names).current_dir(&ops.0)).unwrap()).collect()
}

#[test]
fn the_readmes_and_the_runbooks_commands_do_what_they_say() {
    let (topic, fix) = (Topic::new(1), Gate::default());
    let is_fixed = fix.clone();
    let server = Server::start(move |call| match str::from_utf8(&call.body).unwrap() {
        "late" => reply(500).header("retry-after", 200),
        "test" => reply(422).header("resurge-error", "TestOrder"),
        order if order.contains("EUR") || is_fixed.is_open() && order.contains("cents") => reply(200),
        _ => reply(422).header("resurge-error", "NoPrice"),
    });
    let produce =
        |key: &str, value: &str, count| topic.produce_with(&[], vec![(0, key.to_owned(), value.into()); count]);
    produce("a", r#"{"cents":5}"#, 30);
    produce("b", "test", 1);

    let names = [("localhost:9092", &*topic.brokers), ("http://127.0.0.1:8080/orders", &server.url)];
    let names = [&names[..], &[("billing", &topic.name), ("orders", &topic.name)]].concat();
    let run = &examples("README.md", "## In any other language")[0];
    let (_member, ops) = (Member::spawn(&mut shell(run, &names), TempDir::new().unwrap()), topic.operator(&server, ""));
    ops.wait_for_letters(31);
    fix.open();

    let causes = ops.json("dlt summary")["causes"].clone();
    let [bug, junk] = [0, 1].map(|index| causes[index]["id"].as_str().unwrap());
    let (late, dlt) = (format!("{}/0@33", topic.name), &*topic.dlt);
    let names = [("6f43f710", bug), ("1b9e04c2", junk), ("orders-billing-dlt", dlt), ("orders/3@42", &late)];
    assert!(follow(&ops, &examples("README.md", "## At 3 a.m."), &names).contains("Sent 10: 10 succeeded"));
    assert!(follow(&ops, &examples("docs/runbook.md", "## A bad deploy"), &names).contains("3 ok"));
    assert_eq!(ops.tally(""), [31, 0, 30, 0, 1]);

    produce("c", "{}", 2);
    ops.wait_for_letters(33);
    assert!(follow(&ops, &examples("docs/runbook.md", "## The records"), &names).contains("Sent 2: 2 succeeded"));

    produce("customer-42", "late", 1);
    eventually("it is parked", || topic.parked() == 1);
    assert!(follow(&ops, &examples("docs/runbook.md", "## One customer"), &names).contains("parked"));
    ops.wait_for_letters(34);
}

#[test]
fn the_simulators_commands_run() {
    let ops = Topic::new(1).operator(&Server::start(|_| reply(200)), "");
    let mut lines = examples("docs/simulator.md", "# ");
    let playground = lines.pop().unwrap();
    follow(&ops, &lines, &[]);
    assert!(ops.path("outage.html").exists());
    let mut playground = shell(&playground, &[("mine.toml", "mine.toml --bind 127.0.0.1:0")]);
    Member::spawn(&mut playground, ops.0).wait_for_log("http://127.0.0.1:");
}
