//! Who may see and change what.

use super::*;

fn requests(plan: &Value) -> [(&'static str, Value); 8] {
    [
        ("state", json!({})),
        ("letters", json!({})),
        ("letter", json!({ "position": "0@0" })),
        ("record", json!({ "position": "0@0" })),
        ("job", json!({ "id": plan["id"] })),
        ("plan", json!({ "action": "pause" })),
        ("execute", json!({ "id": plan["id"] })),
        ("stop", json!({ "id": plan["id"] })),
    ]
}

#[test]
fn a_request_without_the_token_or_from_elsewhere_changes_and_reveals_nothing() {
    let (topic, server) = (Topic::new(1), billing());
    topic.produce(0..4);
    let (ops, _member) = (topic.operator(&server, ""), topic.run(&server, ""));
    let console = Console::start(&ops, "");
    console.wait_for_letters(4);
    let plan = console.plan(json!({ "action": "discard", "filter": {} }));

    let [host, token] = console.own_headers();
    let (longer, port) = (format!("{token}x"), console.address.split_once(':').unwrap().1);
    let (cookie, foreign) = (format!("Cookie: token={}", console.token), format!("Host: shop.example:{port}"));
    let refused: [(&[&str], u16); 12] = [
        (&[&host], 401),
        (&[&host, "Authorization: Bearer "], 401),
        (&[&host, &token[..token.len() - 1]], 401),
        (&[&host, &longer], 401),
        (&[&host, &cookie], 401),
        (&[&token], 403),
        (&[&foreign, &token], 403),
        (&["Host: 127.0.0.1.shop.example", &token], 403),
        (&[&host, &token, "Origin: http://shop.example"], 403),
        (&[&host, &token, "Origin: null"], 403),
        (&[&host, &token, "Sec-Fetch-Site: cross-site"], 403),
        (&[&host, &token, "Sec-Fetch-Site: same-site"], 403),
    ];
    for (headers, status) in refused {
        let answers = requests(&plan)
            .map(|(route, body)| console.send(&format!("POST /api/{route}"), headers, &body.to_string()));
        // One text for every route can't tell anything about any.
        assert!(answers.iter().all(|it| it.status == status && it.body == answers[0].body), "{headers:?}");
        assert!(!answers[0].body.contains(&topic.name) && !answers[0].head.contains("access-control"));
    }
    assert_eq!(console.send("GET /", &[&foreign], "").status, 403);
    let page = console.send("GET /", &[&host], "");
    assert_eq!(page.body, include_str!("../../../web/console/index.html"));
    assert!(page.head.contains("frame-ancestors 'none'") && page.head.contains("script-src 'self';"), "{}", page.head);

    assert_eq!((ops.tally(""), &ops.json("status")["orders"]), ([4, 4, 0, 0, 0], &json!([])));
    let origin = format!("Origin: http://localhost:{port}");
    assert_eq!(
        console.send("POST /api/state", &[&format!("Host: localhost:{port}"), &origin, &token], "{}").status,
        200
    );
    assert_eq!(console.execute(&plan)["report"]["text"], "Discarded 4.");
    assert_ne!(Console::start(&ops, "").token, console.token);
}

#[test]
fn a_read_only_console_refuses_every_change_and_none_shows_a_secret() {
    let (topic, server) = (Topic::new(1), Server::start(|call| reply(422).body(format!("no, {:?}", call.headers))));
    let handler = format!("url = '{}?key=hunter2-query'\nheaders = {{ X-Api-Key = 'hunter2-header' }}", server.url);
    topic.produce(0..1);
    let (ops, _member) = (Operator(topic.configure(&topic.brokers, "", &handler)), topic.run_with("", &handler));
    let console = Console::start(&ops, "--read-only --token 0123456789abcdef");
    console.wait_for_letters(1);
    assert_eq!(console.token, "0123456789abcdef");

    let all = requests(&json!({ "id": 1 }));
    for (route, request) in &all[..4] {
        let Answer { status, body, .. } = console.try_call(route, request);
        assert!(status == 200 && body.contains(&topic.name) && !body.contains("hunter2"), "{route}: {body}");
    }
    console.assert_refuses("letters", json!({ "filter": { "cause": "hunter2-header" } }), 400, "[secret]");
    for (route, request) in &all[5..] {
        console.assert_refuses(route, request.clone(), 403, "--read-only");
    }
    console.browse("console-read-only.mjs", "");
    assert!(!console.process.log().contains("not a loopback"));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let (topic, server) = (Topic::new(1), billing());
    let ops = topic.operator(&server, "");
    let (code, _, stderr) = ops.try_run("console --token short");
    assert!(code == 2 && stderr.contains("16 or more"), "{stderr}");
    ops.assert_fails("console --bind 127.0.0.1:0 --dlt no-such-topic", "does not exist");

    let console = Console::start(&ops, "");
    ops.assert_fails(&format!("console --bind {}", console.address), "choose another with --bind");
    console.assert_refuses("letters", json!({ "filter": { "grep": "x".repeat(65_536) } }), 413, "64 KiB");
    console.assert_refuses("letters", json!({ "filter": { "state": "closed" } }), 400, "a state is one of");
    console.assert_refuses("letter", json!({ "position": "0@7" }), 400, "there is no dead letter at 0@7");
    console.assert_refuses("plan", json!({ "action": "discard", "filter": { "couse": "x" } }), 400, "unknown field");
    console.assert_refuses("execute", json!({ "id": 7 }), 400, "no such plan");
    for (action, words) in [
        (json!({ "action": "pause", "partition": 3 }), "there is no partition 3"),
        (json!({ "action": "retry-now" }), "no member runs"),
        (json!({ "action": "redrive", "filter": {}, "limit": "ten" }), "write a whole number"),
    ] {
        let job = console.plan(action);
        assert!(job["error"].as_str().unwrap().contains(words), "{job}");
        console.assert_refuses("execute", json!({ "id": job["id"] }), 400, "make a new one");
    }
}
