//! Builds each topic's handler from `[handler]`.

mod command;
mod http;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use resurge::plan::{Plan, TopicPlan};
use resurge::settings::{self, Problem};
use resurge::{Failure, Handler, Raw, Secret};

use command::Child;
use http::Endpoint;
use schema::Schema;

/// The children that were started, which topics with the same command share.
#[derive(Default)]
pub struct Handlers {
    children: Vec<((Vec<Secret>, Duration), Child)>,
}

/// A handler setting that can't be used.
struct Fault {
    key: &'static str,
    message: String,
    help: &'static str,
}

impl Fault {
    fn new(key: &'static str, message: impl ToString, help: &'static str) -> Self {
        Self { key, message: message.to_string(), help }
    }

    /// Points at the topic's own table if the key is set there, and else at the common one.
    fn locate(self, plan: &Plan, topic: &TopicPlan) -> Problem {
        let is_set = |handler: &settings::Handler| match self.key {
            "url" => handler.url.is_some(),
            "command" => handler.command.is_some(),
            "headers" => handler.headers.is_some(),
            "content_type" => handler.content_type.is_some(),
            "ca_file" => handler.ca_file.is_some(),
            "cert_file" => handler.cert_file.is_some(),
            "key_file" => handler.key_file.is_some(),
            "batch" => handler.batch.is_some(),
            "schema" => handler.schema.is_some(),
            _ => false,
        };
        let is_own = plan.settings.topic.get(&*topic.name).is_some_and(|own| is_set(&own.handler));
        let table = if is_own { vec!["topic", &topic.name, "handler"] } else { vec!["handler"] };
        Problem::new(&table, self.key, self.message, self.help)
    }
}

/// Checks a topic's handler settings, if it has any, without starting or calling anything.
pub fn check(plan: &Plan, topic: &TopicPlan) -> Result<(), Problem> {
    prepare(topic).map(drop).map_err(|fault| fault.locate(plan, topic))
}

fn prepare(topic: &TopicPlan) -> Result<(Option<Schema>, Option<Endpoint>), Fault> {
    if topic.batch > 1 && topic.handler.command.is_some() {
        let help = "write batch = 1: the child gets up to `concurrency` lines before it must answer any";
        return Err(Fault::new("batch", "a command handler takes one record a line", help));
    }
    let schema = topic.handler.schema.as_deref().map(Schema::read).transpose()?;
    Ok((schema, topic.handler.url.as_ref().map(|url| Endpoint::new(url, topic)).transpose()?))
}

impl Handlers {
    pub fn start(&mut self, plan: &Plan, topic: &TopicPlan) -> Result<Handler, Problem> {
        self.build(plan, topic).map_err(|fault| fault.locate(plan, topic))
    }

    fn build(&mut self, plan: &Plan, topic: &TopicPlan) -> Result<Handler, Fault> {
        let (schema, endpoint) = prepare(topic)?;
        if let Some(endpoint) = endpoint.map(Arc::new) {
            return Ok(match topic.batch {
                1 => Handler::decoding(checker(schema), move |record| endpoint.clone().call(record)),
                _ => Handler::batch_decoding(checker(schema), move |records| endpoint.clone().call_batch(records)),
            });
        }
        let help =
            r#"write url = "http://127.0.0.1:8080/orders" or command = ["python3", "handler.py"] under [handler]"#;
        let command = topic.handler.command.clone().ok_or_else(|| Fault::new("url", "a handler is required", help))?;
        let key = (command, topic.timeout);
        if !self.children.iter().any(|(started, _)| *started == key) {
            self.children.push((key.clone(), Child::start(&key.0, topic.timeout, &plan.secrets)?));
        }
        let caller = self.children.iter().find(|(started, _)| *started == key).expect("it was started").1.caller();
        Ok(Handler::decoding(checker(schema), move |record| caller.clone().call(record)).keeping_own_time())
    }

    /// Ends the children.
    pub async fn stop(self) {
        let stopping: Vec<_> = self.children.into_iter().map(|(_, child)| child.stop()).collect();
        for stopped in stopping {
            stopped.await.ok();
        }
    }
}

/// A decoder that only applies the schema, if there is one.
fn checker(schema: Option<Schema>) -> impl Fn(Option<&[u8]>) -> Result<Raw, Failure> {
    move |value| schema.as_ref().zip(value).map_or(Ok(()), |(schema, value)| schema.check(value)).map(|()| Raw)
}
